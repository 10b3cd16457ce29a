"""On every architecture, calls of any size have a plan, and its variants are registered."""

import random

import pytest

from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.pack.variant_registry import list_variants
from tilewire_kernels.planning.call import CallSignature, plan_call
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import ARCHITECTURES, Target
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

ATTENTION = OPERATIONS["attention"]
BF16 = DType.BFLOAT16


def _plan_launches(target, inputs, **options):
    parsed = ATTENTION.parse_options(options)
    outputs = tuple((name, Destination(layout)) for name, layout in ATTENTION.check(inputs, parsed).items())
    return plan_call(CallSignature("attention", tuple(inputs.items()), parsed, outputs), target).launches


def _make_random_inputs(rng):
    dtype = rng.choice([DType.FLOAT16, BF16, DType.FLOAT32])
    batch, kv_head_count, head_dim = rng.choice([1, 3, 70]), rng.choice([1, 8]), rng.choice([1, 20, 64, 128, 200, 576])
    head_count, q_len, kv_len = (
        kv_head_count * rng.choice([1, 4, 32]),
        rng.choice([1, 5, 60, 3000]),
        rng.choice([0, 1, 77, 70000]),
    )
    shapes = (
        (batch, head_count, q_len, head_dim),
        *((batch, kv_head_count, kv_len, w) for w in (head_dim, rng.choice([head_dim, 12, 570]))),
    )
    dtypes = dtype, *rng.choices([dtype, DType.FLOAT8_E4M3, DType.FLOAT8_E5M2], [5, 2, 1], k=2)
    inputs = {name: Layout.dense(*pair) for name, *pair in zip("qkv", dtypes, shapes, strict=True)}
    inputs["k"] = rng.choice(
        [inputs["k"], inputs["k"].slice(2, None, None, -1), inputs["k"].slice(0, 0, 1).broadcast(shapes[1])]
    )
    extras = {
        "mask": Layout.dense(rng.choice([DType.BOOL, BF16, DType.FLOAT64]), rng.choice([(), (kv_len,), (q_len, 1)])),
        "kv_len": Layout.dense(DType.UINT8, (batch,)),
        "alibi_slopes": Layout.dense(BF16, (head_count,)),
    }
    return inputs | {name: layout for name, layout in extras.items() if rng.random() < 0.25}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_plan_uses_only_registered_variants(arch):
    target, rng = Target.from_arch(arch), random.Random(0)
    registered = set(list_variants(target))
    for _ in range(400 if arch == "sm_90" else 100):
        options = {"softcap": rng.choice([None, None, 30]), "out_dtype": rng.choice([None, None, "float32", "int8"])}
        launches = _plan_launches(
            target, _make_random_inputs(rng), **options, causal=True, align="end", return_lse=True
        )
        assert {launch.variant for launch in launches} <= registered


@pytest.mark.parametrize(
    ("q_len", "gluon", "kernels"),
    [
        (4096, True, ["attend_hopper"]),
        (4096, False, ["attend_portable"]),
        (1, True, ["attend_portable", "merge_shards"]),
    ],
)
def test_common_calls_on_hopper_copy_nothing(q_len, gluon, kernels):
    q, k = Layout.dense(BF16, (1, q_len, 32, 128)), Layout.dense(BF16, (1, 4096, 8, 128))
    target = Target.from_arch("sm_90").with_tuning({"attention.schedule": {"gluon": gluon}})
    launches = _plan_launches(
        target, {"q": q, "k": k, "v": k}, layout="bshd", causal=True, align="end", return_lse=True
    )
    assert [launch.variant.name for launch in launches] == kernels


@pytest.mark.parametrize(("head_count", "groups"), [(12, 3), (15, 2), (96, 3)])
def test_hopper_uses_smaller_tiles_if_the_last_wave_would_be_mostly_idle(head_count, groups):
    x = Layout.dense(BF16, (1, head_count, 2039, 64))
    target = Target.from_arch("sm_90").with_tuning({"attention.schedule": {"gluon": True}})
    [launch] = _plan_launches(target, {"q": x, "k": x, "v": x})
    assert launch.variant["NUM_WARPGROUPS"] == groups
