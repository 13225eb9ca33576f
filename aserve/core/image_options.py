"""The options about images, which are spelled as vLLM spells them."""

import re

from aserve.core.json_options import JsonObject, read_object

_MOST_IMAGES = 100
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?")


def read_image_limit(written: JsonObject | None) -> int:
    limits = dict(read_object("limit_mm_per_prompt", written))
    most = limits.pop("image", _MOST_IMAGES)
    if isinstance(most, dict):  # vLLM's `width` and `height` only size the inputs of its profiling
        most = most.get("count", _MOST_IMAGES)
    others = limits.keys() - {"video", "audio"} or any(limits.values())
    if type(most) is not int or most < 0 or others:
        raise ValueError(
            'limit_mm_per_prompt must be like {"image": 4}. Audio and video are not supported: '
            "leave them out, or give them 0"
        )
    return most


def check_domains(domains: list[str]) -> None:
    for domain in domains:
        if not (found := _HOST.fullmatch(domain)) or int(found[1] or 0) > 65535:
            raise ValueError(
                f"allowed_media_domains has {domain!r}. Name each host by itself, as in "
                "example.com or example.com:8080"
            )
