"""Parses one line of LLVM's AMDGPU assembly."""

import re
from functools import cache
from typing import NamedTuple

from tests.amd.emulator.wave import EXEC, FIRST_ACCUMULATOR, M0, VCC, Fault

_ALIASES = {
    "vcc": f"s[{VCC}:{VCC + 1}]",
    "vcc_lo": f"s{VCC}",
    "vcc_hi": f"s{VCC + 1}",
    "exec": f"s[{EXEC}:{EXEC + 1}]",
    "exec_lo": f"s{EXEC}",
    "exec_hi": f"s{EXEC + 1}",
    "m0": f"s{M0}",
    "off": "0",
}
_ENCODING = re.compile(r"_(e32|e64|dpp|sdwa)$")


class Operand(NamedTuple):
    file: str | None
    """ "v", "s", or None for a constant."""
    index: int = 0
    count: int = 0
    """How many 32-bit registers it spans."""
    value: int | float = 0
    is_literal: bool = False
    """Whether the constant is a 32-bit literal after the instruction, and not an inline constant."""
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False


class Instruction(NamedTuple):
    mnemonic: str
    operands: list[Operand]
    modifiers: dict[str, str]
    """A decoder pops the modifiers that it implements. Any that remain raise `Fault`."""

    def pop_int(self, modifier):
        return int(self.modifiers.pop(modifier, "0"), 0)

    def pop_flag(self, modifier):
        return self.modifiers.pop(modifier, None) is not None

    def pop_flags(self, modifier, default=0):
        """Pop a list such as op_sel:[0,1], with an entry for each source and then the result."""
        values = [int(digit) for digit in re.findall(r"\d", self.modifiers.pop(modifier, ""))]
        return values + [default] * (4 - len(values))


def parse_instruction(line):
    mnemonic, _, rest = line.partition(" ")
    *first, last = rest.split(", ")
    words = last.split()
    texts, modifiers = ([], words) if _has_no_operands(mnemonic) else (first + words[:1], words[1:])
    pairs = (modifier.partition(":") for modifier in modifiers)
    return Instruction(
        _ENCODING.sub("", mnemonic), [*map(_parse_operand, texts)], {name: value for name, _, value in pairs}
    )


def _has_no_operands(mnemonic):
    return mnemonic.startswith(("s_waitcnt", "buffer_wb", "buffer_inv"))


@cache
def _parse_operand(text):
    if inner := re.fullmatch(r"-([a-z|].*)|neg\((.*)\)", text):
        return _parse_operand(inner[1] or inner[2])._replace(negate=True)
    if inner := re.fullmatch(r"\|(.*)\|", text):
        return _parse_operand(inner[1])._replace(absolute=True)
    if inner := re.fullmatch(r"sext\((.*)\)", text):
        return _parse_operand(inner[1])._replace(sign_extend=True)
    text = _ALIASES.get(text, text)
    if registers := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?", text):
        file, first, last = registers[1], int(registers[2]), int(registers[3] or registers[2])
        return Operand(file.replace("a", "v"), first + FIRST_ACCUMULATOR * (file == "a"), last - first + 1)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand(None, value=int(text, 0), is_literal="x" in text)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand(None, value=float(text))
    raise Fault(f"unknown operand {text}")
