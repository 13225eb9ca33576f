"""vLLM's `--speculative-config`, in aserve's own options."""

from typing import Any

from aserve.core.json_options import JsonObject, read_object

_METHODS = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "eagle3": "eagle3",
    "dspark": "dspark",
    "dflash": "dspark",
    "draft_model": "draft",
    "mtp": "mtp",
}
_KEYS = "method", "model", "num_speculative_tokens"
# These change only which drafts are tried, and so no reply. aserve decides that as it runs.
_TUNING = (
    "prompt_lookup_max",
    "prompt_lookup_min",
    "disable_by_batch_size",
    "draft_tensor_parallel_size",
    "draft_sample_method",
    "max_model_len",
    "enforce_eager",
    "disable_padded_drafter_batch",
    "attention_backend",
    "moe_backend",
    "use_local_argmax_reduction",
)


def read_speculative_config(written: JsonObject) -> tuple[dict[str, Any], list[str]]:
    """The options that it sets, and its keys that have no effect."""
    settings = read_object("speculative_config", written)
    if unknown := sorted(settings.keys() - {*_KEYS, *_TUNING}):
        raise ValueError(
            f"speculative_config has {unknown[0]!r}, which is not supported: remove it"
        )
    method, model, count = map(settings.get, _KEYS)
    unused = [key for key in _TUNING if key in settings]
    if method in ("ngram", "ngram_gpu") or (model == "ngram" and method is None):
        unused += ["model"] if model not in (None, "ngram") else []  # vLLM loads none either
        method, model = "ngram", None
    if isinstance(method, str) and method.endswith("_mtp"):  # such as deepseek_mtp
        method = "mtp"
    if method not in (None, *_METHODS) or not (method or model):
        raise ValueError(f"speculative_config needs a model, or a method of {', '.join(_METHODS)}")
    if not isinstance(model, str | None):
        raise ValueError("speculative_config's model must be a folder or a name on the hub")
    if count is not None and (type(count) is not int or count < 1):
        raise ValueError("speculative_config's num_speculative_tokens must be a positive integer")
    options = {
        "speculative": _METHODS.get(method or ""),
        "draft_model": model,
        "num_speculative_tokens": count,
    }
    return {name: value for name, value in options.items() if value is not None}, unused
