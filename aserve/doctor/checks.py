"""The doctor's checks, in order. One that the later ones depend on ends the run if it fails."""

from functools import partial
from typing import get_args

import torch

from aserve.comm.hosts import local_host_info, thread_share
from aserve.core.findings import Examination
from aserve.core.options import Options, Strategy
from aserve.doctor import gpu, machine
from aserve.doctor.collectives import Collectives, mpi
from aserve.doctor.examiner import Examiner
from aserve.runner.device import choose_device


def run_checks(examiner: Examiner, order: Examination) -> int:
    """Returns how many GPUs this rank can use."""
    run, world, rank = examiner.run, examiner.world, examiner.rank
    on_gpus = order.device != "cpu"
    if order.machine:
        run("software", machine.versions)
        run("host", machine.host)
        on_gpus = run("driver", partial(gpu.driver, order.device))
    own = local_host_info(on_gpus)
    hosts = world.allgather(own) if world else [own]
    near = [n for n, info in enumerate(hosts) if (info.host, info.gpus) == (own.host, own.gpus)]
    options = Options(device="cuda" if on_gpus else "cpu", share_gpu=True)
    device = choose_device(options, near.index(rank), len(near))
    gpus = torch.cuda.device_count() if on_gpus else 0
    torch.set_num_threads(thread_share(hosts, rank, torch.get_num_threads()))
    if order.machine:
        run("compiler", partial(machine.compiler, needed=gpu.expected(order.device)))
        run("shared memory", machine.shared_memory)
        run("interfaces", machine.interfaces)
        run("kernels", partial(gpu.kernels, device))
        run("DeepGEMM", partial(gpu.deep_gemm, device))
    if world is None or not run("MPI", partial(mpi, world, hosts), timed=True):
        return gpus
    shared = any(world.allgather(0 < gpus < len(near)))
    ranks = Collectives(world, hosts, device, order.timeout, shared=shared)
    if run("process group", ranks.connect, timed=True):
        run("peer access", ranks.peer_access)
        for strategy in get_args(Strategy):
            run(f"all-reduce: {strategy}", partial(ranks.all_reduce, strategy), timed=True)
        run("dispatch: all-to-all", ranks.all_to_all, timed=True)
        run("dispatch: peer memory", ranks.peer_dispatch, timed=True)
    return gpus
