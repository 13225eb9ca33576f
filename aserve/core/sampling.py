"""How a request is sampled, in the checked and complete form that ranks receive."""

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The frontend has filled in the model's defaults and checked every value and token id."""

    max_tokens: int  # at least 1, and already cut to the window
    seed: int = 0  # in [0, 2**64); noise is a function of it and the token's position
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # with the model's own, unless `ignore_eos` was set
    min_tokens: int = 0  # no stop token is sampled until the reply has this many
    top_logprobs: int = 0  # alternatives to report beside each sampled token
    prompt_logprobs: int | None = None  # score the prompt, with this many alternatives a token
    grammar: str | None = None  # in llguidance's format; when it is complete, a stop token follows
    allowed_token_ids: tuple[int, ...] = ()  # if there are any, no other token is sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the reply may not contain
    cache_salt: str | None = None  # requests share cached prefixes only if their salts are equal
    adapter: int = 0  # the id of its LoRA adapter, or 0 for the base model

    @property
    def cache_root(self) -> tuple[int, str | None]:
        """What, beside their tokens, two requests must have in common to share a prefix."""
        return self.adapter, self.cache_salt

    @property
    def masked(self) -> bool:
        """Whether each step needs a mask of allowed tokens from the host."""
        return self.grammar is not None or bool(self.allowed_token_ids or self.bad_words)

    @property
    def mask_key(self) -> int | None:
        """A hash of its grammar, allowed tokens and bad words, or None if it has none."""
        return hash((self.grammar, self.allowed_token_ids, self.bad_words)) if self.masked else None

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
