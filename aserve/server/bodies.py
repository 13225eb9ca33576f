"""What the request bodies of all routes share.

A field that a route's model lacks is ignored. So a field of OpenAI's, Anthropic's or vLLM's that
would change the reply, and that aserve does not implement, is declared as `Unsupported`.
"""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import RequestError
from aserve.llm.params import Params
from aserve.server.wire import parse_object
from aserve.text.grammar import MAX_GRAMMAR_CHARACTERS, ResponseFormat

_IDS_AT_ONCE = 1 << 16


def _refuse(value: Any, info: ValidationInfo) -> Any:
    name = str(info.field_name).rstrip("_")
    raise RequestError(f"{name} is not supported.", name)


def _refuse_unless_empty(value: Any, info: ValidationInfo) -> Any:
    """False, zero and an empty list ask for nothing."""
    return value and _refuse(value, info)


def _check_in_slices(ids: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Checking millions of ids in one call would hold the GIL for as long."""
    if not isinstance(ids, list) or len(ids) <= _IDS_AT_ONCE:
        return check(ids)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        if set(map(type, ids[start : start + _IDS_AT_ONCE])) != {int}:
            raise ValueError("Every token id should be an integer")
    return ids


Unsupported = Annotated[SkipJsonSchema[Any], AfterValidator(_refuse_unless_empty)]
Refused = Annotated[SkipJsonSchema[Any], AfterValidator(_refuse)]  # even if false or zero
ChoiceList = Annotated[ListOf[str], Field(max_length=MAX_GRAMMAR_CHARACTERS)]
TokenIds = Annotated[ListOf[int], WrapValidator(_check_in_slices)]


class StructuredOutputs(InputModel):
    """vLLM's way to ask for a format."""

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: ChoiceList | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: Any = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported.", "structured_outputs")
        return self

    def response_format(self) -> dict[str, Any] | None:
        if (schema := self.json_schema) is not None:
            if isinstance(schema, str):
                schema = parse_object(schema.encode(), "The schema")
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        if self.regex is not None:
            return {"type": "regex", "regex": self.regex}
        if self.choice is not None:
            return {"type": "choice", "choices": self.choice}
        if self.grammar:
            return {"type": "grammar", "grammar": self.grammar}
        return {"type": "json_object"} if self.json_object else None


class GenerationBody(Params):
    """The fields that every generating route takes."""

    model: Any = None  # it matters only if the server has adapters
    stream: bool = False
    structured_outputs: StructuredOutputs | None = None

    adapter: Unsupported = None  # the service sets it, from `model`
    chat_template: Unsupported = None
    ec_transfer_params: Unsupported = None
    kv_transfer_params: Unsupported = None
    logits_processors: Unsupported = None
    logprob_token_ids: Unsupported = None
    moderation: Unsupported = None
    repetition_detection: Unsupported = None
    return_weight_versions: Unsupported = None
    thinking_token_budget: Refused = None
    use_beam_search: Unsupported = None
    watermarking: Unsupported = None

    def model_post_init(self, context: Any) -> None:
        if self.structured_outputs:
            self.set_format(self.structured_outputs.response_format())

    def needs_grammar(self) -> bool:
        """Whether the request has a format or forces a call."""
        return self.response_format.type != "text"

    def refuse_logprobs(self) -> None:
        """For a route whose replies have no place for them."""
        for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported here. Use chat completions.", name)

    def set_format(self, wanted: dict[str, Any] | None) -> None:
        """Take a format that the route spells in its own way. None asks for none."""
        if wanted:
            kind: Any = ResponseFormat
            self.response_format = convert(wanted, kind, "response_format")
