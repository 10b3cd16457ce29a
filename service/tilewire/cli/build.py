"""`tilewire build`."""

from pathlib import Path

import click


@click.command()
@click.option("--target", "archs", multiple=True, help="Such as gfx942 or sm_90; may be repeated. [default: this GPU]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory. [default: TILEWIRE_PACK_DIR, or ~/.cache/tilewire/packs]",
)
def build(archs: tuple[str, ...], out: Path | None) -> None:
    """Compile the kernel pack. No GPU is needed."""
    from tilewire.packs import complete_pack
    from tilewire_kernels.pack.store import Pack
    from tilewire_kernels.pack.tuned import load_pack_target, read_tuning_table, write_tuning_table
    from tilewire_kernels.pack.variant_registry import list_variants

    for pack in [Pack(arch.strip().lower(), out) for arch in archs or [_detect_local_arch()]]:
        if out and (table := read_tuning_table(Pack(pack.arch))):
            write_tuning_table(pack, table)  # Copy the local result of `tilewire tune`.
        target = load_pack_target(pack)
        variants = list_variants(target)
        complete_pack(pack, target)
        click.echo(f"{len(variants)} kernels for {target.arch} in {pack.directory}")
        for name in sorted({variant.name for variant in variants}):
            spills = [pack.read_info(variant).spill_bytes for variant in variants if variant.name == name]
            if spilling_count := sum(map(bool, spills)):
                click.echo(
                    f"  {name}: {spilling_count} of {len(spills)} variants spill, up to {max(spills)} bytes per thread"
                )


def _detect_local_arch() -> str:
    from tilewire_kernels.planning.target import ARCHITECTURES
    from tilewire_kernels.runtime.devices import choose_device, get_gpu_target

    device = choose_device()
    if device.type == "cpu":
        raise click.UsageError(f"no GPU was found; specify a --target: {', '.join(ARCHITECTURES)}")
    return get_gpu_target(device).arch
