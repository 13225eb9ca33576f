"""Ranks whose device thread blocks for ever at its tenth step, if a file holds their pid."""

import os
import threading
from pathlib import Path

from aserve.loop.main import main


def hung_kernel():
    threading.Event().wait()


def hanging_stage():
    from aserve.pp.stage import Stage
    from aserve.runner.executor import Executor

    launch = Executor.launch

    def launch_or_hang(executor, plan):
        if plan.number == 10 and Path(os.environ["VICTIM_FILE"]).read_text() == str(os.getpid()):
            hung_kernel()
        return launch(executor, plan)

    Executor.launch = launch_or_hang
    return Stage


if __name__ == "__main__":
    main(hanging_stage)
