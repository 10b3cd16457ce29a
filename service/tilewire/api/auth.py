"""Authentication, protection against cross-site requests, and the space of a request."""

import hmac
import ipaddress
import re
from functools import lru_cache

from tilewire.errors import Forbidden, Invalid, Unauthorized
from tilewire.jobs.types import Space
from tilewire.pool.routing import DEFAULT_SPACE, hash_api_key
from tilewire.settings import Settings
from tilewire.wire.exchange import Headers

_AUTHENTICATED_PREFIXES = ("/v1", "/v2")
_PROBE_PATHS = ("/healthz", "/readyz")
_MAX_SPACE_BYTES = 256


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._owners = [hash_api_key(key) for key in settings.api_key]
        self._allowed_hosts = set(map(_parse_host_name, ("localhost", settings.host, *settings.allowed_host)))
        self._check_origin = lru_cache(64)(self._check_origin_uncached)

    def authorize_request(self, path: str, headers: Headers) -> str:
        """Raise unless the request is allowed. Return the owner of the resident state that it can access."""
        if self._owners:
            return self._check_api_key(headers) if path.startswith(_AUTHENTICATED_PREFIXES) else ""
        if path not in _PROBE_PATHS:
            self._check_origin(headers.get(b"host"), headers.get(b"origin"))
        return ""

    def _check_api_key(self, headers: Headers) -> str:
        scheme, _, key = headers.get(b"authorization", b"").decode(errors="replace").partition(" ")
        # All digests have the same length and all are compared, so the timing reveals nothing about any key.
        owner = hash_api_key(key.strip())
        if not sum([hmac.compare_digest(owner, known) for known in self._owners]) or scheme.lower() != "bearer":
            problem = "is not a key of this service" if scheme else "is missing"
            raise Unauthorized(f"Authorization: {problem}; send `Authorization: Bearer KEY`")
        return owner

    def _check_origin_uncached(self, host: bytes | None, origin: bytes | None) -> None:
        """Without an API key, any web page could send cross-site requests, or read responses by DNS rebinding."""
        authority = (host or b"localhost").decode("latin-1").lower()
        name = _parse_host_name(authority)
        if not (name in self._allowed_hosts or "*" in self._allowed_hosts or _is_ip_address(name)):
            raise Forbidden(f"Host: got {name!r:.80}; a service with no key must be given that name by --allowed-host")
        if origin is not None and (origin_url := origin.decode("latin-1").lower()).partition("://")[2] != authority:
            raise Forbidden(f"Origin: got {origin_url!r:.80}; a service with no key takes no requests from other sites")


def get_space(owner: str, headers: Headers) -> Space:
    name = headers.get(b"tilewire-space")
    if name and len(name) > _MAX_SPACE_BYTES:
        raise Invalid(f"Tilewire-Space: got {len(name)} bytes; a space's name has at most {_MAX_SPACE_BYTES}")
    return Space(owner, name.decode("latin-1") if name else DEFAULT_SPACE)


def check_write_allowed(space: Space, headers: Headers) -> None:
    """A proxy marks requests that it routes to an arbitrary replica. State that they wrote could not be found again."""
    if b"tilewire-any-replica" not in headers:
        return
    if space.name == DEFAULT_SPACE:
        raise Invalid("Tilewire-Space: this service has several replicas, so name a space to keep state in")
    raise Invalid(
        "Tilewire-Space: this service's replicas are autoscaled, so it keeps no state; send the tensors inline"
    )


def _parse_host_name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority.lower()).strip("[]").rstrip(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
