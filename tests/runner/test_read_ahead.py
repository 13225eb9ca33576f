"""Weights that arrive while the rank goes on with its start-up."""

import os
import threading

import pytest
import torch
from safetensors.torch import save_file

from aserve.core.sharding import Shard
from aserve.layers import parallel_checkpoint, read_ahead
from aserve.layers.module import Weight
from aserve.layers.read_ahead import ReadAheadCheckpoint
from tests.engine import Engine, Oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS = Weight("a", Shard((64, 256), 0, (range(8, 40),))), Weight("b", Shard((64, 256)))


@pytest.fixture(autouse=True)
def gate(monkeypatch):
    """The background threads read in small chunks, and only once this is set."""
    opened, read = threading.Event(), read_ahead.read_file
    monkeypatch.setattr(parallel_checkpoint, "_SLICE", 4096)
    monkeypatch.setattr(read_ahead, "_CHUNK", 5000)
    monkeypatch.setattr(read_ahead, "read_file", lambda *a: opened.wait(200) and read(*a))
    yield opened
    opened.set()


@pytest.fixture
def stored(tmp_path):
    tensors = {"a": torch.randn(64, 256), "b": torch.randn(64, 256)}
    save_file(tensors, tmp_path / "model.safetensors")
    return torch.cat([tensors["a"][8:40], tensors["b"]])


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_holds_zeros_until_it_is_filled(tmp_path, stored, gate, device):
    checkpoint = ReadAheadCheckpoint(tmp_path, torch.empty(0, device=device).device, torch.float32)
    later = checkpoint.read_ahead(*ROWS)
    assert torch.equal(checkpoint.read(*ROWS).cpu(), stored) and not later.any()
    threading.Timer(0.05, gate.set).start()
    checkpoint.finish(lambda done, total: None)
    assert torch.equal(later.cpu(), stored)


def test_a_tensor_of_another_type_is_converted_at_once(tmp_path, stored):
    checkpoint = ReadAheadCheckpoint(tmp_path, torch.device("cpu"), torch.bfloat16)
    assert torch.equal(checkpoint.read_ahead(*ROWS), stored.bfloat16())


def test_a_file_that_is_cut_short_meanwhile_is_an_error(tmp_path, stored, gate):
    checkpoint = ReadAheadCheckpoint(tmp_path, torch.device("cpu"), torch.float32)
    checkpoint.read_ahead(*ROWS)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    gate.set()
    with pytest.raises(OSError, match="cut short"):
        checkpoint.finish(lambda done, total: None)
    checkpoint.abandon()


@pytest.mark.gpu
def test_graphs_that_were_captured_before_the_weights_came_give_the_right_tokens(
    checkpoint, gate, monkeypatch
):
    finish, waiting = ReadAheadCheckpoint.finish, []

    def open_and_finish(reader, on_chunk):
        waiting.extend(chunk for chunk in reader._chunks if not chunk.done())
        gate.set()
        finish(reader, on_chunk)

    monkeypatch.setattr(ReadAheadCheckpoint, "finish", open_and_finish)
    folder, prompt = checkpoint(), [5, 6, 7, 8]
    with Engine(folder, device="cuda", max_num_seqs=4, max_num_batched_tokens=32) as engine:
        assert waiting
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))
