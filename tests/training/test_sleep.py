"""A GPU's way to sleep, on the CPU: the driver is played by mmap, and unmapping wipes a range."""

import ctypes
import mmap
import os

import pytest
import torch

from aserve.runner import adapters, address_range, cache, commands, sleep, states
from tests.checkpoints import FAMILIES, HYBRIDS, MORE_FAMILIES
from tests.engine import Engine
from tests.lora.adapters import PROMPTS, load_adapters, obey, write_adapter
from tests.training.weights import trained

SLOW = os.environ.get("ASERVE_TEST_SLOW")


class Driver:
    def __init__(self):
        self.ranges, self.mapped, self.room, self.freed = {}, set(), float("inf"), 0

    def cuMemGetAllocationGranularity(self, grain, *_):
        grain._obj.value = mmap.PAGESIZE

    def cuMemAddressReserve(self, address, size, *_):
        memory = mmap.mmap(-1, size.value)
        address._obj.value = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.ranges[address._obj.value] = memory

    def cuMemCreate(self, *_):
        return 2 if len(self.mapped) >= self.room else 0

    def cuMemMap(self, address, size, *_):
        assert address.value not in self.mapped
        self.mapped.add(address.value)
        ctypes.memset(address.value, 0xFF, size.value)  # NaN in every float type

    def cuMemUnmap(self, address, size):
        self.mapped.remove(address.value)
        ctypes.memset(address.value, 0xFF, size.value)

    def cuMemAddressFree(self, address, _):
        assert address.value not in self.mapped
        del self.ranges[address.value]
        self.freed += 1

    cuMemRelease = cuMemSetAccess = staticmethod(lambda *_: 0)


@pytest.fixture
def driver(monkeypatch):
    def zeros(*shape, dtype, device):  # of torch's own allocator, as on a GPU
        return torch.zeros(shape, dtype=dtype, device=device)

    def on_the_cpu(executor):
        return sleep.GpuSleep(executor, torch.device("cpu"))

    driver = Driver()
    monkeypatch.setattr(address_range, "_driver", lambda: driver)
    monkeypatch.setattr(commands, "CpuSleep", on_the_cpu)
    monkeypatch.setattr(sleep, "_SMALLEST", 2048)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr("aserve.runner.executor.Executor.prepare_shapes", lambda *_: None)
    for module in adapters, cache, states:
        monkeypatch.setattr(module, "lazy_zeros", zeros)
    yield driver
    assert not driver.ranges


def small_engine(folder, **options):
    return Engine(folder, kv_cache_tokens=256, max_num_seqs=4, **options)


def replies(engine, **sampling):
    engine.scheduler.forget_prefixes()
    made = engine.generate(PROMPTS[:2], max_tokens=4, **sampling)
    return [(each.tokens, each.logprobs) for each in made]


def fall_asleep(engine, driver):
    assert obey(engine, "prepare to sleep") == obey(engine, "sleep") == "" and not driver.mapped
    return set(driver.ranges)


@pytest.mark.parametrize("family", FAMILIES | MORE_FAMILIES | HYBRIDS if SLOW else ["nemotron_h"])
def test_tensors_come_back_at_the_same_addresses(checkpoint, driver, family):
    with small_engine(checkpoint(family)) as engine:
        before = replies(engine)
        addresses = fall_asleep(engine, driver)
        caches = {each.untyped_storage().data_ptr() for each in engine.runner.executor.caches}
        assert caches < addresses
        for _ in range(2):
            assert obey(engine, "wake up") == "" and driver.mapped == addresses
            assert replies(engine) == before
            assert fall_asleep(engine, driver) == addresses


def test_weights_and_adapters_change_while_it_sleeps(checkpoint, driver, tmp_path):
    base = checkpoint("llama", vocab_size=259)
    new = trained(base, tmp_path / "new")
    narrow, wide = (write_adapter(base, tmp_path / str(r), r=r) for r in (4, 24))
    with small_engine(new) as engine:
        load_adapters(engine, narrow, wide)
        wanted = [replies(engine, adapter=id) for id in range(3)]
    with small_engine(base) as engine:
        load_adapters(engine, narrow)
        assert replies(engine, adapter=1) != wanted[1]
        first = fall_asleep(engine, driver)
        obey(engine, "update weights", folder=str(new))
        load_adapters(engine, narrow, wide)
        driver.room = len(first) // 2
        assert "Too little" in obey(engine, "wake up") and not driver.mapped
        driver.room = float("inf")
        for _ in range(2):  # the second sleep moves the new stacks, and frees the old ones
            assert obey(engine, "wake up") == ""
            assert [replies(engine, adapter=id) for id in range(3)] == wanted
            fall_asleep(engine, driver)
            assert driver.freed >= 4 * 4 * 2  # layers, fused linears, and A and B
