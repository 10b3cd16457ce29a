"""Reports this worker's names to the supervisor, and knows which names earlier workers lost."""

from tilewire.errors import Lost, NotFound, ServiceError
from tilewire.pool.channel import Channel
from tilewire.pool.messages import NameUpdate, ResourceKey


class NameRegistry:
    def __init__(self, supervisor: Channel, lost: dict[ResourceKey, str]) -> None:
        self._supervisor = supervisor
        self.lost = lost
        """The cause of each loss."""

    def report_name(self, key: ResourceKey, *, exists: bool, preload_digest: bytes | None = None) -> None:
        """Call before responding to the request that made the change. The name is then no longer lost."""
        self.lost.pop(key, None)
        self._supervisor.send(NameUpdate(key, exists, preload_digest))

    def make_missing_error(self, key: ResourceKey) -> ServiceError:
        resource = f"{key.kind} {key.name!r:.80} in space {key.space.name!r:.80}"
        if key in self.lost:
            return Lost(f"{resource} was lost with its worker: {self.lost[key]}; store it again")
        return NotFound(f"there is no {resource}")
