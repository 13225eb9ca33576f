"""With a cold cache, go through the start-up's steps once only to compile their Triton kernels."""

from collections.abc import Callable
from concurrent.futures import as_completed, wait

from aserve.comm.expert_group import ExpertGroup
from aserve.runner.executor import Executor
from aserve.runner.shapes import Shape

_POLL_SECONDS = 0.1


def precompile(
    trial: Executor, peers: ExpertGroup, progress: Callable[[str, int, int], None]
) -> str:
    """Returns what was done, for the status. Every rank of a stage must call it.

    The ranks take each decision together, since the steps' NCCL collectives do run.
    """
    import triton  # a CPU's installation has none

    from aserve.kernels.compile_pool import RELEASES, CompilePool

    def anywhere(condition: bool) -> bool:
        return bool(peers.first_objection("yes" if condition else None, "compiling kernels"))

    if trial.other_compiler:  # whose kernels would run on the zeros that skipped kernels leave
        return f"one at a time (with {trial.other_compiler})"
    if anywhere(not triton.__version__.startswith(RELEASES)):
        return "one at a time (with this release of Triton)"
    pool = CompilePool()

    def report(phase: str = "", *_: int) -> None:
        progress("kernels", sum(job.done() for job in pool.jobs), len(pool.jobs))
        if phase == "graphs":  # or a rank with nothing to compile would get far ahead, and give up
            anywhere(False)

    with pool.instead_of_launches():
        # One token's kernels are specialized for the model, so they tell if the cache knows it.
        trial.run_dummy_step(Shape(1, "decode"), samples=1)
        again = anywhere(any(pool.compiled for _ in as_completed(pool.jobs)))
        while again:
            pool.guessed, known = False, len(pool.jobs)
            trial.rehearse(report)
            # Short waits, because the ranks give each other only so long to answer.
            while anywhere(bool(wait(pool.jobs, _POLL_SECONDS).not_done)):
                report()
            again = anywhere(pool.guessed and len(pool.jobs) > known)
    if not pool.compiled:
        return "cached"
    return f"{len(pool.compiled)} kernels on {pool.threads} threads"
