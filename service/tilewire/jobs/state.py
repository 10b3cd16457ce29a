"""The jobs that store, describe and delete resident state, and the fields of their requests."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from tilewire.jobs.types import InlineTensor, Job, ResourceNames
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.shapes import MAX_HEAD_DIM
from tilewire_kernels.ops.attention.spec import QUERY_DTYPES
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, DType, DTypeName
from tilewire_kernels.specs.fields import FrozenModel, Integer, Real
from tilewire_kernels.specs.layout import Shape

ResourceKind = Literal["tensor", "cache"]
_MAX_NAME_LENGTH = 256


def _check_name(name: str) -> str:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"got {name!r:.80}; a name has 1 to {_MAX_NAME_LENGTH} printable characters")
    if name == "__metadata__":
        raise ValueError("got __metadata__, which safetensors reserves; use another name")
    return name


def _check_cache_dtype(dtype: DType) -> DType:
    if dtype not in (allowed := (*QUERY_DTYPES, *FLOAT8_DTYPES)):
        raise ValueError(f"got {dtype}; a cache holds {', '.join(allowed)}")
    return dtype


ResidentName = Annotated[str, AfterValidator(_check_name)]
HeadDim = Annotated[Integer, Field(ge=1, le=MAX_HEAD_DIM)]
Scale = Annotated[Real, Field(gt=1e-12, lt=1e12)]


class NameField(FrozenModel):
    name: ResidentName


class TtlOptions(FrozenModel):
    ttl_s: Annotated[Real, Field(gt=0, le=1e9)] | None = None
    """Delete what this request stores, or appends to, after this many seconds."""


class NewCache(FrozenModel):
    """An empty KV cache for one sequence."""

    kv_heads: Annotated[Integer, Field(ge=1, le=1 << 16)]
    head_dim: HeadDim
    """The size of a key."""
    v_head_dim: HeadDim | None = None
    """The size of a value. The default is `head_dim`."""
    dtype: Annotated[DTypeName, AfterValidator(_check_cache_dtype)]
    layers: Annotated[Integer, Field(ge=1, le=1024)] = 1
    """The number of layers, which share one length and one page table."""
    k_scale: Scale = 1.0
    """A float8 cache stores k / k_scale."""
    v_scale: Scale = 1.0
    """A float8 cache stores v / v_scale."""

    @model_validator(mode="after")
    def _check_scales(self) -> Self:
        if not self.dtype.is_float8 and (self.k_scale, self.v_scale) != (1, 1):
            raise SpecError("dtype", f"got {self.dtype}; only a float8 cache takes k_scale and v_scale")
        return self


class ForkSource(FrozenModel):
    """A cache that starts with another's tokens. The two share their pages until one of them writes."""

    fork: ResidentName


class ZeroFill(NamedTuple):
    dtype: DType
    shape: Shape


class _ResourceJob(Job):
    """A job on the tensor or cache `name`."""

    kind: ResourceKind
    name: str
    is_write: ClassVar[bool] = True

    @property
    def read_names(self) -> ResourceNames:
        return {(self.kind, self.name)}

    @property
    def written_names(self) -> ResourceNames:
        return {(self.kind, self.name)} if self.is_write else set()


@dataclass(frozen=True, eq=False)
class StoreTensor(_ResourceJob):
    name: str
    content: InlineTensor | ZeroFill
    ttl_s: float | None
    kind = "tensor"


@dataclass(frozen=True, eq=False)
class StoreCache(_ResourceJob):
    name: str
    content: NewCache | ForkSource
    ttl_s: float | None
    kind = "cache"

    @property
    def read_names(self) -> ResourceNames:
        return {("cache", self.content.fork)} if isinstance(self.content, ForkSource) else set()


@dataclass(frozen=True, eq=False)
class DeleteResource(_ResourceJob):
    kind: ResourceKind
    name: str


@dataclass(frozen=True, eq=False)
class ReadTensor(_ResourceJob):
    name: str
    as_text: bool
    kind, is_write = "tensor", False


@dataclass(frozen=True, eq=False)
class DescribeCache(_ResourceJob):
    name: str
    kind, is_write = "cache", False


@dataclass(frozen=True, eq=False)
class ListNames(Job):
    kind: ResourceKind
