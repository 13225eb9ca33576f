"""A rank that once, at its tenth step, makes a real illegal memory access on its GPU."""

import os
from pathlib import Path

import triton
import triton.language as tl

from aserve.loop.main import main


@triton.jit
def stray(target, offset):
    tl.store(target + offset, 0.0)


def faulting_stage():
    import torch

    from aserve.pp.stage import Stage
    from aserve.runner.executor import Executor

    launch = Executor.launch

    def fault_and_launch(executor, plan):
        if plan.number == 10 and not (marker := Path(os.environ["FAULT_MARKER"])).exists():
            marker.touch()
            stray[(1,)](torch.zeros(1, device="cuda"), 1 << 42)
        return launch(executor, plan)

    Executor.launch = fault_and_launch
    return Stage


if __name__ == "__main__":
    main(faulting_stage)
