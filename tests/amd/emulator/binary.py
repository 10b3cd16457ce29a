"""Reads a code object with LLVM's tools. Nothing here comes from Triton or from the pack's metadata."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from tests.amd.emulator.isa import decode_instruction
from tests.amd.emulator.wave import Fault

OBJDUMP, READELF = "llvm-objdump-22", "llvm-readelf-22"


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


class Line(NamedTuple):
    text: str
    step: object
    next_address: int


class Kernel(NamedTuple):
    name: str
    lines: dict[int, Line]
    """By address. The first is the entry point."""
    descriptor: dict[str, int]
    """The .amdhsa_ fields, which say how much memory the kernel has and what its registers start with."""
    arguments: list[Argument]
    max_threads: int
    arch: str = "gfx942"


def read_kernel(image):
    """Return the one kernel of a code object. All instructions are decoded now, including unreachable ones."""
    listing = disassemble(image)
    metadata = _run_tool(image, READELF, "--notes")
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", metadata)
    return Kernel(
        name=re.search(r"\.amdhsa_kernel (\w+)", listing)[1],
        lines={
            int(address, 16): _decode_line(text, int(address, 16) + 4 * len(words.split()))
            for text, address, words in re.findall(r"^\t(\S.*?) *// (\w+):((?: [0-9A-F]{8})+)", listing, re.M)
        },
        descriptor={name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", listing, re.M)},
        arguments=[Argument(int(offset), int(size), kind) for offset, size, kind in arguments],
        max_threads=int(re.search(r"\.max_flat_workgroup_size: +(\d+)", metadata)[1]),
        arch=re.search(r"amdhsa\.target: .*-(gfx\w+)", metadata)[1],
    )


def disassemble(image):
    return _run_tool(image, OBJDUMP, "--disassemble", "--section=.text", "--section=.rodata")


def _decode_line(text, next_address):
    try:
        return Line(text, decode_instruction(text), next_address)
    except Fault as fault:
        raise Fault(f"{fault}, in: {text}") from None


def _run_tool(image, *command):
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(image)
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)
