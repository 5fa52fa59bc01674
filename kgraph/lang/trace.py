"""The graph under construction while a tile program runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from kgraph.errors import BuildError
from kgraph.graph import edges, ops
from kgraph.graph.kernel import KernelGraph
from kgraph.transforms.editing import add_op

_current: ContextVar[Trace] = ContextVar("trace")


class Trace:
    def __init__(self, kernel: ops.Kernel) -> None:
        self.graph = KernelGraph()
        self.open_blocks = [self.graph.control.add(kernel)]
        self.frames: list[FrameType | None] = []  # their variables lend names to dimensions
        self._last_in_block: dict[int, int] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def block(self) -> int:
        return self.open_blocks[-1]

    def emit(self, payload: ops.Operation, **roles: int) -> int:
        return self.attach(add_op(self.graph, payload, (), **roles))

    def attach(self, op: int) -> int:
        last = self._last_in_block.get(self.block)
        self.graph.control.add(edges.Sequence() if last else edges.Body(), [last or self.block], [op])
        self._last_in_block[self.block] = op
        return op

    def close(self, block: int) -> None:
        if self.open_blocks.pop() != block:
            raise BuildError("a lang.loop was left by break or return; give the loop its real bound, or use lang.when")

    def check_visible(self, thing: str, origin: Trace, block: int) -> None:
        if origin is not self:
            raise BuildError(f"{thing} belongs to another kernel")
        if block not in self.open_blocks:
            raise BuildError(
                f"{thing} was made inside a loop or branch that has ended. To carry a value out, make it "
                "beforehand with lang.full and update it in place: `x += ...` or `x[...] = ...`"
            )


def current() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise BuildError("the builder works only inside a function decorated with lang.kernel") from None
