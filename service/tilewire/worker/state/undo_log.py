"""Makes a request's changes to resident state atomic."""

from collections.abc import Callable
from typing import Any


class UndoLog:
    """Code that changes state inside `with undo_log:` records the inverse. An exception applies those in reverse order.

    Blocks nest, so one request of a batch can fail alone, and the batch can fail as a whole.
    """

    def __init__(self, on_finish: Callable[[], None]) -> None:
        """`on_finish` is called when the outermost block ends."""
        self._on_finish = on_finish
        self._entries: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._savepoints: list[int] = []

    def record_undo(self, undo: Callable[..., object], *arguments: Any) -> None:
        self._entries.append((undo, arguments))

    def set_attribute(self, owner: object, attribute: str, value: object) -> None:
        self._entries.append((setattr, (owner, attribute, getattr(owner, attribute))))
        setattr(owner, attribute, value)

    def __enter__(self) -> None:
        self._savepoints.append(len(self._entries))

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        savepoint = self._savepoints.pop()
        while error_type and len(self._entries) > savepoint:
            undo, arguments = self._entries.pop()
            undo(*arguments)
        if not self._savepoints:
            self._entries.clear()
            self._on_finish()
