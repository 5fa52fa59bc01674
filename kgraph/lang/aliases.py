"""Which tiles Python might know as one array, though the kernel has carried them in variables of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kgraph.lang.trace import Region


class Identity:
    """Of one tile. Its `aliases` are the same tile on some paths through loops and branches, and not on others."""

    def __init__(self, block: Region) -> None:
        self.block, self.aliases = block, set[Identity]()

    @property
    def candidates(self) -> set[Identity]:
        return {self, *self.aliases}

    def may_be(self, others: Iterable[Identity]) -> bool:
        """Gives whether that is news."""
        for other in (new := set(others) - self.candidates):
            self.aliases.add(other)
            other.aliases.add(self)
        return bool(new)


def pass_on(assignments: Sequence[tuple[Identity, Identity]], outside: Region) -> bool:
    """Each variable takes its source, all at once. Gives whether any gained an alias that is visible `outside`."""
    variables, found = {variable for variable, _ in assignments}, []
    for variable, source in assignments:
        kept = {other for other in source.candidates - variables if other.block in outside.outwards()}
        found.append((variable, kept | {twin for twin, taken in assignments if taken in source.candidates}))
    news = [variable.may_be(others) for variable, others in found]
    return any(news)
