"""Starts a process that cannot outlive its parent, with a socket to that parent."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from tilewire.logs import configure_logs
from tilewire.pool.channel import Channel

_PR_SET_PDEATHSIG = 1
_DEFAULT_ENVIRONMENT = {
    # OpenMP's threads otherwise spin between jobs, on the cores that the HTTP processes need.
    "OMP_WAIT_POLICY": "PASSIVE",
    # With one seed, every process pickles a set in the same order, so equal requests give equal job bytes.
    "PYTHONHASHSEED": str(1 + int.from_bytes(os.urandom(4)) // 2),
}


def spawn_child(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module that calls `join_parent`. It has its own process group, so Ctrl+C reaches only the parent."""
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(child_socket.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_socket.fileno()],
            process_group=0,
            env=_DEFAULT_ENVIRONMENT | os.environ,
        )
    return process, parent_socket


def join_parent() -> Channel:
    # The kernel's signal also kills a hung process. If the parent has already exited, the channel reports EOF.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    configure_logs()
    child_socket = socket.socket(fileno=int(sys.argv[1]))
    child_socket.set_inheritable(False)
    return Channel(child_socket)


def ignore_sigterm() -> None:
    """systemd signals every process of a service, but this one is needed until the requests have drained."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # Not SIG_IGN, which compilers would inherit.


def receive_start_message(parent: Channel) -> tuple[Any, list[Any]]:
    """Wait for the start message. Return it, and any messages that were received with it."""
    try:
        while not (messages := parent.receive()):
            pass
    except EOFError:
        sys.exit()
    return messages[0], messages[1:]
