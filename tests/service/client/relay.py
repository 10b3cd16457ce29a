"""A loopback relay between a client and a test's own service, which delays requests or drops responses on demand."""

import re
import socket
import threading
from contextlib import suppress


def read_message(stream):
    """Return one HTTP request or response as bytes, or b"" at the end of the stream."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := stream.readline()):
            return b""
        head += line
    return head + stream.read(int(re.search(rb"content-length: (\d+)", head)[1]))


class Relay:
    """Each request consumes the first entry of `faults`. With none left, it is forwarded normally.

    disconnect     Keep the request in `delayed`, and close the client's connection.
    bad_gateway    Keep the request in `delayed`, and respond with 502.
    stall          Keep the request in `delayed`, and never respond.
    drop_response  Forward the request, and close the client's connection in place of the response.
    A `threading.Event` keeps the request in `delayed`, and forwards it normally once the event is set.
    """

    def __init__(self, service):
        self._service_port = service.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.faults, self.delayed = [], []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def deliver_delayed(self):
        """Send the delayed requests to the service, and return the status of each."""
        requests, self.delayed = self.delayed, []
        return [int(self._forward_request(request).split()[1]) for request in requests]

    def _forward_request(self, request):
        with socket.create_connection(("127.0.0.1", self._service_port), 60) as upstream:
            upstream.sendall(request)
            with upstream.makefile("rb") as stream:
                return read_message(stream)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_connection, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve_connection(self, connection):
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            while request := read_message(stream):
                fault = self.faults.pop(0) if self.faults else None
                if fault == "drop_response":
                    self._forward_request(request)
                elif fault:
                    self.delayed.append(request)
                if fault in ("disconnect", "drop_response"):
                    return
                if isinstance(fault, threading.Event):
                    fault.wait(60)
                if fault == "bad_gateway":
                    connection.sendall(b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\n\r\n")
                elif fault != "stall":
                    connection.sendall(self._forward_request(request))
