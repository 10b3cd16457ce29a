"""Plans concat as a copy of each input into its part of the destination."""

from collections.abc import Iterable

from tilewire_kernels.ops.concat.spec import ConcatOptions
from tilewire_kernels.ops.copy.plan import plan_copy
from tilewire_kernels.planning.planner import Destination, Destinations, Planner
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.operation import Layouts


def list_variants(target: Target) -> Iterable[Variant]:
    return ()


def plan_launches(planner: Planner, inputs: Layouts, options: ConcatOptions, outputs: Destinations) -> None:
    (out, add), boundary = outputs["out"], inputs["a"].shape[options.dim]
    plan_copy(planner, inputs["a"], Destination(out.slice(options.dim, None, boundary), add))
    plan_copy(planner, inputs["b"], Destination(out.slice(options.dim, boundary, None), add))
