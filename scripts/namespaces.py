"""Machines made of Linux namespaces, and the relay that is their only link. It needs root."""

import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import psutil

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001
# Jumbo frames, as in a data centre. Smaller ones would make the relay the bottleneck.
_MTU = 9000


def leave_the_network() -> None:
    """Moves this process into an empty network namespace, so that nothing that it starts has a route out."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise SystemExit(f"Cannot make a network namespace, which needs root: {os.strerror(ctypes.get_errno())}")


def _has_data(packet: bytes) -> bool:
    """Whether an IPv4 packet has more than its own header and TCP's."""
    start = 4 * (packet[0] & 15)
    return packet[9] == socket.IPPROTO_TCP and len(packet) > start + 4 * (packet[start + 12] >> 4)


class Relay:
    """Carries IP packets between machines. It delays and drops them itself, since not every kernel has netem."""

    def __init__(self) -> None:
        self.delay = 0.0
        """The seconds that a packet takes, each way."""
        self.cut: set[str] = set()
        """The addresses that neither send nor receive."""
        self.crossings: Counter[str] = Counter()
        """For each address, the longest chain of messages that has reached it, each sent after the last arrived."""
        self._devices: dict[str, int] = {}
        self._on_the_way: deque[tuple[float, str, int, bytes]] = deque()
        self._is_open = True
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def plug_in(self, address: str, pid: int) -> None:
        """Puts the device `link0` into the network namespace of a process."""
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"link0", _TUN_WITHOUT_HEADER))
        subprocess.run(["ip", "link", "set", "link0", "netns", str(pid)], check=True)
        self._devices[address] = device

    def _carry(self) -> None:
        while self._is_open:
            wait = 0.1
            if self._on_the_way:
                wait = max(self._on_the_way[0][0] - time.monotonic(), 0)
            for device in select.select(list(self._devices.values()), [], [], wait)[0]:
                # The machine may be gone.
                with suppress(OSError):
                    self._accept(os.read(device, _MTU))
            while self._on_the_way and self._on_the_way[0][0] <= time.monotonic():
                _, target, crossings, packet = self._on_the_way.popleft()
                self.crossings[target] = max(self.crossings[target], crossings)
                # The machine's link may not be up yet.
                with suppress(OSError):
                    os.write(self._devices[target], packet)

    def _accept(self, packet: bytes) -> None:
        source = socket.inet_ntoa(packet[12:16])
        target = socket.inet_ntoa(packet[16:20])
        is_ipv4 = packet[0] >> 4 == 4
        if is_ipv4 and target in self._devices and not self.cut & {source, target}:
            crossings = self.crossings[source] + 1 if _has_data(packet) else 0
            self._on_the_way.append((time.monotonic() + self.delay, target, crossings, packet))

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        for device in self._devices.values():
            os.close(device)


class Machine:
    """Has its own network, processes, host name and `folder/ray`. Its only route leads to the relay's other machines.

    The namespaces have no names, so they last only as long as their first process, and the kernel kills all others
    when that ends. It reads a pipe from this process, so it ends even if this one is killed.
    """

    def __init__(self, name: str, address: str, relay: Relay, folder: Path, environment: dict[str, str]) -> None:
        self.name = name
        self.address = address
        self._folder = folder
        self._environment = environment
        self._started: list[subprocess.Popen] = []
        # Ignoring SIGCHLD lets the kernel reap the orphans that the first process inherits.
        first = ["env", "--ignore-signal=CHLD", "cat"]
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child", *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._holder.stdin.write(b"\n")
        if not self._holder.stdout.readline():
            raise RuntimeError("unshare could not make the namespaces")
        (self._first,) = psutil.Process(self._holder.pid).children()
        relay.plug_in(address, self._first.pid)
        (folder / name).mkdir()
        (folder / "ray").mkdir(exist_ok=True)
        (folder / name / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        for command in (
            ["hostname", name],
            ["mount", "--bind", folder / name / "hosts", "/etc/hosts"],
            ["mount", "--bind", folder / name, folder / "ray"],
            ["ip", "link", "set", "lo", "up"],
            ["ip", "address", "add", f"{address}/24", "dev", "link0"],
            ["ip", "link", "set", "link0", "mtu", str(_MTU), "txqueuelen", "10000", "up"],
        ):
            subprocess.run(self._inside(command), check=True)

    def _inside(self, command: list) -> list:
        namespaces = ["--net", "--pid", "--uts", "--mount"]
        return ["nsenter", f"--target={self._first.pid}", *namespaces, f"--wdns={self._folder}", *command]

    def start(self, command: list, log: Path) -> subprocess.Popen:
        """Starts a command on this machine. It is the only child of the process that is returned."""
        with log.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(self._inside(command), env=self._environment, start_new_session=True, **streams)
        self._started.append(process)
        return process

    def close(self) -> None:
        self._holder.communicate()
        for process in self._started:
            process.wait()


def kill_below(process: subprocess.Popen) -> None:
    """Kills a command that a machine has started, and all that the command has started."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.wait()
