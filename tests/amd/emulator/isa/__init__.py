"""Decodes a line of assembly into a step: a function that runs it on a wave, and returns True if the wave must wait."""

from functools import cache

from tests.amd.emulator.isa import control, lanes, matrix, scalar, transfers, vector
from tests.amd.emulator.syntax import parse_instruction
from tests.amd.emulator.wave import Fault

_DECODERS = [pair for module in (control, scalar, transfers, lanes, matrix, vector) for pair in module.decoders.entries]


@cache
def decode_instruction(line):
    instruction = parse_instruction(line)
    decoder, groups = _find_decoder(instruction.mnemonic)
    step = decoder(instruction, *groups)
    if instruction.modifiers:
        raise Fault(f"unknown modifier {', '.join(instruction.modifiers)}")
    return step


@cache
def _find_decoder(mnemonic):
    for pattern, decoder in _DECODERS:
        if match := pattern.fullmatch(mnemonic):
            return decoder, match.groups()
    raise Fault(f"unknown instruction {mnemonic}")
