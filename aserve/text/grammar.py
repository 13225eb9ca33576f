"""The formats that a reply can be held to, and all that one request's grammar depends on."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.text.markup import Markup

MAX_GRAMMAR_CHARACTERS = 1 << 18
# The budget for compiling one request's grammar and computing its first masks.
CPU_SECONDS = 2
MEMORY_BYTES = 200_000_000


class GrammarTooLarge(RequestError):
    """It may fit with the schemas of functions that are not strict left out."""


class JsonSchema(InputModel):
    definition: dict[str, Any] = Field(alias="schema")  # `schema` is a method of every model


class TextFormat(InputModel):
    type: Literal["text"] = "text"


class ObjectFormat(InputModel):
    type: Literal["json_object"]


class SchemaFormat(InputModel):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class RegexFormat(InputModel):
    type: Literal["regex"]
    regex: str


class ChoiceFormat(InputModel):
    type: Literal["choice"]
    choices: Annotated[ListOf[str], Field(min_length=1)]


class GrammarFormat(InputModel):
    type: Literal["grammar"]
    grammar: str  # in GBNF or in Lark


ResponseFormat = Annotated[
    TextFormat | ObjectFormat | SchemaFormat | RegexFormat | ChoiceFormat | GrammarFormat,
    Field(discriminator="type"),
]


def json_schema_of(wanted: ResponseFormat) -> dict[str, Any] | None:
    if isinstance(wanted, SchemaFormat):
        return wanted.json_schema.definition
    return {"type": "object"} if isinstance(wanted, ObjectFormat) else None


@dataclass(frozen=True, kw_only=True)
class GrammarSpec:
    """A reply is in the format, or is calls of the functions, after whatever reasoning."""

    format: ResponseFormat
    markup: Markup = field(default_factory=Markup)
    strict: tuple[str, ...] = ()  # the functions whose schemas may not be relaxed
    loose: bool = False  # the others take any object
    tokens: dict[str, int] = field(default_factory=dict)  # the added ones that the markup holds

    @property
    def param(self) -> str:
        return "tools" if self.markup.forced else "response_format"


@dataclass(frozen=True)
class Grammar:
    text: str  # as llguidance takes it
    calls_as_json: bool  # the model's own syntax could not enforce a strict schema
    relaxed: tuple[str, ...]  # the functions whose schemas are not enforced in full
