"""Get a request's grammar from the process that builds them, once for all requests alike."""

import hashlib
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from copy import copy
from dataclasses import replace
from pathlib import Path

from aserve.core.errors import EngineError, RequestError
from aserve.core.launchers import python_path
from aserve.text.grammar import CPU_SECONDS, MEMORY_BYTES, Grammar, GrammarSpec, GrammarTooLarge

logger = logging.getLogger(__name__)
MAX_SPEC_BYTES = 4 << 20
_REMEMBERED = 64
_PATIENCE_SECONDS = 120  # the budget is of CPU time, which a busy machine hands out slowly


class GrammarCompiler:
    """`compile` may run on any thread, and blocks it. The process starts at the first grammar."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        module = "aserve.text.grammar_worker"
        self._command = [sys.executable, "-P", "-m", module, str(folder), str(vocab_size)]
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._closed = False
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

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._worker:
                self._worker.stop()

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
            with self._connect() as connection, connection.makefile("rb") as replies:
                connection.sendall(request)
                reply = replies.read()
        except TimeoutError:  # the machine is busy, which is no fault of this grammar
            raise EngineError(
                f"The grammar was not compiled within {_PATIENCE_SECONDS} s."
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

    def _connect(self) -> socket.socket:
        """To a fork that awaits a request. A worker that has died is replaced."""
        for _ in range(2):
            ours, theirs = socket.socketpair()
            ours.settimeout(_PATIENCE_SECONDS)
            with self._lock:
                if self._closed:
                    raise EngineError("The model has been closed.")
                if self._worker is None or not self._worker.stop.alive:
                    self._worker = _Worker(self._command)
                worker = self._worker
            try:
                with theirs:
                    socket.send_fds(worker.control, [b"+"], [theirs.fileno()])
                if ours.recv(1):
                    return ours
            except OSError:
                pass
            ours.close()
            worker.stop()
        raise EngineError("The process that compiles grammars does not start. See the log.")


class _Worker:
    def __init__(self, command: list[str]) -> None:
        self.control, theirs = socket.socketpair()
        # Threads do not survive a fork, and a session of its own keeps Ctrl-C from it.
        settings = {"PYTHONPATH": python_path(), "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=os.environ | settings, start_new_session=True
            )
        self.stop = weakref.finalize(self, _stop, process, self.control, os.getpid())


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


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
