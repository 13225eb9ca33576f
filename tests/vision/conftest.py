import contextlib
import json
import socket
import threading

import pytest

from aserve.vision import config, worker
from tests.vision.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing("gemma3")` is the folder of a small random model that takes images."""
    folders = {}

    def build(family, **text):
        if family == "mistral3":
            pytest.importorskip("torchvision")
        if (key := repr((family, text))) not in folders:
            folder = tmp_path_factory.mktemp(family.replace("/", "-"))
            folders[key] = write_checkpoint(folder, family, **text)
        return folders[key]

    return build


class Threads:
    """Runs the worker's code in the place of its process, which takes seconds to import."""

    def __init__(self, job, module, *arguments):
        self._answer = worker.load(*arguments)

    def connect(self):
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._serve, args=[theirs], daemon=True).start()
        return ours

    def close(self):
        pass

    def _serve(self, connection):
        with connection, contextlib.suppress(EOFError):
            self._answer(connection)


@pytest.fixture
def no_children(monkeypatch):
    monkeypatch.setattr("aserve.llm.image_workers.ForkServer", Threads)
    monkeypatch.setattr(
        "aserve.core.model_config._language_model_by_transformers",
        lambda text: json.dumps(config.language_model(json.loads(text))),
    )
