"""Rewrite a command line of `vllm serve` or `vllm run-batch` into aserve's own flags."""

import argparse
import dataclasses
import difflib
import json
import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aserve.cli.flags import count_with_suffix
from aserve.cli.vllm_flags import SHORT_NAMES, TABLE, Row
from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.overrides import find_model, merged
from aserve.server.options import ServerOptions

logger = logging.getLogger(__name__)
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")
_TAKES = {"": 0, "=": 1, "+": 1 << 30}
_BOOLEANS = "true", "false"
# Less the key, and the addresses that Kubernetes sets for a Service whose name begins with vllm.
_UNUSED_VARIABLE = re.compile(r"VLLM_(?!API_KEY$|.*SERVICE_(HOST|PORT)|.*PORT_\d+_).*")


class Flag(NamedTuple):
    name: str  # in full, without dashes before it. `no-` stays
    values: list[str]
    keys: tuple[str, ...] = ()  # what followed dots: a place in the flag's JSON


class VllmCommand:
    """`words` is what aserve's parser is to read. Raises `StartupError` for what is refused."""

    def __init__(self, words: list[str], parser: argparse.ArgumentParser) -> None:
        self._notes: list[str] = []
        self._expected: dict[str, str] = {}  # what the checkpoint has to be, and which flag says so
        self._own = {each.lstrip("-"): a for a in parser._actions for each in a.option_strings}
        self._rows: dict[str, list[tuple[str, Row]]] = defaultdict(list)
        self._takes = {"model": 1}
        for row in TABLE:
            for entry in row.flags.split():
                name, sign, pattern = re.split("([=+]|$)", entry, maxsplit=1)
                self._rows[name].append((pattern, row))
                self._takes[name] = _TAKES[sign]
        for name, action in self._own.items():
            self._takes[name] = _TAKES[{0: "", None: "=", "+": "+"}[action.nargs]]
        self.words = self._translate(words)

    def settle(self, model: str, options: Options) -> Options:
        """Log the flags that are not needed, and hold the others against the checkpoint."""
        if expected := self._expected:
            config, pooling = find_model(model, options, weights=False)[1:3]
            if "quantized" in expected and not config.quantization:
                raise StartupError(
                    f"{expected['quantized']} needs a checkpoint in that format, and {model} is "
                    "not quantized. Serve one that is, or use --quantization fp8."
                )
            if flag := expected.get("generates" if pooling else "pools"):
                raise StartupError(
                    f"{flag} does not fit {model}, which {'does not' if pooling else 'can only'} "
                    "generate. A model embeds or reranks if its sentence-transformers files say so."
                )
            reasons = dict.fromkeys(expected, "the checkpoint's files say so")
            if "experts" in expected and options.ep == 1:
                reasons["experts"] = "this model has too few experts that aserve can spread"
                ranks = options.dp * options.tp
                if config.experts >= ranks and config.model_impl == "aserve":
                    options = dataclasses.replace(options, ep=ranks)
                    del reasons["experts"]
            elif "experts" in expected:
                reasons["experts"] = "--ep is given"
            self._notes += [f"{expected[kind]} is not needed: {r}." for kind, r in reasons.items()]
        for note in self._notes:
            logger.info("%s", note)
        if unused := sorted(filter(_UNUSED_VARIABLE.fullmatch, os.environ)):
            logger.warning("These variables of vLLM have no effect: %s.", ", ".join(unused))
        return options

    def _translate(self, words: list[str]) -> list[str]:
        flags, models = self._group(words)
        if models and any(flag.name == "model" and flag.values != models[:1] for flag in flags):
            raise StartupError(f"The model is given twice: as {models[0]}, and by --model.")
        for path in [flag.values[0] for flag in flags if flag.name == "config"]:
            given = {self._subject(flag.name) for flag in flags if not flag.keys}
            flags[:0] = [f for f in self._read_file(path) if self._subject(f.name) not in given]
        models = models or [flag.values[0] for flag in flags if flag.name == "model"][-1:]
        # A flag that takes several values may have taken the model too. If two could have, none is
        # guessed, or an API key might be looked up on the hub.
        if not models and len(greedy := [flag for flag in flags if len(flag.values) > 1]) == 1:
            models = [greedy[0].values.pop()]
        flags = _join_dotted([flag for flag in flags if flag.name not in ("model", "config")])
        refusals: list[str] = []
        own = _join_dotted([each for flag in flags for each in self._judge(flag, refusals)])
        if refusals:
            raise StartupError("\n".join(refusals))
        for name, values, _ in own:
            start = _dashed(name)
            models += [f"{start}={values[0]}"] if len(values) == 1 else [start, *values]
        return models

    def _judge(self, flag: Flag, refusals: list[str]) -> list[Flag]:
        """The flags of aserve that stand for this one."""
        name, value = flag.name, " ".join(flag.values)
        base = name if name in self._takes else name.removeprefix("no-")
        pattern, row = next((e for e in self._rows[base] if _matches(e[0], value)), ("", None))
        shown = f"--{name} {value}" if pattern or len(self._rows[base]) > 1 else f"--{name}"
        if base != name and (row is None or row.verdict != "unneeded"):
            self._notes.append(f"{shown} is not needed: that is the default.")
        elif row is None:
            return [flag]
        elif row.verdict == "unneeded":
            self._notes.append(f"{shown} is not needed: {row.text}.")
        elif row.verdict == "refused":
            refusals.append(f"{shown} is not supported: {row.text}.")
        elif row.verdict == "expects":
            self._expected[row.text] = shown
        elif row.text.startswith("$"):
            os.environ[row.text[1:]] = value
        else:
            target, *values = row.text.split()
            target, *keys = target.lstrip("-").split(".")
            return [Flag(target, values or flag.values, tuple(keys))]
        return []

    def _group(self, words: list[str]) -> tuple[list[Flag], list[str]]:
        """The flags with their values, and the words that belong to none."""
        flags, others = [], []
        unread = deque(re.sub(r"^-O(\d)$", r"-O=\1", word) for word in words)
        while unread:
            if not _FLAG.match(word := unread.popleft()):
                others += [word] if word != "--" else []
                continue
            written, equals, value = word.partition("=")
            written, *keys = written.split(".")
            name, values = self._full_name(written), [value] if equals else []
            takes = 1 if keys else self._takes.get(name, 0)
            while not equals and len(values) < takes and unread and not _FLAG.match(unread[0]):
                values.append(unread.popleft())
            if not takes and not equals and unread and unread[0].lower() in _BOOLEANS:
                values.append(unread.popleft())  # as in `--enable-chunked-prefill False`
            flags.append(self._checked(Flag(name, values, tuple(keys)), takes))
        return flags, others

    def _checked(self, flag: Flag, takes: int) -> Flag:
        name, values, _ = flag
        if name == "limit-mm-per-prompt" and re.fullmatch(r"(\w+=\d+,?)+", "".join(values)):
            counts = {kind: int(n) for kind, n in re.findall(r"(\w+)=(\d+)", values[0])}
            return Flag(name, [json.dumps(counts)])  # as vLLM took it before JSON
        if name == "help":  # vLLM's takes a topic
            return Flag(name, [])
        if not takes and values and values[0].lower() in _BOOLEANS:
            opposite = name[3:] if name.startswith("no-") else f"no-{name}"
            return Flag(name if values[0].lower() == "true" else opposite, [])
        # Alone, --hf-token means the token that the hub's client has stored.
        if len(values) > takes or (takes and not values and name != "hf-token"):
            raise StartupError(f"{_dashed(name)} takes {'one value' if takes else 'no value'}.")
        return flag

    def _full_name(self, written: str) -> str:
        """vLLM takes underscores, and any start of a name that no other flag shares."""
        name = SHORT_NAMES.get(written) or written.lstrip("-").replace("_", "-")
        if name in self._takes or self._takes.get(name.removeprefix("no-")) == 0:
            return name
        if name.replace("-", "_") in ServerOptions.__dataclass_fields__:  # --host is not --hosts
            raise StartupError(f"{written} is only for aserve serve.")
        if len(longer := [each for each in self._takes if each.startswith(name)]) == 1:
            return longer[0]
        near = longer or difflib.get_close_matches(name, self._takes, n=1)
        hint = f"Did you mean --{near[0]}?" if near else "--help lists the flags."
        raise StartupError(f"aserve does not know the flag {written}. {hint}")

    def _subject(self, name: str) -> str:
        name = name.removeprefix("no-")
        return self._own[name].dest if name in self._own else name

    def _read_file(self, path: str) -> Iterator[Flag]:
        import yaml

        try:
            # From a file, and not from its bytes, or an error would quote a line with a key.
            with Path(path).expanduser().open("rb") as file:
                settings = yaml.safe_load(file) or {}
                file.seek(0)
                texts = yaml.load(file, yaml.BaseLoader)  # YAML would make 83 of the key 0123
        except (OSError, ValueError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise StartupError(f"--config {path} cannot be read: {reason}") from None
        if not isinstance(settings, dict) or "config" in settings:
            raise StartupError(f"--config {path} must have lines like `max-model-len: 4096`.")
        for key, value in settings.items():
            written, *keys = str(key).split(".")
            name = self._full_name(written)
            takes = 1 if keys else self._takes.get(name, 0)
            if value not in (None, []):
                text = texts.get(key, value)  # a key that `<<` merged in has no text here
                several = isinstance(value, list) and takes > 1
                pairs = zip(value, text, strict=True) if several else [(value, text)]
                values = [_word(*pair) for pair in pairs]
                yield self._checked(Flag(name, values, tuple(keys)), takes)
            elif name == "api-key":  # as when a variable that fills the file in was not set
                raise StartupError(f"--config {path} has an empty {key}. Give one, or remove it.")


def _dashed(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"


def _word(value: Any, text: Any) -> str:
    """A value of a YAML file as a command line would have it."""
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return str(value if isinstance(value, bool) else text)


def _matches(pattern: str, value: str) -> bool:
    if pattern.startswith("{"):
        return isinstance(read := _json(value), dict) and {*read} <= {*pattern[1:-1].split(",")}
    return not pattern or bool(re.fullmatch(pattern, value))


def _join_dotted(flags: list[Flag]) -> list[Flag]:
    """`--a.b 1 --a.c 2` is `--a '{"b": 1, "c": 2}'`, over whatever `--a` itself gives."""
    objects: dict[str, Any] = {flag.name: {} for flag in flags if flag.keys}
    for name, values, keys in sorted(flags, key=lambda flag: bool(flag.keys)):
        if name in objects:
            value = values[0].split(",") if keys and keys[-1].endswith("+") else _json(values[0])
            for key in reversed(keys):
                value = {key.removesuffix("+"): value}
            if not isinstance(value, dict):
                raise StartupError(f"--{name} must be a JSON object.")
            objects[name] = merged(objects[name], value)
    plain = [flag for flag in flags if flag.name not in objects]
    return plain + [Flag(name, [json.dumps(value)]) for name, value in objects.items()]


def _json(text: str) -> Any:
    """A value that is neither JSON nor a number with a suffix is a string."""
    for read in json.loads, count_with_suffix:
        try:
            return read(text.lower() if text in ("True", "False") else text)
        except ValueError:
            continue
    return text
