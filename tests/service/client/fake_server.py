"""A scripted loopback server that simulates a proxy or a failing service."""

import re
import socket
import threading
from contextlib import suppress

import numpy as np
from safetensors.numpy import save

RESPONSE_BODY = save({"out": np.arange(3, dtype=np.float32)})
DISCONNECT, NO_RESPONSE, DRAIN = object(), object(), object()


def build_response(status=200, body=RESPONSE_BODY, headers=b""):
    return b"HTTP/1.1 %d Whatever\r\n%bcontent-length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def build_error_response(status, headers=b""):
    return build_response(status, b'{"error": "rejected with %d", "code": "any"}' % status, headers)


class FakeServer:
    """Each request gets the script's next entry: bytes, DISCONNECT, NO_RESPONSE, DRAIN, or a list of those."""

    def __init__(self, *script, reads_bodies=True):
        self._script = list(script)
        self._reads_bodies = reads_bodies
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.heads = []
        self.opened_count = self.closed_count = self.drained_bytes = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.opened_count += 1
                threading.Thread(target=self._serve_connection, args=[connection], daemon=True).start()

    def _serve_connection(self, connection):
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            while self._read_request(stream) and self._run_actions(connection, self._script.pop(0)):
                pass
        self.closed_count += 1

    def _read_request(self, stream):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (line := stream.readline()):
                return False
            head += line
        if self._reads_bodies:
            stream.read(int(re.search(rb"content-length: (\d+)", head)[1]))
        self.heads.append(head)
        return True

    def _run_actions(self, connection, entry):
        for action in entry if isinstance(entry, list) else [entry]:
            if action is DISCONNECT:
                return False
            if action is DRAIN:
                while data := connection.recv(1 << 16):
                    self.drained_bytes += len(data)
            elif action is not NO_RESPONSE:
                connection.sendall(action)
        return True
