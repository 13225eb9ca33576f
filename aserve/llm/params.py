"""Sampling parameters as users give them: one definition for Python and for every route."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from aserve.core.convert import InputModel, ListOf, from_keywords
from aserve.text.grammar import ResponseFormat, TextFormat
from aserve.text.schemas import forbid_undeclared_keys

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_ALLOWED_TOKENS = 1 << 18
MAX_BAD_WORDS = 256

Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[ListOf[Stop], Field(max_length=MAX_STOPS)]
TokenKey = Annotated[int, Field(strict=False)]  # the keys of a JSON object are strings
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ModelDefaults(InputModel):
    """What a checkpoint's `generation_config.json` decides for a request that is silent."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep every token
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class Params(ModelDefaults):
    max_tokens: Natural | None = None
    min_tokens: Natural = 0
    seed: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[ListOf[int], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: bool | TopCount = False  # a number also asks for that many alternatives
    top_logprobs: TopCount = 0
    prompt_logprobs: bool | TopCount = False
    response_format: ResponseFormat = Field(default_factory=cache(TextFormat))
    allowed_token_ids: Annotated[ListOf[int], Field(max_length=MAX_ALLOWED_TOKENS)] = []
    bad_words: Annotated[ListOf[Word], Field(max_length=MAX_BAD_WORDS)] = []
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    add_special_tokens: bool | None = None  # by default a text gets them, and a chat does not
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0  # 0 cuts nothing
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    adapter: str | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _refuse_huge(cls, biases: Any) -> Any:
        """pydantic counts a dict's entries only after it has checked every one."""
        if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"It has more entries than the limit of {MAX_LOGIT_BIASES}")
        return biases

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False or self.top_logprobs > 0

    @property
    def alternatives(self) -> int:
        return max(self.top_logprobs, 0 if self.logprobs is True else int(self.logprobs))


def params_from_keywords(keywords: dict[str, Any]) -> Params:
    wanted: Any = keywords.get("response_format")
    if hasattr(wanted, "model_json_schema"):  # a pydantic class
        wanted = {"type": "json_schema", "json_schema": {"schema": _closed_schema(wanted)}}
    return from_keywords(keywords | {"response_format": wanted}, Params, "sampling parameter")


def _closed_schema(pydantic_class: Any) -> dict[str, Any]:
    """A class drops keys that it does not declare, and a model could invent them without end."""
    schema: dict[str, Any] = pydantic_class.model_json_schema()
    for definition in (schema, *schema.get("$defs", {}).values()):
        forbid_undeclared_keys(definition)
    return schema
