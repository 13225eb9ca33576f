"""The frontend's child that decodes and preprocesses images, in one fork for each connection."""

import json
import pickle
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from aserve.core.errors import StartupError
from aserve.core.forks import serve_forks
from aserve.core.images import SourceKind
from aserve.vision.decoding import decode
from aserve.vision.preprocessor import Preprocessor


def load(folder: str, settings: str, dtype: str) -> Callable[[socket.socket], None]:
    try:
        return partial(_answer, Preprocessor(Path(folder), json.loads(settings), dtype))
    except Exception as error:  # a processor can fail in any way
        return partial(_answer, error)


def _answer(preprocessor: Preprocessor | Exception, connection: socket.socket) -> None:
    """Each request is an image's source and digest, or None for the model's `ImageSupport`."""
    with connection.makefile("rwb") as stream:
        while True:
            request = pickle.load(stream)
            try:
                if isinstance(preprocessor, Exception):
                    raise preprocessor
                reply: Any = (
                    _process(preprocessor, *request) if request else preprocessor.describe()
                )
            except Exception as error:
                plain = type(error) in (ValueError, StartupError)
                reason = " ".join(str(error).split()).rstrip(".")[:600]
                reply = ValueError(reason if plain else f"{type(error).__name__}: {reason}")
            pickle.dump(reply, stream, protocol=5)
            stream.flush()
            del request, reply


def _process(preprocessor: Preprocessor, kind: SourceKind, data: bytes, digest: str) -> Any:
    image = decode(kind, data)
    try:
        return preprocessor(image, digest)
    except Exception as error:
        raise ValueError(f"is refused by the model's processor ({error})") from None


if __name__ == "__main__":
    serve_forks(partial(load, *sys.argv[1:]))
