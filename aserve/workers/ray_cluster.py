"""An existing Ray cluster, which chooses the nodes and their GPUs. The ranks still talk by MPI."""

import logging
import math
import os
from typing import Any

from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.workers.host_list import HostShare


class RayCluster:
    """Each share of a replica is a Ray task, which holds a GPU for each rank, or else a CPU."""

    def __init__(self, options: Options) -> None:
        self._ray = ray = _join_cluster()
        self.address = ray.util.get_node_ip_address()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        on_gpus = options.device != "cpu" and any("GPU" in node for node in nodes)
        self._kind = kind = "GPU" if on_gpus or options.device == "cuda" else "CPU"
        sizes = [size for node in nodes if (size := int(node.get(kind, 0)))]
        if sum(sizes) < options.ranks:
            raise StartupError(
                f"This layout needs {options.ranks} {kind}s, and the Ray cluster has {sum(sizes)}."
            )
        # Equal shares keep a stage on one node where it fits, and fit any node that may be left.
        self._world_size = size = options.ranks // options.replicas
        self._each = size if size <= min(sizes) else math.gcd(size, *sizes)
        self.advice = (
            f"They need {size // self._each} times {self._each} free {kind}s of one Ray node: "
            "see `ray status`."
        )

    def shares(self, replica: int) -> list[HostShare]:
        each = self._each  # Ray shows a task its own GPUs alone
        return [HostShare("ray", each, 0, each)] * (self._world_size // each)

    def start(self, share: HostShare, command: list[str], job: bytes) -> "RayKeeper":
        def aserve_ranks() -> int:  # Ray sends a nested function whole, so nodes need not import it
            import subprocess

            # Ray kills a lost worker's process group, and the keeper has to outlive its ranks.
            keeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
            assert keeper.stdin is not None
            try:
                with keeper.stdin:
                    keeper.stdin.write(job)
                    keeper.stdin.flush()
                    return keeper.wait()
            finally:
                keeper.wait()

        if not self._ray.is_initialized():  # or it would start a cluster of its own
            raise StartupError("Ray has been shut down.")
        gpus = share.ranks if self._kind == "GPU" else 0
        task = self._ray.remote(num_gpus=gpus, num_cpus=share.ranks - gpus, max_retries=0)
        return RayKeeper(self._ray, task(aserve_ranks).remote())


class RayKeeper:
    def __init__(self, ray: Any, task: Any) -> None:
        self._ray, self._task, self._future = ray, task, task.future()

    def outcome(self) -> str | None:
        if not self._future.done():
            return None if self._ray.is_initialized() else "Ray has been shut down."
        if error := self._future.exception():
            return f"Ray lost their task or its node ({type(error).__name__})."
        if status := self._future.result():
            return (
                f"their Ray task ended with status {status}. Check that every node has this Python "
                "environment at the same path."
            )
        return ""

    def hang_up(self) -> None:
        self._cancel(force=False)

    def abandon(self) -> None:
        self._cancel(force=True)

    def _cancel(self, *, force: bool) -> None:
        if self.outcome() is None:
            self._ray.cancel(self._task, force=force)


def _join_cluster() -> Any:
    try:
        import ray
    except ImportError:
        raise StartupError(
            "distributed_executor_backend=ray needs Ray: pip install '.[ray]' in aserve's "
            "checkout. On one host, leave the option out."
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
        except ConnectionError:
            raise StartupError(
                "distributed_executor_backend=ray found no Ray cluster. Run this on one of its "
                "nodes, after `ray start`. On one host, leave the option out."
            ) from None
    return ray
