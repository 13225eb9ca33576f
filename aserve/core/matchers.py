"""llguidance as both sides set it up, so that a grammar which the frontend has tried behaves the
same on the ranks."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_UNSAMPLED = "<|never sampled|>"


def load_vocabulary(folder: Path, size: int) -> "LLTokenizer":
    """The checkpoint's tokens, for masks of at least `size` bits."""
    from llguidance import LLTokenizer

    from aserve.core.tokenizer_files import read_tokenizer

    # Each request has its own stop tokens, so llguidance's is one that is never sampled.
    tokenizer = read_tokenizer(folder)
    tokenizer.add_special_tokens([_UNSAMPLED])
    unsampled = tokenizer.token_to_id(_UNSAMPLED)
    assert unsampled is not None
    return LLTokenizer(tokenizer.to_str(), n_vocab=max(size, unsampled + 1), eos_token=unsampled)


def new_matcher(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    """Compile a grammar. A fault is not raised: `is_error` tells of it."""
    from llguidance import LLMatcher, LLParserLimits

    # Each optional property takes four parser items, and the defaults give out at 499 of them.
    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
