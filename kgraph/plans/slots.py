"""Writing expressions as a table's slots and operations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from kgraph.analysis.binding import bound
from kgraph.graph.evaluate import evaluate
from kgraph.graph.expr import Expr
from kgraph.runtime.tables import OPERATIONS, Slot

Names = Mapping[str, Slot]


class Slots:
    """Each has its value for one call, in `example`. Equal operations share a slot, and constants are folded."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self.example = list(inputs)
        self._inputs = len(self.example)
        self._constants: set[Slot] = set()
        self._known: dict[tuple[Any, ...], Slot] = {}
        self._operations: list[tuple[str, Slot, Slot, Slot]] = []
        self.guards: dict[Slot, None] = {}

    @property
    def constants(self) -> tuple[Any, ...]:
        return tuple(x if slot in self._constants else 0 for slot, x in enumerate(self.example))[self._inputs :]

    def constant(self, value: int | float) -> Slot:
        if (key := (repr(value),)) not in self._known:
            self._constants.add(self._added(key, value))
        return self._known[key]

    def _added(self, key: tuple[Any, ...], value: Any) -> Slot:
        self._known[key] = len(self.example)
        self.example.append(value)
        return self._known[key]

    def apply(self, name: str, a: Slot, b: Slot) -> Slot:
        value = OPERATIONS[name](self.example[a], self.example[b])
        if a in self._constants and b in self._constants:
            return self.constant(value)
        for one, other in ((a, b), (b, a)):
            if one in self._constants and name in ("and", "or"):
                return other if self.example[one] == (name == "and") else one
            if one in self._constants and (name, self.example[one]) in (("add", 0), ("mul", 1)):
                return other
        if name == "eq" and a == b:
            return self.constant(True)
        if (name, a, b) not in self._known:
            self._operations.append((name, self._added((name, a, b), value), a, b))
        return self._known[name, a, b]

    def operations_for(self, wanted: Iterable[Slot]) -> tuple[tuple[str, Slot, Slot, Slot], ...]:
        """Those that these slots and the guards need. Every call at a new size does them all."""
        needed = {*wanted, *self.guards}
        for _, result, *operands in reversed(self._operations):
            needed.update(operands if result in needed else ())
        return tuple(operation for operation in self._operations if operation[1] in needed)

    def require(self, slot: Slot) -> bool:
        """Make it a guard, and say whether the example meets it."""
        if slot not in self._constants or not self.example[slot]:
            self.guards[slot] = None
        return bool(self.example[slot])

    def of(self, size: Any, names: Names) -> Slot:
        """That of an integer or a condition, whose symbols are in these slots."""
        expr, done = bound(size, names), dict[Expr, Slot]()
        if not all(map(_is_usual, expr.nodes())):
            return self._fixed(expr, names)
        for node in expr.nodes():
            done[node] = names[node.data] if node.op == "symbol" else self._of_node(node, [done[x] for x in node.args])
        return done[expr]

    def _of_node(self, node: Expr, args: list[Slot]) -> Slot:
        match node.op:
            case "const":
                return self.constant(node.data)
            case "sum":
                terms = [self.apply("mul", x, self.constant(by)) for x, by in zip(args, node.data[0], strict=True)]
                return reduce(lambda a, b: self.apply("add", a, b), terms, self.constant(node.data[1]))
            case "not":
                return self.apply("eq", args[0], self.constant(False))
        return self.apply(node.op, *args)

    def _fixed(self, expr: Expr, names: Names) -> Slot:
        """A table has no such operation, so it serves only calls that give these symbols the example's values."""
        values = {leaf.data: self.example[names[leaf.data]] for leaf in sorted(expr.leaves, key=str)}
        for name, value in values.items():
            self.require(self.apply("eq", names[name], self.constant(value)))
        return self.constant(int(evaluate(expr, values)))


def _is_usual(node: Expr) -> bool:
    return node.kind != "float" and (node.op in OPERATIONS or node.op in ("symbol", "const", "sum", "not"))
