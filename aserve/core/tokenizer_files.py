"""Read a checkpoint's tokenizer as transformers does: `tokenizer.json`, amended by its settings."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from aserve.core.checkpoint import read_settings, require_tokenizer
from aserve.core.errors import StartupError

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WORD_MARK = "\u2581"


def read_tokenizer(folder: Path) -> Tokenizer:
    path = require_tokenizer(folder, str(folder))
    settings = read_tokenizer_settings(folder)
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(f"{path} cannot be used: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        _add_tokens(tokenizer, settings, folder)
        _set_first_space(tokenizer, settings, folder)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise StartupError(f"The tokenizer's settings in {folder} are faulty: {error!r}") from None
    tokenizer.encode_special_tokens = settings.get("split_special_tokens") is True
    return tokenizer


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Where `tokenizer_config.json` lists no added tokens, the older file has the last word."""
    settings = read_settings(folder / "tokenizer_config.json")
    older = read_settings(folder / "special_tokens_map.json")
    return older | settings if "added_tokens_decoder" in settings else settings | older


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `{"bos_token": "<s>"}`."""
    extra = settings.get("extra_special_tokens")
    tokens = {
        name: _content(value)
        for name, value in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """Fine-tuning tools often add a token to the settings, and leave `tokenizer.json` as it was."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        older = read_settings(folder / "added_tokens.json")
        listed = {id: {"content": text} for text, id in older.items() if text not in known}
    changed = [_added(listed[id]) for id in sorted(listed, key=int)]
    changed = [token for token in changed if known.get(token.content) != token]
    known |= {token.content: token for token in changed}
    special = [settings.get(name, text) for name, text in named_tokens(settings).items()]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        special += settings[name] if isinstance(settings.get(name), list) else ()
    for written in filter(_content, special):
        if not (_content(written) in known and known[_content(written)].special):
            options = written if isinstance(written, dict) else {"content": written}
            changed.append(_added({"normalized": False, **options, "special": True}))
    if changed:
        tokenizer.add_tokens(changed)


def _added(written: dict[str, Any]) -> AddedToken:
    options = {name: written[name] for name in _TOKEN_OPTIONS if name in written}
    return AddedToken(written["content"], **options)


def _set_first_space(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """For these two classes the settings, and not the file, say where a space is put in."""
    kind, wanted = str(settings.get("tokenizer_class")), settings.get("add_prefix_space")
    if kind.removesuffix("Fast") == "GPT2Tokenizer" and wanted:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif (
        kind.removesuffix("Fast") == "LlamaTokenizer"
        and tokenizer.token_to_id(_WORD_MARK) is not None
        and read_settings(folder / "config.json").get("model_type") == "llama"
    ):
        scheme = "never" if wanted is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_WORD_MARK, scheme, split=False)
        steps = [decoders.Replace(_WORD_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        stripping = [] if wanted is False else [decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps + stripping)
