"""A rank's connection to its mask worker. No call here blocks for longer than it is told to."""

import math
import os
import select
import subprocess
import sys
from contextlib import suppress

from msgspec import json, structs

from aserve.core.launchers import python_path, without_launcher
from aserve.runner.mask_worker import MaskJob, MaskReply, mask_table, row_shape

_PROGRAM = sys.executable, "-P", "-m", MaskJob.__module__
_PIPE_BYTES = 1 << 20  # more than a pipe holds, so that a read never ends inside a line
_decode_replies = json.Decoder(MaskReply).decode_lines


class MaskClient:
    def __init__(self, folder: str, vocabulary: int, rows: int) -> None:
        memory = os.memfd_create("aserve-masks")
        try:
            os.ftruncate(memory, rows * math.prod(row_shape(vocabulary)) * 4)
            self.masks = mask_table(memory, vocabulary)
            self._process = subprocess.Popen(
                [*_PROGRAM, folder, str(vocabulary), str(memory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[memory],
                env=without_launcher() | {"PYTHONPATH": python_path()},
                start_new_session=True,  # it ends with its input, and Ctrl-C must not end it sooner
            )
        finally:
            os.close(memory)
        assert self._process.stdin and self._process.stdout
        self._jobs, self._replies = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._jobs, False)
        self._unsent = bytearray()
        self._last_grammar: str | None = None

    def send(self, jobs: list[MaskJob]) -> None:
        for job in jobs:
            if job.sampling is not None:
                job.same_grammar = job.sampling.grammar == self._last_grammar
                self._last_grammar = job.sampling.grammar
                if job.same_grammar:
                    job.sampling = structs.replace(job.sampling, grammar=None)
        self._unsent += json.encode(jobs) + b"\n"
        self._flush()

    def receive(self, seconds: float) -> list[MaskReply]:
        """The replies that are there, or the first to come. `EOFError` if the worker has died."""
        poller = select.poll()
        poller.register(self._replies, select.POLLIN)
        if self._unsent:
            poller.register(self._jobs, select.POLLOUT)
        ready = dict(poller.poll(1000 * seconds))
        self._flush()
        if self._replies not in ready:
            return []
        if not (lines := os.read(self._replies, _PIPE_BYTES)):
            raise EOFError
        return _decode_replies(lines)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _flush(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError, BrokenPipeError):  # `receive` reports a dead worker
                del self._unsent[: os.write(self._jobs, self._unsent)]
