"""The machines that `hosts` names, reached by ssh."""

import os
import shlex
import socket
import subprocess
from contextlib import suppress

from aserve.core.errors import StartupError
from aserve.core.fork_safety import keep_from_forks
from aserve.core.options import Options
from aserve.workers.host_list import HostShare, host_of_each_rank, host_shares
from aserve.workers.keeper import address_towards

# It asks for no password, and notices within 15 s that a host has gone silent.
_SSH_SETTINGS = "BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5"


class SshCluster:
    def __init__(self, options: Options) -> None:
        assert options.hosts is not None
        self._names = host_of_each_rank(options.hosts, options.ranks)
        self._world_size = options.ranks // options.replicas
        routes = {name: _route(name) for name in dict.fromkeys(self._names)}
        self._remote = {name: own for name, own in routes.items() if own}
        self.address = next(iter(self._remote.values()), "127.0.0.1")
        self.advice = (
            f"Every host must be able to reach {self.address} and the other hosts on any TCP port."
        )

    def shares(self, replica: int) -> list[HostShare]:
        first = replica * self._world_size
        return host_shares(self._names, range(first, first + self._world_size))

    def start(self, share: HostShare, command: list[str], job: bytes) -> "SshKeeper":
        if share.name in self._remote:
            ssh = shlex.split(os.environ.get("ASERVE_SSH") or "ssh")
            settings = [f"-o{setting}" for setting in _SSH_SETTINGS]
            command = [*ssh, *settings, share.name, shlex.join(command)]
        return SshKeeper(share.name, command, job)


class SshKeeper:
    def __init__(self, host: str, command: list[str], job: bytes) -> None:
        self._host = host
        try:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is meant for the frontend
            )
        except OSError as error:
            raise StartupError(f"{host} cannot be reached: {error}. Check ASERVE_SSH.") from None
        assert self._process.stdin is not None
        keep_from_forks(self._process.stdin.fileno())
        self.hang_up = self._process.stdin.close
        with suppress(BrokenPipeError):
            self._process.stdin.write(job)

    def outcome(self) -> str | None:
        if not (status := self._process.poll()):
            return None if status is None else ""
        return (
            f"the command on {self._host} ended with status {status}. Check that `ssh {self._host}`"
            " asks nothing, and that this Python environment is there at the same path."
        )

    def abandon(self) -> None:
        self._process.kill()
        self._process.wait()


def _route(host: str) -> str | None:
    """The address by which another host reaches this one. None if the host is this one."""
    try:
        address = socket.gethostbyname(host)
        own = address_towards(address)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"hosts names {host}, which cannot be reached: {error}.") from None
    return None if own == address or address.startswith("127.") else own
