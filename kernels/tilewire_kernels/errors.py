"""The exceptions of an operation: invalid input, or a device that cannot run it."""

from pydantic import ValidationError


class SpecError(ValueError):
    """An input or option is invalid. The message names the field, the value received and what would be valid."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"

    @classmethod
    def from_validation(cls, error: ValidationError) -> "SpecError":
        """Convert the first error of a pydantic `ValidationError`."""
        first = error.errors(include_url=False)[0]
        path = [str(part) for part in first["loc"]]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, SpecError):
            return cls(".".join([*path, cause.field]), cause.problem)
        if cause is not None:
            problem = str(cause)
        elif first["type"] == "missing":
            problem = "is required"
        else:
            problem = f"got {first['input']!r:.80}; {first['msg'][0].lower()}{first['msg'][1:]}"
        return cls(".".join(path) or "request", problem)


class DeviceError(RuntimeError):
    """The GPU, its driver or the kernel pack cannot run the call."""
