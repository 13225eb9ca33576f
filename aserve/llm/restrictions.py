"""`allowed_token_ids` and `bad_words`, checked so that some token can always be sampled."""

from msgspec.structs import replace

from aserve.core.errors import RequestError
from aserve.core.sampling import Sampling
from aserve.llm.params import Params
from aserve.text.tokenizer import Tokenizer


def restrict(sampling: Sampling, params: Params, tokenizer: Tokenizer) -> Sampling:
    name = "allowed_token_ids" if params.allowed_token_ids else "bad_words"
    if sampling.grammar:  # it could demand the very token that is ruled out
        raise RequestError(f"{name} cannot be combined with a format or a forced call.", name)
    # A word has other tokens after a space than at the start of a line.
    spellings = {each for word in params.bad_words for each in (word, " " + word.lstrip())}
    sequences = {
        tuple(tokenizer.encode(each, add_special_tokens=False, limit=1 << 20)) for each in spellings
    } - {()}
    at_risk = {sequence[-1] for sequence in sequences}
    at_risk.update(sampling.stop_token_ids if sampling.min_tokens else ())
    allowed = params.allowed_token_ids or range(tokenizer.size)
    if not any(id < tokenizer.size and id not in at_risk for id in allowed):
        raise RequestError(f"{name} could leave no token to sample.", name)
    return replace(
        sampling,
        allowed_token_ids=tuple(sorted({*params.allowed_token_ids})),
        bad_words=tuple(sorted(sequences)),
    )
