"""Printing resolved expressions as C."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from kgraph.analysis.assumptions import Assumptions
from kgraph.codegen.source import Line, Source
from kgraph.dtypes import DType
from kgraph.errors import GraphError
from kgraph.graph import dims, ops
from kgraph.graph.expr import INT32_MAX, ZERO, Expr, const, maximum, minimum
from kgraph.graph.fingerprints import Fingerprints
from kgraph.graph.indexing import ELEMENT
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.sharing import temporaries
from kgraph.graph.text import signed_terms

_OR, _AND, _BITS, _COMPARE, _SUM, _PRODUCT, _UNARY = range(1, 8)
_INFIX = {"or": ("||", _OR), "and": ("&&", _AND), "lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE)}
_INFIX |= {"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT)}
_BITWISE = {"xor": "^", "bitand": "&", "bitor": "|", "shl": "<<", "shr": ">>"}
_CUTS = {DType.U8: "(u8){}", DType.I8: "(i8){}", DType.U4: "({} & 15)", DType.I4: "((int)({} << 28) >> 28)"}
_OWN_CALLS = {"div": "divide", "exp": "fast_exp", "exp2": "fast_exp2"}
_OWN_CALLS |= {"int_min_of_variables": "least", "int_max_of_variables": "greatest"}
_DEEPEST_SPLIT, _FEWEST_SHARING = 32, 8


def literal(value: Any) -> str:
    if isinstance(value, int):
        if value in (-(2**31), -(2**63)):  # C has no negative literals, and these have no opposite
            return f"({literal(value + 1)} - 1)"
        return str(value).lower() + "LL" * (abs(value) > INT32_MAX)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"{single}f" if math.isfinite(single) else f"from_bits({int(single.view(np.uint32)):#x})"


def split_by(total: Expr, varying: Set[Any]) -> tuple[Expr, Expr]:
    """An integer as the sum of a part that has none of these leaves, and the rest. Products are multiplied out."""

    def varies(node: Expr) -> bool:
        return any(leaf.data in varying for leaf in node.leaves)

    terms, constant = total.terms()
    common, rest = const(constant), ZERO
    for term, factor in terms.items():
        parts = (ZERO, term) if varies(term) else (term, ZERO)
        if term.op == "mul" and term.depth < _DEEPEST_SPLIT and sum(map(varies, term.args)) == 1:
            fixed, moving = sorted(term.args, key=varies)
            inner = split_by(moving, varying)
            parts = inner[0] * fixed, inner[1] * fixed
        common, rest = common + parts[0] * factor, rest + parts[1] * factor
    return common, rest


class Printer:
    """An integer expression has the C type `long long` exactly where its range needs 64 bits."""

    def __init__(self, graph: KernelGraph, source: Source, calls: Mapping[str, str]) -> None:
        self._graph, self._source, self.calls = graph, source, {**_OWN_CALLS, **calls}
        self._assumptions = Assumptions(graph.kernel)
        self._local: Mapping[Any, str] = {}
        self._temporaries: dict[Expr, str] = {}
        self._key = Fingerprints(source.name_of)  # an expression's own order of terms goes by their tags
        unrolled = [loop for loop in graph.control.find(ops.ForLoopOp) if graph.control[loop].unroll]
        self._unrolled = {
            ELEMENT,
            *(graph.mapper.get(loop, role) for loop in unrolled for role in ("dest", dims.ForLoop)),
        }
        self._in_grid = False  # a grid that has a tile has no side of length 0, so its indices divide by none
        self.elements: Mapping[Any, str] = {}  # within a loop over registers, each operand tile's element

    def __call__(self, expr: Expr, local: Mapping[Any, str] | None = None) -> str:
        """`local` gives the text of leaves that differ from one use to the next."""
        self._local = local or {}
        return self._whole(expr)

    def _whole(self, expr: Expr) -> str:
        """A long expression is a lambda with temporaries, which can stand wherever a short one can."""
        outer, self._temporaries, steps = self._temporaries, {}, []
        for part in temporaries(expr, into_named=False):
            name = self._source.identifier("t")
            steps.append(f"const {'i64' if _is_wide(part) else part.kind} {name} = {self._show(part)}; ")
            self._temporaries[part] = name
        text, self._temporaries = self._show(expr), outer
        return f"[&] {{ {''.join(steps)}return {text}; }}()" if steps else text

    def narrow(self, expr: Expr, local: Mapping[Any, str] | None = None) -> str:
        """For a result that is known to fit 32 bits, such as a loop's next trip."""
        self._local = local or {}
        if expr.op != "sum" or temporaries(expr, into_named=False):
            return self._whole(expr)
        return signed_terms(expr, lambda term: self._show(term, _PRODUCT), self._term_key(expr))

    def _show(self, node: Expr, binding: int = 0) -> str:
        if node in self._temporaries:
            return self._temporaries[node]
        text, level = self._text(node)
        if node.kind == "int" and not _is_wide(node) and _has_wide_parts(node):
            text, level = f"(int)({text})", _UNARY
        return f"({text})" if level < binding else text

    def _wide(self, node: Expr, binding: int) -> str:
        return self._show(node, binding) if _is_wide(node) else f"(i64){self._show(node, _UNARY)}"

    def _term_key(self, total: Expr) -> Callable[[Expr], Any]:
        """What a thread's accesses have in common comes first, and last what unrolling makes a constant."""
        coefficients = total.terms()[0]

        def key(term: Expr) -> Any:
            varies = [leaf.data in self._unrolled or leaf.data in self.elements for leaf in term.leaves]
            return any(varies), all(varies), -abs(coefficients[term]), self._key(term)

        return key

    def _operands(self, node: Expr) -> Sequence[Expr]:
        return sorted(node.args, key=self._key) if node.op == "mul" and node.kind == "int" else node.args

    def _text(self, node: Expr) -> tuple[str, int]:
        op, args = node.op, self._operands(node)
        if op == "const":
            return literal(node.data), _SUM if node.data < 0 else _UNARY
        if not args:
            return self._leaf(node), _UNARY
        if op == "named":
            return self._named(node), _UNARY
        if op == "sum":
            return self._sum(node), _SUM
        if op == "mul" and _is_wide(node) and not any(map(_is_wide, args)):
            return f"{self._wide(args[0], _PRODUCT)} * {self._show(args[1], _UNARY)}", _PRODUCT
        if op == "lt" and (narrowed := self._in_32_bits(node)) is not node:
            return self._text(narrowed)
        if op in ("and", "or") and self.elements:  # a branch for each element would serialise asynchronous products
            return f"{self._show(args[0], _UNARY)} {_INFIX[op][0][0]} {self._show(args[1], _UNARY)}", _BITS
        if op in _INFIX:
            sign, level = _INFIX[op]
            tightest = _SUM if level == _COMPARE else level
            return f"{self._show(args[0], tightest)} {sign} {self._show(args[1], max(tightest, level + 1))}", level
        if op in ("floordiv", "mod", *_BITWISE):
            return self._integer(node)
        if op == "view":
            return self._view(node), _UNARY
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '!'}({self._show(args[0])})", _UNARY
        if op == "where":
            return "{} ? {} : {}".format(*(self._show(arg, _OR) for arg in args)), 0
        if op == "cast":
            return self._cast(node.data, args[0]), _UNARY
        if op == "philox":
            return f"philox_byte({', '.join(map(self._show, args))})", _UNARY
        widen = node.kind == "int" and any(map(_is_wide, args))
        operands = ", ".join(self._wide(arg, 0) if widen else self._show(arg) for arg in args)
        name = op if node.kind == "float" else f"int_{op}"
        if op in ("min", "max") and node.kind == "int" and not widen and _may_lose_a_sign(args):
            name += "_of_variables"
        return f"{self.calls[name]}({operands})", _UNARY

    def _in_32_bits(self, less: Expr) -> Expr:
        """Where a tile's elements differ by little, the wide part that they share is clamped, once for them all."""
        if less.args[0].kind != "int" or not any(map(_is_wide, less.args)):
            return less
        shared, own = split_by(less.args[1] - less.args[0], {ELEMENT})
        is_repeated = any(leaf.data == ELEMENT and leaf.hi >= _FEWEST_SHARING - 1 for leaf in own.leaves)
        is_shared = self.elements.keys().isdisjoint(shared.refs) and max(-shared.lo, shared.hi) < 2**62
        if not (is_repeated and is_shared) or _is_wide(own * 2):
            return less
        return -own < minimum(maximum(shared, -int(own.hi)), 1 - int(own.lo))

    def _leaf(self, node: Expr) -> str:
        name = self._local.get(node.data) or self.elements.get(node.data) or self._source.name_of(node.data)
        if name is None:
            thing = self._graph.coordinates.describe(node.data) if node.op == "ref" else node
            raise GraphError(f"{thing} is used where it has no value")
        return f"(i64){name}" if (node.lo, node.hi) == DType.U32.limits else name

    def _named(self, node: Expr) -> str:
        """Define it in the outermost block that knows all its leaves, and so outside the loops that do not."""
        source, (value,) = self._source, node.args
        if any(leaf.op == "ref" and leaf.limit is None for leaf in value.leaves):
            return f"(int)({self._whole(value)})"  # it reads a variable, and so may change
        depth = max((source.depth_of(leaf.data) or 0 for leaf in value.leaves), default=0)
        block = source.blocks[max(depth, 1)]
        if node not in block.names:
            outer, self._in_grid = self._in_grid, True
            text, self._in_grid = self._whole(value), outer
            block.names[node] = source.identifier(self._graph.coordinates[node.data].name or "index")
            block.lines.append(Line(f"const int {block.names[node]} = {text};", None))
        return block.names[node]

    def _sum(self, node: Expr) -> str:
        terms, key = node.terms()[0], self._term_key(node)
        first = min(terms, key=lambda term: (terms[term] < 0, key(term)))

        def term_text(term: Expr) -> str:
            wide = _is_wide(term * terms[term]) or (_is_wide(node) and term is first)
            return self._wide(term, _PRODUCT) if wide else self._show(term, _PRODUCT)

        return signed_terms(node, term_text, self._term_key(node))

    def _integer(self, node: Expr) -> tuple[str, int]:
        a, b = node.args
        if node.op in ("shl", "shr") and not (b.lo >= 0 and b.hi < 32 and a.bits == node.bits == 32):
            return f"shift_{'left' if node.op == 'shl' else 'right'}({self._show(a)}, {self._show(b)})", _UNARY
        if node.op in _BITWISE:
            return f"{self._show(a, _UNARY)} {_BITWISE[node.op]} {self._show(b, _UNARY)}", _BITS
        if (by := b.constant or 0) > 0 and by & (by - 1) == 0 and by <= 2 ** (a.bits - 1):
            action = f">> {by.bit_length() - 1}" if node.op == "floordiv" else f"& {literal(by - 1)}"
            return f"{self._show(a, _UNARY)} {action}", _BITS
        is_quotient = node.op == "floordiv"
        if a.lo >= 0 and (self._assumptions.holds(b > 0) or (self._in_grid and b.lo >= 0)):
            return f"{self._show(a, _PRODUCT)} {'/' if is_quotient else '%'} {self._show(b, _UNARY)}", _PRODUCT
        call = f"{'plain' if a.lo >= 0 and b.lo >= 0 else 'floor'}_{'div' if is_quotient else 'mod'}"
        width = "i64" if any(map(_is_wide, (node, a, b))) else "int"
        return f"{call}<{width}>({self._show(a)}, {self._show(b)})", _UNARY

    def _cast(self, dtype: DType, value: Expr) -> str:
        if dtype.is_narrow_float:
            return f"widen(narrow<{dtype}>({self.saturated(dtype, self._show(value))}))"
        if dtype.kind != "int" or value.kind == "bool":
            return f"({dtype.kind}){self._show(value, _UNARY)}"
        if value.kind == "float":
            return f"truncate_to_{dtype}({self._show(value)})"
        bits = f"({self._modular(value, 'u64' if dtype.bits == 64 else 'u32')})"
        return f"({'int' if dtype.arithmetic is DType.I32 else 'i64'}){_CUTS.get(dtype, '{}').format(bits)}"

    def _view(self, node: Expr) -> str:
        dtype, value = node.data, self._show(node.args[0])
        if node.kind == "int":
            return f"(int)to_bits({value})" if dtype is DType.F32 else f"(int)narrow<{dtype}>({value}).bits"
        return f"from_bits({value})" if dtype is DType.F32 else f"widen({dtype}{{(decltype({dtype}::bits))({value})}})"

    def saturated(self, dtype: DType, text: str) -> str:
        """Narrowing keeps an infinity of bf8, which a conversion to it does not."""
        return f"finite_bf8({text})" if dtype is DType.BF8 else text

    def _modular(self, node: Expr, unsigned: str) -> str:
        """Sums and products are done without a sign, since C lets only those wrap."""
        if node.op not in ("sum", "mul") or node in self._temporaries:
            return f"({unsigned}){self._show(node, _UNARY)}"
        if node.op == "sum":
            return signed_terms(node, lambda term: self._modular(term, unsigned), self._term_key(node))
        return " * ".join(
            ("({})" if x.op == "sum" else "{}").format(self._modular(x, unsigned)) for x in self._operands(node)
        )


def _may_lose_a_sign(operands: Sequence[Expr]) -> bool:
    """Whether a min or max needs the workaround of CUDA's `least`, which costs the compiler the result's range."""
    is_never_negated = all(x.op in ("symbol", "floordiv", "mod") and x.lo >= 0 for x in operands)
    return not is_never_negated and all(x.op != "const" for x in operands)


def _is_wide(node: Expr) -> bool:
    return node.kind == "int" and node.bits == 64


def _has_wide_parts(node: Expr) -> bool:
    """Whether C works it out in 64 bits."""
    if node.op != "sum":
        is_a_call = node.op in ("shl", "shr") and not 0 <= node.args[1].lo <= node.args[1].hi < 32
        return is_a_call or (node.op not in ("cast", "view", "named", "philox") and any(map(_is_wide, node.args)))
    terms, constant = node.terms()
    is_large = max(map(abs, (constant, *terms.values()))) > INT32_MAX
    return is_large or any(_is_wide(term) or _is_wide(term * factor) for term, factor in terms.items())
