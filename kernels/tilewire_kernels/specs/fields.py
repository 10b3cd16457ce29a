"""Pydantic field types that parse options identically from JSON, a query string or Python."""

from numbers import Integral
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_MAX_LIST_STRING_LENGTH = 1 << 16
"""Pydantic allocates an error object per invalid item, so rejecting a longer string could take gigabytes."""


class FrozenModel(BaseModel):
    """An immutable, hashable model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def _coerce_to_list(value: Any) -> Any:
    if isinstance(value, str):
        if len(value) > _MAX_LIST_STRING_LENGTH:
            raise ValueError(
                f"got {len(value)} characters; the limit for a list given as a string is {_MAX_LIST_STRING_LENGTH}"
            )
        return value.strip().strip("[]()").replace(",", " ").split()
    return [value] if isinstance(value, Integral) else value


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}; give a number")
    return value


CoerceToList = BeforeValidator(_coerce_to_list)
"""Lets a list field accept a single item, or a string such as `0,2` or `[0, 2]`."""
CaseInsensitive = BeforeValidator(_normalize_case)
"""Lets an enum or literal field accept any letter case and surrounding whitespace."""

Integer = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63), BeforeValidator(_reject_bool)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]
Flag = Annotated[bool, CaseInsensitive]
Integers = Annotated[tuple[Integer, ...], CoerceToList]
