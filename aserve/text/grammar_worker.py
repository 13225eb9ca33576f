"""The process that builds grammars for the frontend, each in a fork with a budget of its own.

llguidance cannot be interrupted, and limits neither its time nor its memory. A fork shares the
vocabulary, which is slow to load, and the kernel ends one that overruns.
"""

import os
import pickle
import resource
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from aserve.core.errors import RequestError
from aserve.core.forks import serve_forks
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.text.grammar import CPU_SECONDS, MEMORY_BYTES, Grammar
from aserve.text.grammar_build import build_grammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_STACK_BYTES = 6 << 20  # less than a rank's 8 MiB, so that what nests too deeply crashes only here


def load(folder: Path, size: int) -> Callable[[socket.socket], None]:
    """On each connection, one grammar is asked for."""
    try:
        vocabulary = load_vocabulary(folder, size)
        new_matcher(vocabulary, 'start: "a"')  # the first builds tables that all forks then share
    except ValueError as error:
        return partial(_answer, error)
    return partial(_answer, vocabulary)


def _answer(vocabulary: "LLTokenizer | Exception", connection: socket.socket) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust reports each allocation that fails
    memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, memory),
        (resource.RLIMIT_STACK, _STACK_BYTES),
    ):
        most = resource.getrlimit(limit)[1]
        value = value if most == resource.RLIM_INFINITY else min(value, most)
        resource.setrlimit(limit, (value, value))
    spec = pickle.load(connection.makefile("rb"))
    result: Grammar | RequestError
    try:
        if isinstance(vocabulary, Exception):
            raise RequestError(
                f"This model's tokenizer cannot be used with a grammar: {vocabulary}"
            )
        result = build_grammar(spec, vocabulary)
    except RequestError as error:
        result = error
    except MemoryError:
        return
    except Exception as error:  # such as a lone surrogate, or a schema that nests without end
        result = RequestError(f"Invalid {spec.param}: {error!s:.300}", spec.param)
    connection.sendall(pickle.dumps(result))


if __name__ == "__main__":
    serve_forks(partial(load, Path(sys.argv[1]), int(sys.argv[2])))
