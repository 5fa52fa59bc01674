"""Small faults, planted one at a time in a lowered kernel."""

from dataclasses import replace

from programs import without

import kgraph as kg
from kgraph import transforms
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import TRUE
from kgraph.transforms.editing import detach

SYNCHRONISATION = (ops.Barrier, ops.Fence, ops.Commit, ops.Wait, ops.WaitBarrier, ops.Arrive, ops.ExpectBytes)


def in_order(graph, kinds):
    return [op for op in graph.control.walk(graph.root) if isinstance(graph.control[op], kinds)]


def numbered(graph, found):
    """Each operation, named by its kind and its place among those of its kind."""
    for op in found:
        kind = type(graph.control[op])
        yield f"{kind.__name__} {in_order(graph, kind).index(op)}", op


def changed(graph, op, **changes):
    mutant = graph.copy()
    mutant.control[op] = replace(graph.control[op], **changes)
    return mutant


def removals(graph):
    for name, op in numbered(graph, in_order(graph, (*SYNCHRONISATION, ops.InitBarrier))):
        yield f"no {name}", without(graph, op)


def released_early(graph, arrive):
    """The buffer is given up before the last wait that was to come first, or the loop or branch that holds it."""
    control, mutant = graph.control, graph.copy()
    step, parent = control.containing(arrive)[:2]
    if isinstance(control[parent], ops.ConditionalOp) and control.section(parent) == [step]:
        step, parent = control.containing(step)[:2]
    earlier = control.section(parent)[: control.section(parent).index(step)]
    waits = [op for op in earlier for inner in control.walk(op) if isinstance(control[inner], ops.Wait)]
    transforms.insert_before(mutant, waits[-1], [detach(mutant, step)])
    return mutant


def early_releases(graph):
    releases = [op for op in in_order(graph, ops.Arrive) if graph.mapper.get(op, dims.LDS)]
    for name, op in numbered(graph, releases):
        yield f"early {name}", released_early(graph, op)
    for name, op in numbered(graph, in_order(graph, ops.Wait)):
        yield f"one group more at {name}", changed(graph, op, pending=graph.control[op].pending + 1)


def shifts(graph):
    for name, op in numbered(graph, in_order(graph, (ops.Transfer, ops.BulkCopy))):
        row, column = graph.control[op].origin
        yield f"next row at {name}", changed(graph, op, origin=(row + 1, column))
        yield f"next column at {name}", changed(graph, op, origin=(row, column + 1))
    for name, op in numbered(graph, in_order(graph, (ops.WaitBarrier, ops.Arrive, ops.ExpectBytes))):
        slots = graph.coordinates[graph.mapper.need(op, dims.MBarrier)].size
        yield f"next slot at {name}", changed(graph, op, slot=(graph.control[op].slot + 1) % max(slots, 2))
    for name, op in numbered(graph, in_order(graph, ops.Multiply)):
        rhs = graph.control[op].rhs
        yield f"next chunk at {name}", changed(graph, op, rhs=replace(rhs, start=rhs.start + 16))
    for name, op in numbered(graph, in_order(graph, ops.ForLoopOp)):
        iterator, bound = graph.control[op].condition.args
        yield f"one trip fewer at {name}", changed(graph, op, condition=iterator < bound - 1)


def unmaskings(graph):
    for name, op in numbered(graph, in_order(graph, (ops.LoadTiled, ops.StoreTiled))):
        user = graph.mapper.need(op, dims.User)
        for axis in (*graph.coordinates.children(user, edges.Split), *graph.coordinates.parents(user, edges.Join)):
            mutant, old = graph.copy(), graph.coordinates[axis]
            mutant.coordinates[axis] = dims.Adhoc(size=old.size, stride=old.stride)
            if kg.emit(mutant) != kg.emit(graph):  # an index that cannot leave its axis has no mask to drop
                yield f"no mask on axis {old.dim} at {name}", mutant
    for name, op in numbered(graph, in_order(graph, ops.BulkCopy)):
        old = graph.control[op].tensor_map
        for axis in (0, 1):
            sizes = tuple(size + 256 * (number == axis) for number, size in enumerate(old.sizes))
            yield f"no mask on box axis {axis} at {name}", changed(graph, op, tensor_map=replace(old, sizes=sizes))
    selects = [op for op in in_order(graph, ops.Assign) if graph.control[op].expression.op == "where"]
    masking = [op for op in selects if graph.control[op].expression.args[2].constant == float("-inf")]
    for number, op in enumerate(masking):
        yield f"no mask on scores {number}", changed(graph, op, expression=graph.control[op].expression.args[1])
    for name, op in numbered(graph, in_order(graph, ops.Transfer)):
        if graph.control[op].mask is not TRUE:
            yield f"no mask of its own at {name}", changed(graph, op, mask=TRUE)


FAULTS = {"removals": removals, "early releases": early_releases, "shifts": shifts, "unmaskings": unmaskings}
