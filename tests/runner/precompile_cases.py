"""`precompile_cases CASE` runs `precompile` with Triton's real compiler, and with no GPU."""

import json
import sys
import threading
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from aserve.comm.expert_group import ExpertGroup
from aserve.kernels import hardware
from aserve.runner.precompile import precompile


@triton.jit
def _fill(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE >= 0, "negative value")
    tl.store(out, VALUE)


class Trial:
    other_compiler = None

    def __init__(self, values):
        self.values, self.rehearsals, self.outputs = values, 0, []

    def run_dummy_step(self, shape, samples):
        self.launch(0)

    def rehearse(self, progress):
        self.rehearsals += 1
        for value in self.values * 2:
            self.launch(value)

    def launch(self, value):
        torch.full((64,), 7)  # what the next tensor would find in its memory
        out = torch.empty(64, dtype=torch.int64)
        hardware.fitted(_fill, (1,), out.device)(out, value, num_stages=3)
        self.outputs.append(bool(out.any()))


class ColdPeer(ExpertGroup):
    asked = 0

    def first_objection(self, said, topic):
        self.asked += 1
        return "yes" if self.asked == 2 else said


def main(case):
    compiled = []

    def note(*, compile, **_):
        on_pool = threading.current_thread() is not threading.main_thread()
        compiled.append((compile["constants"][1,], compile["num_stages"], on_pool))

    driver = SimpleNamespace(  # it cannot launch
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: None,
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.jit_post_compile_hook = note
    if "small card" in case:
        hardware.card_of = lambda device: SimpleNamespace(
            capability=(8, 9), fits=lambda kernel: getattr(kernel.metadata, "num_stages", 0) < 3
        )
    trial = Trial([1, -1 if "broken" in case else 2])
    peers = (ColdPeer if case == "cold peer" else ExpertGroup)(torch.device("cpu"))
    said, error = precompile(trial, peers, lambda *_: None), ""
    try:
        _fill.warmup(torch.int64, trial.values[1], grid=(1,), num_stages=3)
    except triton.CompilationError as raised:
        error = str(raised)
    print(json.dumps([said, trial.rehearsals, sorted(compiled), any(trial.outputs), error]))


if __name__ == "__main__":
    main(sys.argv[1])
