"""The options of attention, and the score scale and window that follow from them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tilewire_kernels.specs.fields import CaseInsensitive, Flag, Integer, Real
from tilewire_kernels.specs.operation import Options

# With these three limits, a position plus or minus a window size fits in int32.
MAX_LENGTH = 1 << 28
MAX_OFFSET = 1 << 29
UNBOUNDED = 1 << 30

Factor = Annotated[Real, Field(gt=-1e12, lt=1e12)]  # Any product of the options of this type is a finite float32.


class AttentionOptions(Options):
    scale: Factor | None = None
    """Multiplies the scores. The default is 1 / sqrt(D)."""
    causal: Flag = False
    """A query attends to no key after its own position."""
    window_left: Integer | None = None
    """A query attends to at most this many keys before its own position."""
    window_right: Integer | None = None
    """A query attends to at most this many keys after its own position."""
    align: Annotated[Literal["start", "end"], CaseInsensitive] | None = None
    """Whether to align the first query with the first key, or the last query with the last valid key."""
    softcap: Factor | None = None
    """Scores become softcap · tanh(score / softcap). 0 turns it off."""
    k_scale: Factor = 1.0
    """Multiplies k, for example to dequantize float8 keys."""
    v_scale: Factor = 1.0
    """Multiplies v."""
    layout: Annotated[Literal["bhsd", "bshd"], CaseInsensitive] = "bhsd"
    """The order of the batch, head, sequence and head_dim dimensions in q, k, v and the output."""
    return_lse: Flag = False
    """Also return `lse`: the natural log of each row's sum of exponentials."""

    @field_validator("window_left", "window_right")
    @classmethod
    def _check_window(cls, key_count: int | None) -> int | None:
        if key_count is not None and key_count < 0:
            raise ValueError(f"got {key_count}; give 0 or more keys, or omit it for no limit")
        return key_count

    @field_validator("softcap")
    @classmethod
    def _check_softcap(cls, cap: float | None) -> float | None:
        if cap and cap < 1e-12:
            raise ValueError(f"got {cap}; give a cap of 1e-12 or more, or omit it for no cap")
        return cap

    @property
    def window(self) -> tuple[int, int]:
        """The number of keys that a query attends to before and after its own position."""
        windows = self.window_left, 0 if self.causal else self.window_right
        left, right = (UNBOUNDED if key_count is None else min(key_count, UNBOUNDED) for key_count in windows)
        return left, right

    def get_score_scale(self, head_dim: int) -> float:
        """Return the factor for the product of a stored query and a stored key."""
        return self.k_scale * float(head_dim**-0.5 if self.scale is None else self.scale)
