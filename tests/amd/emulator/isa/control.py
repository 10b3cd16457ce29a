"""Branches, barriers, and instructions that only affect timing."""

from tests.amd.emulator.isa.registry import DecoderRegistry, match_any, sign_extend
from tests.amd.emulator.wave import EXEC, VCC

decoders = DecoderRegistry()

_CONDITIONS = {
    "branch": lambda wave: True,
    "cbranch_scc0": lambda wave: not wave.scc,
    "cbranch_scc1": lambda wave: wave.scc,
    "cbranch_vccz": lambda wave: not wave.get_mask(VCC),
    "cbranch_vccnz": lambda wave: wave.get_mask(VCC),
    "cbranch_execz": lambda wave: not wave.get_mask(EXEC),
    "cbranch_execnz": lambda wave: wave.get_mask(EXEC),
}


@decoders("s_" + match_any(_CONDITIONS))
def decode_branch(instruction, name):
    taken, distance = _CONDITIONS[name], 4 * sign_extend(instruction.operands[0].value, 16)

    def run_step(wave):
        if taken(wave):
            wave.pc += distance

    return run_step


@decoders("s_getpc_b64")
def decode_get_pc(instruction):
    return lambda wave: wave.set_mask(instruction.operands[0].index, wave.pc)


@decoders("s_setpc_b64")
def decode_set_pc(instruction):
    def run_step(wave):
        wave.pc = wave.get_mask(instruction.operands[0].index)

    return run_step


@decoders("s_(barrier|endpgm)")
def decode_barrier_or_end(instruction, name):
    def run_step(wave):
        wave.ended = name == "endpgm"
        return True

    return run_step


@decoders(r"s_nop|s_waitcnt|s_setprio|s_sleep|buffer_wbl2|buffer_inv|buffer_invl2|buffer_wbinvl1_vol")
def decode_no_op(instruction):
    instruction.modifiers.clear()
    return lambda wave: None
