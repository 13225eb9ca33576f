"""`aserve doctor` as users run it, on this machine and with faults planted in it."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from aserve.core.findings import Trouble, redact
from aserve.doctor import gpu
from tests.workers.launching import family, launcher, running, survivors
from tests.workers.network import ADDRESSES, on, running_on, ssh_hosts

DOCTOR = (sys.executable, "-m", "aserve", "doctor")
slow = pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")
DRIVER = """
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuInit(int flags) { return STATUS; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_PLANTED"; return 0; }
"""
# Python imports this as `sitecustomize`. It spoils one of torch's collectives on the last rank.
SABOTAGE = """
import sys, time
if "aserve.doctor" in sys.orig_argv:
    import torch.distributed as dist
    def spoil(name, harm):
        real = getattr(dist, name)
        def spoiled(out, *more, **named):
            real(out, *more, **named)
            if (more or named) and dist.get_rank() == 1:
                harm(out)
        setattr(dist, name, spoiled)
"""
WRONG_SUM = "    spoil('all_reduce', lambda out: len(out) == 64 and out[-1, -1].add_(1))\n"
WRONG_TOKENS = "    spoil('all_to_all_single', lambda o: o.is_floating_point() and o.mul_(1.1))\n"
HANG = "    spoil('all_reduce', lambda out: time.sleep(1000))\n"


def examine(*command, **environment):
    """The exit status, and by check its verdict and text. No process may be left."""
    with running(*command, **environment) as process:
        seen = set()
        while process.poll() is None:
            seen |= {*family(process)}
            time.sleep(0.2)
        assert not survivors(seen, 5)
        report, errors = process.communicate()
    print(report, errors)
    found = re.findall(r"^(ok|skip|warn|FAIL) +(.{24}) (.*(?:\n +-> .*)?)", report, re.M)
    return process.returncode, {name.strip(): (verdict, text) for verdict, name, text in found}


def named(verdict, findings):
    return {name for name, found in findings.items() if found[0] == verdict}


def plant_driver(folder, status):
    command = ["gcc", "-shared", "-fPIC", f"-DSTATUS={status}", "-o", folder / "libcuda.so.1"]
    subprocess.run([*command, "-xc", "-"], input=DRIVER, text=True, check=True)
    return str(folder)


def test_a_sound_machine_passes_and_the_report_holds_no_secret():
    secrets = dict(HF_TOKEN="hf_s3cr3t", ASERVE_API_KEY="s3cr3t", NCCL_PLUGIN_LOGIN="s3cr3t")
    status, findings = examine(*DOCTOR, "--device", "cpu", NCCL_NVLS_ENABLE="0", **secrets)
    assert status == 0 and not named("FAIL", findings)
    timed = {"MPI", "process group", "all-reduce: auto", "all-reduce: nccl", "dispatch: all-to-all"}
    assert named("ok", findings) >= {"software", "compiler", "interfaces", *timed}
    assert all(re.search(r"\d [um]s", findings[name][1]) for name in timed)
    assert "NCCL_NVLS_ENABLE=0 NCCL_PLUGIN_LOGIN" in findings["host"][1]
    assert "s3cr3t" not in str(findings)


@pytest.mark.gpu
def test_every_check_passes_on_a_gpu():
    status, findings = examine(*DOCTOR, "--device", "cuda")
    assert status == 0 and named("skip", findings) <= {"DeepGEMM"}


def test_five_faults_of_the_machine_are_each_named_with_a_remedy(tmp_path):
    own_mounts = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("no mount namespaces here")
    small = 'mount -t tmpfs -o size=8m shm /dev/shm && exec "$@"'
    status, findings = examine(
        *own_mounts, "sh", "-c", small, "sh", *DOCTOR,
        LD_LIBRARY_PATH=plant_driver(tmp_path, 802),
        CC=str(tmp_path / "no-cc"),
        NCCL_SOCKET_IFNAME="ib9",
        ASERVE_MPIEXEC="false",
    )  # fmt: skip
    assert status == 1
    assert named("FAIL", findings) == {"driver", "compiler", "shared memory", "interfaces", "MPI"}
    for name, words in {
        "driver": "CUDA_ERROR_PLANTED .802.*-> Start nvidia-fabricmanager",
        "compiler": "no-cc cannot build.*-> Install gcc",
        "shared memory": "only 8 MiB.*-> .*--shm-size",
        "interfaces": "NCCL_SOCKET_IFNAME does not match.* lo.*-> Set",
        "MPI": "mpiexec exited with status 1.*-> Check that",
    }.items():
        assert re.search(words, findings[name][1], re.S)


@pytest.mark.parametrize("name", ["mpich", pytest.param("openmpi", marks=slow)])
def test_under_a_launcher_wrong_results_are_named_with_their_rank(tmp_path, name):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE + WRONG_SUM + WRONG_TOKENS)
    command = [*launcher(name), "-n", 2, *DOCTOR, "--device", "cpu"]
    status, findings = examine(*command, PYTHONPATH=str(tmp_path))
    assert status == 1
    assert named("FAIL", findings) == {
        "all-reduce: auto", "all-reduce: nccl", "dispatch: all-to-all"
    }  # fmt: skip
    assert "rank 1: the result for 64 tokens came out wrong" in findings["all-reduce: nccl"][1]
    assert {"mpich": "MPICH", "openmpi": "Open MPI"}[name] in findings["MPI"][1]


@slow
def test_two_hosts_pass_by_ssh():
    with ssh_hosts() as (hosts, environment):
        command = [*on(hosts[0]), *DOCTOR, "--device=cpu", f"--hosts={','.join(ADDRESSES[:2])}"]
        status, findings = examine(*command, **environment)
        assert not running_on(hosts, "aserve.doctor", "aserve.workers.keeper")
    assert status == 0 and "2 ranks on 2 host(s)" in findings["MPI"][1]
    assert "dispatch: all-to-all" in named("ok", findings)


@slow
def test_a_check_that_hangs_is_named_and_its_ranks_are_ended(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE + HANG)
    status, findings = examine(*DOCTOR, "--device=cpu", "--timeout=9", PYTHONPATH=str(tmp_path))
    assert (status, named("FAIL", findings)) == (1, {"all-reduce: auto"})
    assert "hung for 9 s" in findings["all-reduce: auto"][1]


@pytest.mark.parametrize(
    ("status", "built", "device", "verdict", "words"),
    [
        (0, "13.0", "auto", "FAIL", "supports CUDA 11.4, and torch is built for 13.0"),
        (0, None, "auto", "FAIL", "built for the CPU"),
        (100, "13.0", "auto", "warn", "CUDA_VISIBLE_DEVICES"),
        (100, "13.0", "cuda", "FAIL", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_driver_that_does_not_suit(tmp_path, monkeypatch, status, built, device, verdict, words):
    library = gpu.ctypes.CDLL(f"{plant_driver(tmp_path, status)}/libcuda.so.1")
    monkeypatch.setattr(gpu.ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(torch.version, "cuda", built)
    with pytest.raises(Trouble) as caught:
        gpu.driver(device)
    assert caught.value.verdict == verdict and words in caught.value.detail + caught.value.advice


def test_a_deep_gemm_that_does_not_import_fails(tmp_path, monkeypatch):
    (tmp_path / "deep_gemm.py").write_text("assert False, 'no CUDA toolkit'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm", raising=False)
    with pytest.raises(Trouble) as caught:
        gpu.deep_gemm(torch.device("cuda"))
    assert caught.value.verdict == "FAIL" and "no CUDA toolkit" in caught.value.detail


def test_a_librarys_error_loses_what_identifies_the_user(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abc/123")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-17.corp")
    said = f"node-17.corp: {Path.home()}/x with abc/123 at 10.1.2.3:80, NCCL 2.28.9"
    assert redact(said) == "<host>: ~/x with <secret> at <address>:80, NCCL 2.28.9"
