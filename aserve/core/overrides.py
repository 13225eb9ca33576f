"""Find a model, and apply the options that replace parts of its checkpoint.

The frontend then reads a private folder, which links to the checkpoint's files and holds those that
changed. Ranks, which may be on other hosts, read the checkpoint itself and are sent the config.
"""

import json
import logging
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from aserve.core.checkpoint import fetch_checkpoint, fetch_files, read_settings, require_tokenizer
from aserve.core.errors import StartupError
from aserve.core.json_options import read_object
from aserve.core.model_config import ModelConfig, nested_config, read_model_config
from aserve.core.options import Options
from aserve.core.pooling import PoolingConfig
from aserve.core.pooling_files import read_pooling_model

logger = logging.getLogger(__name__)
_TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates"]
_TOKENIZER = [
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
]  # fmt: skip
_GENERATION = "generation_config.json"
_SAMPLING = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens"
_ROPE = "rope_scaling", "rope_parameters"
_OUTERMOST = "architectures", "model_type", "text_config", "llm_config"
_OVERRIDES = (
    "hf_overrides", "tokenizer", "tokenizer_revision", "chat_template", "generation_config",
    "override_generation_config",
)  # fmt: skip


class Overlay:
    """A checkpoint's folder with some files replaced. It lasts as long as this object."""

    def __init__(self, original: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="aserve-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        self.link(original, os.listdir(original))

    def link(self, source: Path, names: list[str]) -> None:
        """A name that `source` lacks is removed."""
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
            if (source / name).exists():
                (self.folder / name).symlink_to(source / name)

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        (path := self.folder / name).unlink(missing_ok=True)  # never write through a link
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


class FoundModel(NamedTuple):
    folder: Path  # of the checkpoint as it is
    config: ModelConfig
    pooling: PoolingConfig | None
    tokenizer: Path
    overlay: Overlay | None

    @property
    def frontend_folder(self) -> Path:
        return self.overlay.folder if self.overlay else self.folder


def find_model(model: str, options: Options, *, weights: bool = True) -> FoundModel:
    overridden = any(getattr(options, name) is not None for name in _OVERRIDES)
    impl, revision = options.model_impl, options.revision
    # These decide whether the model can run, so its own files are not held against it.
    vet = not (options.hf_overrides or options.tokenizer)
    folder = fetch_checkpoint(model, weights=weights, model_impl=impl, revision=revision, vet=vet)
    if weights and revision and Path(model).expanduser().is_dir():
        logger.warning("revision is not needed: %s is a folder, not a name on the hub.", model)
    tokenizer, overlay = folder, Overlay(folder) if overridden else None
    if overlay:
        _override_config(overlay, read_object("hf_overrides", options.hf_overrides))
        if options.tokenizer or options.tokenizer_revision:
            name = options.tokenizer or model
            revision = options.tokenizer_revision or (revision if name == model else None)
            files = [*_TOKENIZER, *_TEMPLATES, f"{_TEMPLATES[-1]}/*"]
            require_tokenizer(tokenizer := fetch_files(name, files, revision), name)
            overlay.link(tokenizer, _TOKENIZER + _TEMPLATES)
        _override_template(overlay, options.chat_template)
        _override_generation(overlay, options)
    read = overlay.folder if overlay else folder
    config, pooling = read_pooling_model(read) or (read_model_config(read, impl), None)
    config = replace(config, path=str(folder / "config.json"))
    return FoundModel(folder, config, pooling, tokenizer, overlay)


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Objects that both have are merged too."""
    both = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def _override_config(overlay: Overlay, changes: dict[str, Any]) -> None:
    if "classifier_from_token" in changes:
        raise StartupError(
            "hf_overrides has classifier_from_token, but a language model cannot be made a "
            "reranker. Serve a cross-encoder."
        )
    if "vision_config" in changes:
        raise StartupError("hf_overrides cannot change vision_config. Edit config.json.")
    if not changes or not (written := read_settings(overlay.folder / "config.json")):
        return
    language = nested_config(written)
    for key in ("text_config", "llm_config") if language else ():
        if written.get(key) is language:  # keys at the top are meant for the language model too
            inner = {name: value for name, value in changes.items() if name not in _OUTERMOST}
            written[key] = _changed(written[key], inner | changes.pop(key, {}))
    overlay.write("config.json", _changed(written, changes))


def _changed(written: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to RoPE holds whichever of transformers' two spellings the file uses."""
    if "rope_scaling" in changes or "rope_parameters" in changes:
        old = written.get("rope_scaling") or written.get("rope_parameters") or {}
        new = changes.get("rope_scaling") or changes.get("rope_parameters") or {}
        key = "rope_parameters" if written.get("rope_parameters") else "rope_scaling"
        written, changes = (
            {k: v for k, v in each.items() if k not in _ROPE} for each in (written, changes)
        )
        changes[key] = _changed_rope(old, new)
    result = merged(written, changes)
    if "rope_theta" in changes and "rope_theta" in (result.get("rope_parameters") or ()):
        result["rope_parameters"] = result["rope_parameters"] | {"rope_theta": result["rope_theta"]}
    return result


def _changed_rope(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Another kind of scaling replaces the old one's keys, but not the base frequency."""
    if not isinstance(new, dict):
        raise StartupError("In hf_overrides, RoPE's settings must be a JSON object.")
    if "full_attention" in old and "full_attention" not in new:  # it has some for each layer type
        return old | {"full_attention": _changed_rope(old["full_attention"], new)}
    if new and not {"rope_type", "type"} & new.keys():
        return merged(old, new)
    kept = {key: value for key, value in old.items() if re.search("theta|partial|mrope", key)}
    return kept | {"rope_type": new.get("type", "default")} | new


def _override_template(overlay: Overlay, template: str | None) -> None:
    if template is None:
        return
    if "{{" not in template and "{%" not in template:
        try:
            template = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(
                f"chat_template is no template, nor a file of one: {error}"
            ) from None
    if not template.strip():
        raise StartupError("The file that chat_template names is empty.")
    settings = read_settings(overlay.folder / "tokenizer_config.json")
    for name in _TEMPLATES:
        (overlay.folder / name).unlink(missing_ok=True)
    overlay.write("tokenizer_config.json", settings | {"chat_template": template})


def _override_generation(overlay: Overlay, options: Options) -> None:
    changes = read_object("override_generation_config", options.override_generation_config)
    if unknown := changes.keys() - {*_SAMPLING}:
        raise StartupError(
            f"override_generation_config cannot set {min(unknown)}, only {', '.join(_SAMPLING)}."
        )
    settings = read_settings(overlay.folder / _GENERATION)
    if (source := options.generation_config or "auto") != "auto":
        settings = {k: v for k, v in settings.items() if k not in (*_SAMPLING, "do_sample")}
    if source not in ("auto", "vllm"):
        if not (path := Path(source).expanduser() / _GENERATION).exists():
            raise StartupError(
                f"generation_config must be auto, vllm or a folder with {path.name}."
            )
        settings |= read_settings(path)
    if "temperature" in changes:
        settings.pop("do_sample", None)
    overlay.write(_GENERATION, settings | changes)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
