"""The entry point of every request: assigns its id, routes and authorizes it, and reports its outcome."""

import logging
import re
import secrets
from itertools import count
from time import perf_counter

from fastapi import FastAPI
from starlette.requests import empty_receive
from starlette.types import ASGIApp, Message

from tilewire.api.auth import Authenticator
from tilewire.api.dispatcher import JobDispatcher
from tilewire.api.router import Router
from tilewire.errors import ServiceError, as_service_error
from tilewire.logs import log_event
from tilewire.metrics.families import CLIENT_DISCONNECTED
from tilewire.wire.exchange import Exchange

_VALID_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


class RequestHandler:
    def __init__(self, dispatcher: JobDispatcher, app: FastAPI) -> None:
        self._dispatcher = dispatcher
        self._app = app
        self._router = Router(app.routes)
        self._authenticator = Authenticator(dispatcher.settings)
        self._generated_ids = map((secrets.token_hex(6) + "-{:x}").format, count())

    async def handle_request(self, exchange: Exchange) -> None:
        dispatcher, op, header = self._dispatcher, "other", exchange.headers.get(b"x-request-id")
        request_id = header.decode() if header and _VALID_REQUEST_ID.fullmatch(header) else next(self._generated_ids)
        exchange.response_headers = b"x-request-id: %b\r\n" % request_id.encode()
        try:
            path, endpoint, path_parameters = self._router.match_route(exchange.method, exchange.path)
            op = endpoint.op if endpoint else op
            owner = self._authenticator.authorize_request(path, exchange.headers)
            if endpoint:
                await dispatcher.serve_request(exchange, endpoint, path_parameters, request_id, owner)
            else:
                await _call_app(self._app, exchange, path)
        except Exception as error:
            _send_error(exchange, error, request_id)
        finally:
            status, seconds = exchange.status or CLIENT_DISCONNECTED, perf_counter() - exchange.started
            # Health probes and metric scrapes are not counted, since they would outnumber real requests.
            if op != "other" or exchange.path.startswith((b"/v1", b"/v2")):
                dispatcher.metrics.record_request(op, status, seconds)
            if dispatcher.settings.access_log or (status >= 500 and op != "other"):
                log_event("request", request_id=request_id, op=op, status=status, seconds=round(seconds, 6))


def _send_error(exchange: Exchange, error: Exception, request_id: str) -> None:
    if not (service_error := as_service_error(error)):
        log_event("request failed", logging.ERROR, error, request_id=request_id)
        service_error = ServiceError("the service failed on this request; its log has the cause, under the request id")
    if exchange.status:
        exchange.keep_alive = False
    else:
        exchange.send_error(service_error)


async def _call_app(app: ASGIApp, exchange: Exchange, path: str) -> None:
    """Call the FastAPI app, for the routes that run no job. None of them reads a request body.

    An error that the app does not handle is raised, and no response is sent.
    """
    messages: list[Message] = []

    async def send_message(message: Message) -> None:
        messages.append(message)

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "https" if exchange.connection.is_tls else "http",
        "method": exchange.method.decode(),
        "path": path,
        "raw_path": exchange.path,
        "query_string": exchange.query,
        "headers": list(exchange.headers.items()),
    }
    await app(scope, empty_receive, send_message)
    start, *body_messages = messages
    headers = b"".join(b"%b: %b\r\n" % (name, value) for name, value in start["headers"] if name != b"content-length")
    await exchange.send_response(start["status"], headers, [message.get("body", b"") for message in body_messages])
