"""Addresses, interfaces and the links between members."""

import ipaddress
import json
import re
import socket
import subprocess
from contextlib import suppress
from typing import Any

import psutil

Message = dict[str, Any]

_MAX_MESSAGE_BYTES = 2**26
_SEND_TIMEOUT_S = 2.0


class ForeignPeer(Exception):
    """The other end of a connection is not d2lite."""


class Link:
    """A connection that carries JSON objects, one to a line. Nothing on it blocks for long.

    The watchdog does not use PyTorch's store: a call to it cannot be given up on when the network
    is cut, and it is gone when its host process dies, which is when it is needed.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_TIMEOUT_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._received = b""
        self._unsent = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, wait: bool = True) -> None:
        """Without `wait`, a message that finds the link congested is dropped."""
        if wait or not self._unsent:
            self._unsent += json.dumps(message).encode() + b"\n"
        self.socket.settimeout(_SEND_TIMEOUT_S if wait else 0)
        with suppress(OSError):  # a dead peer shows itself to `receive`
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> list[Message]:
        """Call when readable. Raises EOFError if the peer is gone."""
        try:
            chunk = self.socket.recv(2**16)
        except OSError as error:
            raise EOFError from error
        if not chunk:
            raise EOFError
        *lines, self._received = (self._received + chunk).split(b"\n")
        starts = {line[:1] for line in (*lines, self._received or b"{")}
        with suppress(ValueError, RecursionError):
            if starts == {b"{"} and len(self._received) < _MAX_MESSAGE_BYTES:
                return [json.loads(line) for line in lines]
        raise ForeignPeer

    def close(self) -> None:
        # Closing with unread data resets the connection, which can lose our last message.
        with suppress(OSError):
            self.socket.setblocking(False)
            self.socket.recv(2**20)
        self.socket.close()


def is_loopback(host: str) -> bool:
    """Whether `host` is written as a loopback address. A name that resolves to one is not."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """Listens on `host` if that is loopback, and otherwise on every interface.

    Many systems resolve their own name to 127.0.1.1, where no other machine could reach us.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    address = (host if is_loopback(host) else "", port)
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def own_address_towards(host: str) -> str:
    """The address of the interface that routes to `host`. No packet is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]


def is_this_machine(host: str) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))
        return True
    return False


def interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        for own in (entry.address.partition("%")[0] for entry in entries):
            if own == address or (is_loopback(address) and is_loopback(own)):
                return name
    return None


def own_addresses() -> list[str]:
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    return [e.address for e in entries if e.family == socket.AF_INET and not is_loopback(e.address)]


def address_of_slurm_node(name: str) -> str:
    """SLURM's name for a node need not be a host name."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "show", "node", name]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        if found := re.search(r"NodeAddr=(\S+)", shown):
            return found[1]
    return name
