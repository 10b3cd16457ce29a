"""The errors of a request. Each class has an HTTP status, and each message says what would work."""

from typing import ClassVar, Self

from tilewire_kernels.errors import SpecError


class ServiceError(Exception):
    """Sent as `{"error": message, "code": code}`, with the additional header lines `headers`."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"
    headers = b""

    def with_header(self, name: str, value: object) -> Self:
        self.headers += f"{name}: {value}\r\n".encode()
        return self


class Unreadable(ServiceError):
    """The request is not in a format that the service can parse."""

    status, code = 400, "unreadable"


class Unauthorized(ServiceError):
    """The API key is missing or wrong."""

    status, code = 401, "unauthorized"
    headers = b"www-authenticate: Bearer\r\n"


class Forbidden(ServiceError):
    """The service does not accept requests of this kind, or from this origin."""

    status, code = 403, "forbidden"


class NotFound(ServiceError):
    """No resource or route has that name."""

    status, code = 404, "not_found"


class WrongMethod(ServiceError):
    """The route does not accept that method."""

    status, code = 405, "wrong_method"


class Stalled(ServiceError):
    """The request body stopped arriving."""

    status, code = 408, "stalled"


class Conflict(ServiceError):
    """The request conflicts with the resident state."""

    status, code = 409, "conflict"


class Lost(ServiceError):
    """The resident state was lost when its worker was replaced."""

    status, code = 410, "lost"


class StaleEpoch(ServiceError):
    """A write with a higher `Tilewire-Session` epoch arrived first. Nothing ran."""

    status, code = 412, "stale_epoch"


class TooLarge(ServiceError):
    """The request or its response exceeds a size limit."""

    status, code = 413, "too_large"


class Invalid(ServiceError):
    """The request is well-formed, but an input or option is invalid."""

    status, code = 422, "invalid"


class Overloaded(ServiceError):
    """The queue is full. Nothing ran."""

    status, code = 429, "overloaded"
    headers = b"retry-after: 1\r\n"


class Unavailable(ServiceError):
    """The worker is down."""

    status, code = 503, "unavailable"
    headers = b"retry-after: 1\r\n"


class TimedOut(ServiceError):
    """The request's `timeout_s` passed."""

    status, code = 504, "timed_out"


class OutOfMemory(ServiceError):
    """The device, or the quota for resident state, has insufficient memory."""

    status, code = 507, "out_of_memory"


def as_service_error(error: Exception) -> ServiceError | None:
    """Return the error to send to the client, or None if `error` is an internal failure."""
    if isinstance(error, SpecError):
        return Invalid(str(error))
    return error if isinstance(error, ServiceError) else None
