"""Programmatic dependent launch (PDL), which lets a kernel start before the previous kernel has finished."""

from typing import Any

from tilewire_kernels.planning.target import Target


def get_pdl_options(target: Target) -> dict[str, Any]:
    """Return the variant arguments for PDL. Only sm_90 has it. With USE_PDL, a kernel must wait before it reads."""
    return {"USE_PDL": True, "launch_pdl": True} if target.arch == "sm_90" else {"USE_PDL": False}
