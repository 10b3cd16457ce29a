"""Single instructions on the edge cases that AMD's reference spells out, and the emulator's own guards."""

import numpy as np
import pytest

from tests.amd.emulator import launch as launch_module
from tests.amd.emulator.binary import Kernel, Line
from tests.amd.emulator.isa import decode_instruction
from tests.amd.emulator.memory import Memory
from tests.amd.emulator.wave import EXEC, LANE, VCC, Fault, Wave

ONE, INF, NAN, SIGN = 0x3F800000, 0x7F800000, 0x7FC00000, 0x80000000


def run_lines(*lines, v1=0, v2=0, memory=None, lanes=(1 << 64) - 1):
    wave = Wave(memory, Memory.allocate_lds(256), Memory.allocate_scratch(8))
    wave.set_mask(EXEC, lanes)
    wave.registers["vu32"][1], wave.registers["vu32"][2] = v1, v2
    with np.errstate(all="ignore"):
        for line in lines:
            decode_instruction(line)(wave)
    return wave


@pytest.mark.parametrize(
    ("line", "v1", "v2", "expected"),
    [
        ("v_ffbh_u32_e32 v0, v1", 0x100000FF, 0, 3),
        ("v_ffbh_i32_e32 v0, v1", 0xFFFF0000, 0, 16),
        ("v_ffbh_i32_e32 v0, v1", 0xFFFFFFFF, 0, 0xFFFFFFFF),
        ("v_ffbl_b32_e32 v0, v1", 0xFF000008, 0, 3),
        ("v_bfe_i32 v0, v1, 4, 4", 0x90, 0, 0xFFFFFFF9),
        ("v_lshlrev_b32_e32 v0, 33, v1", 1, 0, 2),
        ("v_mul_i32_i24_e32 v0, v1, v2", 0x01FFFFFF, 3, 0xFFFFFFFD),
        ("v_sub_u32_e64 v0, v1, v2 clamp", 1, 2, 0),
        ("v_perm_b32 v0, v1, v2, 0xd0c0900", 0x11223344, 0x80667788, 0xFF00FF88),
        ("v_exp_f32_e32 v0, v1", SIGN | INF, 0, 0),
        ("v_exp_f32_e32 v0, v1", 0xC3020000, 0, 0),  # 2^-130 is subnormal.
        ("v_rcp_f32_e32 v0, v1", SIGN, 0, SIGN | INF),
        ("v_max_f32_e32 v0, v1, v2", NAN, ONE, ONE),
        ("v_max_f32_e32 v0, v1, v2", SIGN, 0, 0),
        ("v_maximum3_f32 v0, v1, v2, v2", NAN, ONE, NAN),
        ("v_bitop3_b32 v0, v1, v2, 0xaa bitop3:0x1c", 0xF0, 0xCC, 0x1C),
        ("v_cvt_pk_bf16_f32 v0, v1, v2", ONE | 0x8000, ONE | 0x18000, 0x3F823F80),  # Ties go to even.
        ("v_add_f32_e64 v0, -|v1|, 2.0", SIGN | ONE, 0, ONE),
        ("v_cvt_i32_f32_e32 v0, v1", INF, 0, 0x7FFFFFFF),
        ("v_cvt_u32_f32_e32 v0, v1", NAN, 0, 0),
        ("v_add_u16_e32 v0, v1, v2", 0x1FFFF, 2, 1),
        ("v_fma_f16 v0, v1, 1.0, 0", 0x3C00, 0, 0xFFFF3C00),
        ("v_fma_mixhi_f16 v0, v1, v2, 0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", 0x40000000, ONE, 0x4000FFFF),
        ("v_pk_add_u16 v0, v1, v2 op_sel:[1,0] op_sel_hi:[0,1]", 0x00010002, 0x00100020, 0x00120021),
        ("v_mov_b32_sdwa v0, sext(v1) dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1", 0x8000, 0, 0xFF800000),
        ("v_mov_b32_sdwa v0, v1 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:DWORD", 0x1234, 0, 0xFFFF34FF),
    ],
)
def test_vector_instruction(line, v1, v2, expected):
    assert set(run_lines(line, v1=v1, v2=v2).registers["vu32"][0]) == {expected}


@pytest.mark.parametrize(
    ("line", "expected", "scc"),
    [
        ("s_add_u32 s0, -1, 1", 0, True),
        ("s_add_i32 s0, -1, 1", 0, False),
        ("s_add_i32 s0, 0x7fffffff, 1", SIGN, True),
        ("s_sub_u32 s0, 0, 1", 0xFFFFFFFF, True),
        ("s_abs_i32 s0, 0x80000000", SIGN, True),
        ("s_flbit_i32_b32 s0, 0xcccc", 16, False),
        ("s_flbit_i32 s0, 0xffff3333", 16, False),
        ("s_bfe_i32 s0, 0x90, 0x40004", 0xFFFFFFF9, True),
        ("s_lshl_b32 s0, 2, 31", 0, False),
        ("s_movk_i32 s0, 0xff00", 0xFFFFFF00, False),
    ],
)
def test_scalar_instruction(line, expected, scc):
    wave = run_lines(line)
    assert (wave.registers["su32"].item(0), wave.scc) == (expected, scc)


def test_inactive_lanes_keep_their_registers_and_compare_false():
    wave = run_lines("v_mov_b32_e32 v1, 7", "v_cmp_le_u32_e32 vcc, 0, v1", v1=LANE, lanes=0b101)
    assert wave.registers["vu32"][1][:4].tolist() == [7, 1, 7, 3]
    assert wave.get_mask(VCC) == 0b101


def test_a_lane_with_no_dpp_source_is_skipped_unless_bound_ctrl_gives_it_zero():
    line = "v_mov_b32_dpp v1, v2 row_shr:1 row_mask:0xf bank_mask:0xf"
    assert run_lines(line, v1=99, v2=LANE).registers["vu32"][1][15:18].tolist() == [14, 99, 16]
    assert run_lines(line + " bound_ctrl:1", v1=99, v2=LANE).registers["vu32"][1][15:18].tolist() == [14, 0, 16]


def test_each_lane_has_its_own_scratch():
    wave = run_lines("scratch_store_dword off, v1, off offset:4", "scratch_load_dword v0, off, off offset:4", v1=LANE)
    assert (wave.registers["vu32"][0] == LANE).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_cubeid_f32 v0, v1, v2, v3", "unknown instruction v_cubeid_f32"),
        ("v_mfma_f32_16x16x8_xf32 a[0:3], v[0:1], v[2:3], 0", "unknown instruction"),
        ("v_add_f32_e64 v0, v1, v2 mul:2", "unknown modifier mul"),
        ("buffer_load_dword v0, v1, s[0:3], 0 idxen", "unknown modifier idxen"),
        ("s_mov_b32 s0, src_shared_base", "unknown operand"),
    ],
)
def test_unknown_assembly_is_a_fault(line, message):
    with pytest.raises(Fault, match=message):
        decode_instruction(line)


@pytest.mark.parametrize(
    ("line", "last_valid_offset"),
    [
        ("global_load_dwordx2 v[4:5], v1, s[0:1]", 56),
        ("global_load_ubyte v4, v1, s[0:1] offset:-1", 64),
        ("global_store_short v1, v2, s[0:1]", 30),  # The rest may only be read.
        ("global_atomic_add v1, v2, s[0:1]", 28),
        ("buffer_load_dword v4, v1, s[0:3], 0 offen offset:4", 56),
        ("ds_read2_b32 v[4:5], v1 offset1:1", 248),
        ("ds_write_b128 v1, v[4:7]", 240),
        ("scratch_store_dword v1, v2, off", 4),
    ],
)
def test_one_lane_one_byte_out_of_bounds_is_a_fault(line, last_valid_offset):
    content = np.zeros(128, np.uint8)
    start = content.ctypes.data
    memory = Memory.from_host_ranges([range(start, start + 64)], [range(start, start + 32)])
    setup = f"s_mov_b32 s0, {start % (1 << 32):#x}", f"s_mov_b32 s1, {start >> 32:#x}", "s_mov_b32 s2, 0x7ffffffe"
    offsets = last_valid_offset + (LANE == 63)
    run_lines(*setup, line, v1=last_valid_offset, memory=memory)
    run_lines(*setup, line, v1=offsets, memory=memory, lanes=(1 << 63) - 1)
    with pytest.raises(Fault, match="out of bounds"):
        run_lines(*setup, line, v1=offsets, memory=memory)


def test_an_infinite_loop_is_a_fault(monkeypatch):
    monkeypatch.setattr(launch_module, "MAX_STEPS", 100)
    sizes = {"kernarg_size": 16, "group_segment_fixed_size": 0, "private_segment_fixed_size": 0}
    kernel = Kernel("spin", {0: Line("s_branch 65535", decode_instruction("s_branch 65535"), 4)}, sizes, [], 64)
    with pytest.raises(Fault, match="no end after 100 instructions, in spin"):
        launch_module.launch_kernel(kernel, (1, 1, 1), 64, 0, None, [], [])
