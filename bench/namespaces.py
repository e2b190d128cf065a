"""Two hosts on one machine: network namespaces joined by veth, each with its own name and /dev/shm."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# These exist only inside the namespaces, which have no route to anywhere else.
ADDRESSES = ("10.77.0.1", "10.77.0.2")

# Stands in for ssh: [options] ADDRESS COMMAND...
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=host${1##*.}
shift
exec ip netns exec "PREFIX-$host" unshare --uts --ipc \\
    sh -c "hostname $host && mount -t tmpfs shm /dev/shm || exit; $*"
"""


class UnavailableError(Exception):
    """This machine cannot have network namespaces."""


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, folder: Path) -> None:
        prefix = f"fastdist-{os.getpid()}"
        self.names = [f"{prefix}-host1", f"{prefix}-host2"]
        self._shell = folder / "remote-shell"
        self._shell.write_text(REMOTE_SHELL.replace("PREFIX", prefix))
        self._shell.chmod(0o700)

    def connect(self, rate: str | None) -> None:
        first, second = self.names
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
            if rate:
                limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 128kb latency 50ms"
                ip("netns", "exec", name, *limit.split())
        for _ in range(1000):
            if all("state UP" in ip("-n", name, "link") for name in self.names):
                return
            time.sleep(0.01)
        raise UnavailableError("the link between the namespaces did not come up")

    def launcher(
        self, mpirun: list[str], ranks_each: int, open_mpi: bool
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command that runs `mpirun` on the first host, and its settings."""
        places, shell = ",".join(f"{address}:{ranks_each}" for address in ADDRESSES), str(self._shell)
        if open_mpi:
            flags = ["--mca", "plm_rsh_agent", shell, "--host", places]
            settings = {"OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_oob_tcp_if_include": "eth0"}
        else:
            flags = ["-launcher", "ssh", "-launcher-exec", shell, "-iface", "eth0", "-hosts", places]
            settings = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"}
        command = ["ip", "netns", "exec", self.names[0], *mpirun, *flags, "-n", str(2 * ranks_each)]
        return command, settings | {"GLOO_SOCKET_IFNAME": "eth0"}


@contextlib.contextmanager
def two_hosts(rate: str | None = None) -> Iterator[Hosts]:
    """`rate` limits each direction, and is written as for tc."""
    if not all(map(shutil.which, ("ip", "tc", "unshare"))):
        raise UnavailableError("network namespaces need iproute2 and unshare")
    if os.geteuid() != 0:
        raise UnavailableError("network namespaces need root")
    with contextlib.ExitStack() as cleanup:
        hosts = Hosts(Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        try:
            for name in hosts.names:
                ip("netns", "add", name)
                cleanup.callback(_remove, name)
            hosts.connect(rate)
        except subprocess.CalledProcessError as error:
            raise UnavailableError(f"network namespaces cannot be set up here: {error.stderr}") from error
        yield hosts


def _remove(namespace: str) -> None:
    for pid in ip("netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", namespace)
