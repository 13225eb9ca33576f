"""Find or fetch the drafter that the options name, and hold it against the target."""

from pathlib import Path

from tokenizers import Tokenizer

from aserve.core.checkpoint import fetch_checkpoint, fetch_draft_head, require_tokenizer
from aserve.core.drafter_source import DrafterSource, read_drafter
from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


def find_drafter(
    options: Options, folder: Path, config: ModelConfig, *, weights: bool = True
) -> DrafterSource | None:
    """`folder` and `config` are the target's."""
    asked, name = options.speculative, options.draft_model
    if name is None:
        return DrafterSource(asked, config) if asked == "mtp" or asked == "dspark" else None
    source = read_drafter(fetch_checkpoint(name, weights=False))
    if asked not in (None, source.kind):
        raise StartupError(
            f"speculative={asked} does not fit the draft_model {name}, whose config is that of "
            f"{source.kind}. Leave speculative out."
        )
    if not weights:
        return source
    if source.kind != "draft":
        return read_drafter(fetch_draft_head(name))
    own = fetch_checkpoint(name)
    if difference := _difference(
        require_tokenizer(folder, str(folder)), require_tokenizer(own, name)
    ):
        raise StartupError(f"The draft_model {name} needs the model's tokenizer, but {difference}.")
    return read_drafter(own)


def _difference(target: Path, draft: Path) -> str | None:
    """A draft model never sees text, so all that has to agree is which token each id stands for.

    Either may have further ids: makers add special tokens to some sizes of a model only.
    """
    if target.read_bytes() == draft.read_bytes():
        return None
    ours, theirs = map(_tokens, (target, draft))
    if differing := sorted(id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]):
        id = differing[0]
        return (
            f"{len(differing)} ids stand for other tokens: id {id} is {theirs[id]!r} there, and "
            f"{ours[id]!r} in the model"
        )
    return None


def _tokens(path: Path) -> dict[int, str]:
    try:
        return {id: token for token, id in Tokenizer.from_file(str(path)).get_vocab().items()}
    except Exception as error:  # the library raises no narrower kind
        raise StartupError(f"{path} cannot be used: {error}") from None
