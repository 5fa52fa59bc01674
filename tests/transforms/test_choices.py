"""What a graph says of a tile, a buffer, a product or a loop reaches the kernel, or is refused."""

from dataclasses import replace

import numpy as np
import programs
import pytest
from programs import assert_close, wide

import kgraph as kg
from kgraph import gallery, lang, passes, transforms
from kgraph.graph import dims, edges, ops
from kgraph.graph.indexing import Indexer
from kgraph.graph.layouts import TileLayout

TARGETS = ["sm_90", "sm_80"]


@pytest.fixture
def gemm():
    return programs.gemm((64, 64, 32))


@pytest.fixture
def lowered_if_right(device, random):
    def lower(graph, target="sm_90"):
        plan, a, b = kg.plan(graph, target), random(72, 112, dtype="f16"), random(112, 72, dtype="f16")
        assert_close(device.call(plan, a, b), wide(a) @ wide(b))
        return plan.stages[0].graph

    return lower


def tile_of(graph, name):
    return graph.coordinates.find(dims.MacroTile, name=name)[0]


def load_bytes(lowered, tensor):
    return {x.bytes_per_thread for x in kg.analyze(lowered).accesses if (x.name, x.level) == (tensor, "global")}


def buffers(lowered):
    return {lowered.coordinates[tag].name for tag in lowered.coordinates.find(dims.LDS)}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("block", [(4, 4), (8, 2)])
@pytest.mark.parametrize("name", ["a_tile", "total"])
def test_each_thread_holds_whole_thread_tiles(gemm, lowered_if_right, name, block, target):
    transforms.set_tile(gemm, tile_of(gemm, name), sub_tile_sizes=block)
    lowered = lowered_if_right(gemm, target)
    for rows, columns in TileLayout(Indexer(lowered), tile_of(lowered, name)).table().swapaxes(0, 1):
        _, counts = np.unique(rows // block[0] * 64 + columns // block[1], return_counts=True)
        assert set(counts) == {block[0] * block[1]}
    assert load_bytes(lowered, "a" if name == "a_tile" else "d") == {2 * block[1]}


def test_two_thread_tiles_meet_through_shared_memory(device, random):
    @lang.kernel(x=lang.In("M N"), y=lang.Out("M N"))
    def doubled(x, y):
        i, j = lang.grid(x.shape[0], tile=48), lang.grid(x.shape[1], tile=64)
        held = lang.with_choices(x[i, j], sub_tile_sizes=(3, 4))
        y[i, j] = lang.with_choices(held * 2, sub_tile_sizes=(6, 1))

    plan, x = kg.plan(doubled), random(50, 72)
    assert [load_bytes(plan.stages[0].graph, tensor) for tensor in "xy"] == [{16}, {4}]
    np.testing.assert_array_equal(device.call(plan, x), x * 2)


@pytest.mark.parametrize(
    ("name", "memory", "target", "held_in", "moved"),
    [
        ("a_tile", "vgpr", "sm_90", "a_shared", ops.LoadTiled),
        ("a_tile", "lds", "sm_80", "a_shared", ops.LoadTiled),
        ("a_tile", "wave", "sm_90", None, ops.LoadTiled),
        ("b_tile", "wave", "sm_90", None, ops.LoadTiled),
        ("a_tile", "wave", "sm_80", None, ops.LoadTiled),
        ("b_tile", "wave_direct2lds", "sm_90", "b_shared", ops.LoadTileDirect2LDS),
        ("b_tile", "wave_direct2lds", "sm_80", "b_shared", ops.LoadTileAsync),
    ],
)
def test_a_memory_type_is_an_operands_route(gemm, lowered_if_right, name, memory, target, held_in, moved):
    transforms.set_tile(gemm, tile_of(gemm, name), memory_type=memory)
    lowered = lowered_if_right(gemm, target)
    assert {type(lowered.control[op]) for op in lowered.control.find(name=name[0])} == {moved}
    assert buffers(lowered) & {f"{name[0]}_shared"} == {held_in} - {None}


def test_any_tile_can_ask_for_a_buffer(gemm, lowered_if_right):
    transforms.set_tile(gemm, tile_of(gemm, "total"), memory_type="lds", padding=4)
    lowered = lowered_if_right(gemm)
    assert lowered.coordinates[lowered.coordinates.find(dims.LDS, name="total_shared")[0]].size == 64 * 68


@pytest.mark.parametrize(("choice", "span"), [({"swizzle": 32}, 32), ({"swizzle": 0}, 0), ({"padding": 8}, None)])
def test_an_operands_buffer_is_arranged_as_asked(gemm, lowered_if_right, choice, span):
    transforms.set_tile(gemm, tile_of(gemm, "a_tile"), **choice)
    lowered = lowered_if_right(gemm)
    copies = lowered.control.find(ops.LoadTileDirect2LDS, name="a")
    assert {lowered.control[op].tensor_map.swizzle or 0 for op in copies} == {span} - {None}


def test_the_builder_makes_the_same_choices(lowered_if_right):
    @lang.kernel(a=lang.In("M K", "f16"), b=lang.In("K N", "f16"), d=lang.Out("M N", "f16"))
    def gemm(a, b, d):
        i, j = lang.grid(d.shape[0], tile=64), lang.grid(d.shape[1], tile=64)
        total = lang.zeros(i, j)
        for k in lang.loop(a.shape[1], tile=32, stages=3, has_producer=False):
            total += lang.matmul(a[i, k], b[k, j], instruction="mma", wavefronts=(1, 8))
        d[i, j] = lang.through_shared(total, padding=1)

    lowered = lowered_if_right(gemm)
    (product,), (full, _) = lowered.control.find(ops.TensorContraction), lowered.coordinates.find(dims.MBarrier)
    assert (lowered.control[product].groups, lowered.kernel.threads, lowered.coordinates[full].size) == ((1, 8), 256, 3)
    assert lowered.coordinates.find(dims.LDS, size=64 * 65) and not lowered.control.find(ops.Role)


@pytest.mark.parametrize(
    ("choice", "instruction"),
    [
        ({"wavefronts": (4, 2)}, "wgmma_m64n32k16"),
        ({"wavefronts": (2, 4)}, "mma_m16n8k16"),
        ({"instruction": (64, 16, 16)}, "wgmma_m64n16k16"),
        ({"instruction": "mma.sync"}, "mma_m16n8k16"),
    ],
)
def test_a_products_instruction_and_wavefronts(gemm, lowered_if_right, choice, instruction):
    transforms.set_product(gemm, gemm.control.find(ops.TensorContraction)[0], **choice)
    assert lowered_if_right(gemm).control.find(instruction=f"{instruction}_f16")


def test_attention_with_its_scores_shared_across_wavefronts(device, random):
    graph, (q, k, v) = programs.causal_attention(64, 64), random(3, 1, 1, 100, 64, dtype="bf16")
    transforms.set_product(graph, graph.control.find(ops.TensorContraction)[0], wavefronts=(2, 2))
    assert_close(device.run(graph, q, k, v, scale=0.1), programs.attention_reference(q, k, v, 0.1), slack=2)


def test_an_instruction_is_asked_for_as_rocroller_does(gemm):
    total = tile_of(gemm, "total")
    gemm.coordinates[total] = replace(
        gemm.coordinates[total], layout="matrix_accumulator", sub_tile_sizes=(32, 32, 8, 1)
    )
    assert "mfma_32x32x8" in kg.emit(gemm, "gfx942")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dwords", [1, 4])
def test_the_librarys_operand_goes_through_an_internal_tile(lowered_if_right, dwords, target):
    graph = kg.plan(kg.Gemm(72, 72, 112), target, tile=(64, 64, 64)).stages[0].history[0]
    tile = graph.mapper.need(graph.control.find(ops.LoadTiled, name="a")[0], dims.MacroTile)
    internal = transforms.create_internal_tile(graph, "f16", tile, max_width=dwords)
    transforms.replace_tile(graph, graph.control.find(uses=tile), tile, internal)
    assert load_bytes(lowered_if_right(graph, target), "a") == {4 * dwords}


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"sub_tile_sizes": (3, 4)}, r"nearest that does is \(2, 4\)"),
        ({"sub_tile_sizes": 4}, "two positive ints"),
        ({"memory_type": "agpr"}, "agpr.*wave is the nearest"),
        ({"layout": "matrix_b"}, 'no product\'s "rhs"'),
        ({"swizzle": 48}, "swizzle of 128, 64, 32 or 0"),
        ({"swizzle": 32, "padding": 1}, "not both"),
        ({"colour": 1}, "no choice colour"),
    ],
)
def test_a_choice_that_no_target_could_honour_changes_nothing(gemm, choice, reason):
    before = str(gemm)
    with pytest.raises(kg.KGraphError, match=reason):
        transforms.set_tile(gemm, tile_of(gemm, "a_tile"), **choice)
    assert str(gemm) == before


def test_what_the_target_or_the_pipeline_lacks_is_refused(gemm):
    (product,), (loop,) = gemm.control.find(ops.TensorContraction), gemm.control.find(ops.ForLoopOp)
    tile, default = tile_of(gemm, "a_tile"), passes.default_pipeline()
    for edit, subject, choice, options, reason in (
        (transforms.set_tile, tile, {"memory_type": "wave_direct2lds"}, {"target": "gfx942"}, "wave_lds is the near"),
        (transforms.set_tile, tile, {"swizzle": 128}, {}, "nearest is swizzle=64"),
        (transforms.set_product, product, {"wavefronts": (8, 1)}, {}, r"can stand as \(4, 2\)"),
        (transforms.set_product, product, {"wavefronts": (4, 2)}, {"threads": 128}, "on 128 threads"),
        (transforms.set_product, product, {"instruction": "mfma"}, {}, "it has wgmma, mma"),
        (transforms.set_product, product, {"instruction": "mma"}, {"pipeline": default.unoptimised()}, "has not given"),
        (transforms.schedule_loop, loop, {"has_producer": True}, {"target": "sm_80"}, "cannot add a role"),
        (
            transforms.schedule_loop,
            loop,
            {"stages": 2},
            {"pipeline": default.without("pipeline_copies")},
            "no such ring",
        ),
    ):
        edit(graph := gemm.copy(), subject, **choice)
        with pytest.raises(kg.KGraphError, match=reason):
            kg.plan(graph, **{"target": "sm_90", **options})


def test_a_choice_that_comes_too_late_is_refused(gemm):
    pipeline = passes.default_pipeline("sm_80")
    graph = pipeline.run(gemm)["assign_layouts"]
    with pytest.raises(kg.KGraphError, match="earlier graph of the history"):
        transforms.set_tile(graph, tile := tile_of(graph, "a_tile"), sub_tile_sizes=(4, 4))
    graph.coordinates[tile] = replace(graph.coordinates[tile], sub_tile_sizes=(4, 4))
    with pytest.raises(kg.KGraphError, match="contradicts"):
        pipeline.after("assign_layouts").run(graph)


def test_a_layout_for_only_some_tiles_is_refused():
    graph = kg.plan(gallery.softmax(128), "sm_90").stages[0].history["assign_layouts"].copy()
    graph.coordinates.remove(graph.coordinates.find(edges.Layout)[0])
    with pytest.raises(kg.KGraphError, match="no layout, though others have"):
        kg.plan(graph, "sm_90")


def test_tma_does_not_take_a_load_that_transposes(gemm, device, random):
    square = programs.gemm((64, 64, 64))
    (load,) = square.control.find(ops.LoadTiled, name="a")
    square.control[load] = replace(square.control[load], transposed=True)
    a, b = random(2, 64, 64, dtype="f16")
    assert_close(device.run(square, a, b), wide(a).T @ wide(b))
