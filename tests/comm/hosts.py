"""Two hosts on one machine: network namespaces joined by veth, each with its own name and /dev/shm."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.comm.leftovers import wait_until
from tests.support.launch import ROOT, launcher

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


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


class Hosts:
    def __init__(self, folder):
        prefix = f"fastdist-{os.getpid()}"
        self.names = [f"{prefix}-host1", f"{prefix}-host2"]
        self.shell = folder / "remote-shell"
        self.shell.write_text(REMOTE_SHELL.replace("PREFIX", prefix))
        self.shell.chmod(0o700)

    def connect(self):
        first, second = self.names
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        assert wait_until(lambda: all("state UP" in ip("-n", name, "link") for name in self.names), 10)

    def set_link(self, state):
        ip("-n", self.names[1], "link", "set", "eth0", state)

    def bytes_sent_by_second(self):
        return int(ip("netns", "exec", self.names[1], "cat", "/sys/class/net/eth0/statistics/tx_bytes"))

    def pids(self):
        return [int(pid) for name in self.names for pid in ip("netns", "pids", name).split()]

    def ranks(self):
        return [pid for pid in self.pids() if command_of(pid).startswith(sys.executable + "\0")]

    def start(self, mpi, *args, env):
        """`mpirun` on the first host, with two ranks on each."""
        command, settings = launcher(mpi)
        places = ",".join(f"{address}:2" for address in ADDRESSES)
        if mpi == "mpich":
            command += ["-launcher", "ssh", "-launcher-exec", self.shell, "-iface", "eth0", "-hosts", places]
            settings |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"}
        else:
            command += ["--mca", "plm_rsh_agent", self.shell, "--host", places]
            settings |= {"OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_oob_tcp_if_include": "eth0"}
        return subprocess.Popen(
            ["ip", "netns", "exec", self.names[0], *map(str, [*command, "-n", 4, sys.executable, *args])],
            env={**os.environ, **settings, **env},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@contextlib.contextmanager
def two_hosts(folder):
    if not shutil.which("ip") or not shutil.which("unshare"):
        pytest.skip("network namespaces need iproute2 and unshare")
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    hosts = Hosts(folder)
    with contextlib.ExitStack() as cleanup:
        for name in hosts.names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"network namespaces are not allowed here: {error.stderr}")
            cleanup.callback(remove, name)
        hosts.connect()
        yield hosts


def remove(namespace):
    for pid in ip("netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", namespace)
