"""Every family of attention kernel, against a dense reference. In the simulator, any finding fails a test."""

import numpy as np
import pytest
from attention_cases import Case, philox, random_fields

import kgraph as kg
from kgraph.graph import ops

SEEDS = {"fwd": 14, "fwd_splitkv": 8, "fwd_pagedkv": 4, "batch_prefill": 6, "bwd": 14}


@pytest.mark.parametrize(
    ("family", "seed"), [(family, seed) for family, count in SEEDS.items() for seed in range(count)]
)
def test_random_mixes_of_features(device, family, seed):
    case = Case(*random_fields(np.random.default_rng([seed, len(family), ord(family[0])]).choice, family), seed)
    case.check(device, kg.plan(case.problem))


@pytest.mark.parametrize("family", ["fwd", "bwd"])
@pytest.mark.parametrize(
    ("depth", "mask"), [(128, "no_mask"), (128, "top_left"), (64, "bottom_right"), (256, "top_left")]
)
def test_the_fastest_kernels(device, family, depth, mask):
    fields = {"api_family": family, "data_type": "bf16", "batch": 1, "nhead_q": 2, "nhead_k": 1, "mask_type": mask}
    case = Case(fields | {"hdim_q": depth, "hdim_v": depth, "has_lse": True}, [300], [390])
    plan = kg.plan(case.problem, tile=(128, {64: 128, 128: 160, 256: 64}[depth]) if family == "fwd" else None)
    assert "specialize_warps" in plan.stages[family == "bwd"].history.names
    case.check(device, plan)


def test_the_reference_philox_gives_the_published_answer():
    """From Random123's known-answer tests."""
    block = philox((0xA4093822, 0x299F31D0), (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344))
    assert block == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_decoding_prefetches_both_keys_and_values():
    fields = {"data_type": "bf16", "batch": 1, "nhead_q": 8, "nhead_k": 2, "hdim_q": 128, "hdim_v": 128}
    plan = kg.plan(kg.Attention(api_family="fwd_splitkv", num_splits=8, seqlen_q=1, seqlen_k=4096, **fields))
    control = plan.stages[0].history["prefetch_copies"].control
    ahead = [op for shift in control.find(ops.SetCoordinate) for op in control.inside(shift)]
    assert len(set(ahead) & set(control.find(ops.LoadTileDirect2LDS))) == 2
