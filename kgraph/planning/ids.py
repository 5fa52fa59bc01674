"""Kernel ids, which are written `name+split_k` as in MIOpen."""

from __future__ import annotations

import re

from kgraph.graph.expr import INT32_MAX

AUTOMATIC = -1  # the split_k that leaves the choice to the kernel
_DECIMAL = re.compile("(-?)0*([0-9]{1,10})")


def parse_id(id: object) -> tuple[str, int] | None:
    """The name before the last "+" and the signed 32-bit decimal after it, or None if `id` is not of that form."""
    name, _, tail = id.rpartition("+") if isinstance(id, str) else ("", "", "")
    if not (name and (decimal := _DECIMAL.fullmatch(tail))):
        return None
    split_k = int(decimal[1] + decimal[2])
    return (name, split_k) if -INT32_MAX - 1 <= split_k <= INT32_MAX else None
