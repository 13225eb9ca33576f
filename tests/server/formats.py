"""Generated schemas and regexes, asked for on every route, and the checks of their replies."""

import json
import re

import jsonschema

NAMES = ["a", "type", "two words", "é", 'q"', "$ref", "properties"]
CONSTANTS = [None, True, 0, -1.5, "", "12", "a\nb", "🦜", [1], {"a": None}]
ATOMS = ["a", "b", "é", "🦜", " ", "/", '"', r"\.", r"\\", r"\n", "[a-f]", "[0-9]", "[^a-z]", "."]
ASKED = [{"role": "user", "content": "Hi"}]


def regex(chance, depth=0):
    if depth > 2 or chance.random() < 0.3:
        return chance.choice(ATOMS)
    parts = [regex(chance, depth + 1) for _ in range(chance.randint(1, 3))]
    repeat = chance.choice(["", "", "?", "*", "+", "{2}", "{1,3}"])
    return f"(?:{chance.choice(['', '|']).join(parts)}){repeat}"


def schema(chance, depth=0):
    low = chance.randint(-20, 20)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "boolean"]},
        {"type": "integer", "minimum": low, "maximum": low + chance.randrange(200)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 2.5},
        {"type": "string", "minLength": chance.randrange(3), "maxLength": 4},
        {"type": "string", "pattern": f"^{regex(chance, 1)}$"},
        {"enum": chance.sample(CONSTANTS, 3)},
        {"$ref": "#/$defs/node"},
    ]
    kind = chance.choice(["leaf", "leaf", "array", "anyOf", "object"]) if depth < 3 else "leaf"
    if kind == "array":
        sizes = {"minItems": chance.randrange(2), "maxItems": 3}
        return {"type": "array", "items": schema(chance, depth + 1), **sizes}
    if kind == "anyOf":
        return {"anyOf": [schema(chance, depth + 1) for _ in range(2)]}
    return record(chance, depth) if kind == "object" else chance.choice(leaves)


def record(chance, depth):
    names = chance.sample(NAMES, chance.randrange(4))
    return {
        "type": "object",
        "properties": {name: schema(chance, depth + 1) for name in names},
        "required": [name for name in names if chance.random() < 0.7],
        "additionalProperties": False,
    }


def structured_request(chance):
    """A route, a body, and the regex or schema that a finished reply has to fit."""
    node = {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1}
    wanted = record(chance, 0) | {"$defs": {"node": node}}
    typed = {"type": "json_schema", "name": "a", "schema": wanted, "strict": True}
    tool = {"name": "f", "parameters": wanted, "input_schema": wanted, "strict": True}
    chat_format = {"response_format": {"type": "json_schema", "json_schema": typed}}
    path, plain, formatted, forced = chance.choice([
        ("/v1/completions", dict(prompt="Hi"), chat_format, chat_format),
        ("/v1/chat/completions", dict(messages=ASKED), chat_format,
         dict(tools=[{"function": tool}], tool_choice={"function": {"name": "f"}})),
        ("/v1/responses", dict(input="Hi"), dict(text={"format": typed}),
         dict(tools=[tool | {"type": "function"}], tool_choice={"type": "function", "name": "f"})),
        ("/v1/messages", dict(messages=ASKED), dict(output_config={"format": typed}),
         dict(tools=[tool], tool_choice={"type": "tool", "name": "f"})),
    ])  # fmt: skip
    fields = chance.choice([formatted, forced, None])
    if fields is None:
        fields = {"structured_outputs": {"regex": (wanted := regex(chance))}}
    # A random model would seldom stop of itself.
    sampling = dict(seed=chance.randrange(1000), max_tokens=120, logit_bias={"2": 4})
    quiet = {"chat_template_kwargs": {"enable_thinking": False}}
    return path, plain | fields | sampling | quiet, wanted


def finished_reply(path, response):
    """Its text, or its call's arguments. None if it was cut short."""
    if path == "/v1/responses":
        item = response["output"][-1]
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        return text if response["status"] == "completed" else None
    if path == "/v1/messages":
        block = (response["content"] or [{"text": ""}])[-1]
        text = json.dumps(block["input"]) if "input" in block else block["text"]
        return text if response["stop_reason"] != "max_tokens" else None
    (choice,) = response["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    calls = message.get("tool_calls")
    text = calls[0]["function"]["arguments"] if calls else message["content"]
    return text if choice["finish_reason"] != "length" else None


def fits(text, wanted):
    if isinstance(wanted, str):
        return re.fullmatch(wanted, text) is not None
    return jsonschema.Draft202012Validator(wanted).is_valid(json.loads(text))
