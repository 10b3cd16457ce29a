"""Lists every variant that a plan can launch. The list is finite and does not depend on shapes."""

from tilewire_kernels.ops import OPERATIONS, import_op_module
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant


def list_variants(target: Target) -> list[Variant]:
    return list(
        dict.fromkeys(
            variant for name in OPERATIONS for variant in import_op_module(name, "plan").list_variants(target)
        )
    )
