"""Get a request's grammar from the process that builds them, once for all requests alike."""

import hashlib
import logging
import pickle
import threading
from collections import OrderedDict
from copy import copy
from dataclasses import replace
from pathlib import Path

from aserve.core.errors import EngineError, RequestError
from aserve.core.forks import PATIENCE_SECONDS, ForkServer
from aserve.text.grammar import CPU_SECONDS, MEMORY_BYTES, Grammar, GrammarSpec, GrammarTooLarge

logger = logging.getLogger(__name__)
MAX_SPEC_BYTES = 4 << 20
_REMEMBERED = 64


class GrammarCompiler:
    """`compile` may run on any thread, and blocks it. The process starts at the first grammar."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        module = "aserve.text.grammar_worker"
        self._server = ForkServer("compiles grammars", module, str(folder), str(vocab_size))
        self.close = self._server.close
        self._lock = threading.Lock()
        self._results: OrderedDict[bytes, Grammar | RequestError] = OrderedDict()

    def compile(self, spec: GrammarSpec) -> Grammar:
        request = _pickled(spec)
        key = hashlib.sha256(request).digest()
        with self._lock:
            if (result := self._results.get(key)) is not None:
                self._results.move_to_end(key)
        if result is None:
            result = self._build(spec, request)
            with self._lock:
                self._results[key] = result
                if len(self._results) > _REMEMBERED:
                    self._results.popitem(last=False)
        if isinstance(result, RequestError):
            raise copy(result)  # so that the one kept gathers no traceback
        return result

    def _build(self, spec: GrammarSpec, request: bytes) -> Grammar | RequestError:
        result = self._ask(request, spec.param)
        if isinstance(result, GrammarTooLarge) and spec.markup.functions.keys() - spec.strict:
            result = self._ask(_pickled(replace(spec, loose=True)), spec.param)
        if isinstance(result, Grammar) and result.relaxed:
            logger.info("These tools' schemas are enforced only in part: %.200r.", result.relaxed)
        if isinstance(result, Grammar) and result.calls_as_json:
            logger.info("Calls are forced as JSON: the model's syntax cannot hold their schemas.")
        return result

    def _ask(self, request: bytes, param: str) -> Grammar | RequestError:
        try:
            with self._server.connect() as connection, connection.makefile("rb") as replies:
                connection.sendall(request)
                reply = replies.read()
        except TimeoutError:  # the machine is busy, which is no fault of this grammar
            raise EngineError(
                f"The grammar was not compiled within {PATIENCE_SECONDS} s."
            ) from None
        except ConnectionError:
            reply = b""
        if reply:
            result: Grammar | RequestError = pickle.loads(reply)
            return result
        return GrammarTooLarge(
            f"{param} is too complex: its grammar does not compile within the budget of "
            f"{CPU_SECONDS} s of CPU time and {MEMORY_BYTES // 10**6} MB. Simplify it.",
            param,
        )


class _BoundedBuffer(bytearray):
    """pickle holds the GIL except while it calls this, which it does for every 64 KiB."""

    def write(self, data: bytes) -> None:
        self.extend(data)
        if len(self) > MAX_SPEC_BYTES:
            raise OverflowError


def _pickled(spec: GrammarSpec) -> bytes:
    buffer = _BoundedBuffer()
    pickler = pickle.Pickler(buffer, protocol=5)
    pickler.fast = True  # no memo, so that equal specs give equal bytes
    try:
        pickler.dump(spec)
    except OverflowError:
        limit = f"{MAX_SPEC_BYTES >> 20} MiB"
        raise RequestError(
            f"{spec.param} is larger than the limit of {limit}.", spec.param
        ) from None
    except (RecursionError, ValueError):
        raise RequestError(f"{spec.param} is nested too deeply.", spec.param) from None
    return bytes(buffer)
