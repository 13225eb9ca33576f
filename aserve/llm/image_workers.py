"""Have child processes decode and preprocess images, each once while it is in use or recent."""

import hashlib
import json
import os
import pickle
import queue
import socket
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil

from aserve.core.cgroups import cpu_quota, memory_room
from aserve.core.errors import EngineError, Overloaded
from aserve.core.forks import PATIENCE_SECONDS, ForkServer
from aserve.core.images import Image, ImageSupport, refusal
from aserve.llm.image_sources import Source

_MOST_PROCESSES = 16
_RECENT_BYTES = 512 << 20  # a conversation sends its images again with every turn
_HELD_SHARE = 1 / 8  # of the host's memory, for pixels. The ranks hold as much again


class Processed:
    def __init__(self, text: str, image: Image) -> None:
        self.text = text  # what takes the place of the image's placeholder
        self.image = image
        self.size = sum(len(each.data) for each in image.inputs.values())
        for name, each in image.inputs.items():
            if name.startswith("pixel_"):  # these travel to the ranks as attachments
                image.inputs[name] = each._replace(data=pickle.PickleBuffer(each.data))


class ImageWorkers:
    """Its methods may run on any thread, and block it."""

    def __init__(self, folder: Path, settings: dict[str, Any], dtype: str) -> None:
        arguments = str(folder), json.dumps(settings), dtype
        self._server = ForkServer("preprocesses images", "aserve.vision.worker", *arguments)
        self._count = max(int(min(len(os.sched_getaffinity(0)), cpu_quota(), _MOST_PROCESSES)), 1)
        self._threads = ThreadPoolExecutor(self._count, "aserve-image")
        self._idle: queue.LifoQueue[socket.socket] = queue.LifoQueue()
        self._lock = threading.Lock()
        self._pending: dict[str, Future[Processed]] = {}  # by digest
        self._recent: OrderedDict[str, Processed] = OrderedDict()
        self._held: WeakSet[Processed] = WeakSet()
        self.most_held_bytes = (
            int(min(psutil.virtual_memory().total, memory_room()) * _HELD_SHARE) + _RECENT_BYTES
        )
        self._closed = False

    def describe(self) -> ImageSupport:
        """A `ValueError` says why the model cannot take images."""
        support: ImageSupport = self._ask(None)
        return support

    def process(self, sources: Sequence[Source], salt: str | None) -> Iterator[Processed]:
        """A few at a time, so that the caller can stop at a prompt that has grown too long."""
        for first in range(0, len(sources), self._count):
            futures = [self._submit(each, salt) for each in sources[first : first + self._count]]
            for index, future in enumerate(futures, first):
                try:
                    yield future.result()
                except ValueError as error:
                    raise refusal(index, str(error)) from None

    def close(self) -> None:
        self._closed = True
        self._server.close()
        self._threads.shutdown(wait=False)
        self._hang_up()
        with self._lock:
            self._recent.clear()

    def _submit(self, source: Source, salt: str | None) -> Future[Processed]:
        hashed = hashlib.sha256(json.dumps([salt, source.kind]).encode())
        hashed.update(source.data)
        digest = hashed.hexdigest()
        with self._lock:
            if digest in self._recent:
                self._recent.move_to_end(digest)
                known: Future[Processed] = Future()
                known.set_result(self._recent[digest])
                return known
            if self._closed:
                raise EngineError("The model has been closed.")
            if digest not in self._pending:
                self._pending[digest] = self._threads.submit(self._process, source, digest)
            return self._pending[digest]

    def _process(self, source: Source, digest: str) -> Processed:
        try:
            with self._lock:
                if sum(each.size for each in self._held) > self.most_held_bytes:
                    raise Overloaded("The images of open requests take all the memory set aside.")
            processed = Processed(*self._ask((*source, digest)))
            with self._lock:
                self._held.add(processed)
                self._recent[digest] = processed
                while sum(each.size for each in self._recent.values()) > _RECENT_BYTES:
                    self._recent.popitem(last=False)
            return processed
        finally:
            with self._lock:
                del self._pending[digest]

    def _ask(self, request: object) -> Any:
        """A fork that ends is replaced once, since it may have been killed while it was idle."""
        for attempt in range(2):
            connection = (None if attempt else self._take_idle()) or self._server.connect()
            try:
                with connection.makefile("rwb") as stream:
                    pickle.dump(request, stream, protocol=5)
                    stream.flush()
                    reply = pickle.load(stream)
            except TimeoutError:
                connection.close()
                raise EngineError(f"An image took more than {PATIENCE_SECONDS} s.") from None
            except (OSError, EOFError, pickle.UnpicklingError):
                connection.close()
                continue
            self._idle.put(connection)
            if self._closed:
                self._hang_up()
            if isinstance(reply, ValueError):
                raise reply
            return reply
        raise ValueError("ends the process that decodes it")

    def _take_idle(self) -> socket.socket | None:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return None

    def _hang_up(self) -> None:
        while connection := self._take_idle():
            connection.close()
