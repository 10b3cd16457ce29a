"""Builds a kernel pack with progress output, for `tilewire build` and for worker startup."""

import sys

import click

from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.variant_registry import list_variants
from tilewire_kernels.planning.target import Target


def complete_pack(pack: Pack, target: Target) -> None:
    """Compile the variants that are missing from `pack`, with a progress bar on stderr."""
    if missing := pack.find_missing(list_variants(target)):
        label = f"Compiling {len(missing)} kernels for {target.arch}"
        with click.progressbar(length=len(missing), label=label, file=sys.stderr) as bar:
            pack.build(missing, lambda: bar.update(1))
