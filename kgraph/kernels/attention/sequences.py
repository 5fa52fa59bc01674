"""Where one sequence's tokens lie: in dense, padded, packed or paged tensors."""

from __future__ import annotations

from typing import Any

from kgraph import lang
from kgraph.graph.sizes import size_symbol
from kgraph.kernels.attention.variant import Variant
from kgraph.lang.values import Value, as_value

B, HQ, HK, SQ, SK = map(size_symbol, ("B", "Hq", "Hk", "Sq", "Sk"))


def integer(value: Any, *shape: int) -> Value:
    """A variable, so that its formula is worked out once."""
    return lang.full(value, *shape, dtype="i32")


class Tokens:
    """Sequence `b`'s queries (`side` "q") or keys ("k"), in a tensor of [batch, head, token, ...]."""

    def __init__(self, variant: Variant, t: Any, b: Value, side: str) -> None:
        starts, lengths, ends = (getattr(t, f"{table}_{side}", None) for table in ("seqstart", "seqlen", "cu_seqlen"))
        self.is_variable = variant.variable_q if side == "q" else variant.variable_k
        self.batch: Any = 0 if variant.packed else b
        self.start: Any = starts[b] if starts else 0
        steps = ends or starts
        self.length = (
            lengths[b] if lengths else steps[b + 1] - steps[b] if steps else as_value(SQ if side == "q" else SK)
        )
        self.longest = size_symbol(f"max_{side}") if variant.packed else SQ if side == "q" else SK
        if side == "q" and variant.min_seqlen_q is not None:
            self.length = lang.where(self.length > variant.min_seqlen_q, self.length, 0)

    def at(self, head: Any, tokens: lang.Span | Value) -> tuple[Any, ...]:
        moved = (
            lang.Span(self.start + tokens.start, tokens.size) if isinstance(tokens, lang.Span) else self.start + tokens
        )
        return self.batch, head, moved

    def holds(self, tokens: Value) -> Any:
        """The mask that a tensor's own shape does not give."""
        return tokens < self.length if self.is_variable else True


class Cache(Tokens):
    """The keys and values of a sequence, which may be in pages."""

    def __init__(self, variant: Variant, t: Any, b: Value) -> None:
        super().__init__(variant, t, b, "k")
        self._variant, self._t, self._b = variant, t, b
        if variant.cache_batch_idx:
            self.batch = t.cache_batch_idx[b]
        if variant.paging == "page_table":
            self._first_page = t.kv_indptr[b]
            pages = t.kv_indptr[b + 1] - self._first_page
            self.length = lang.where(pages > 0, (pages - 1) * variant.page_size + t.kv_last_page_lens[b], 0)

    def places(self, head: Value, tokens: lang.Span, depths: tuple[int, int], mask: Any) -> list[tuple[Any, ...]]:
        """The indices of a tile of keys, and of values."""
        variant, t = self._variant, self._t
        keys, values = (lang.Span(0, depth) for depth in depths)
        if not variant.paging:
            return [(*self.at(head, tokens), columns) for columns in (keys, values)]
        stored = self.start + tokens.rows
        number, slot = stored // variant.page_size, stored % variant.page_size
        if variant.paging == "block_table":
            page = t.block_table.load((self._b, number), fill=-1, mask=mask)
        else:
            page = t.kv_page_indices.load(self._first_page + number, fill=-1, mask=mask)
        if not variant.vectorized:
            return [(page, slot, head, columns) for columns in (keys, values)]
        x = t.k.shape[-1]
        return [(page, head, keys.columns // x, slot, keys.columns % x), (page, head, slot // x, values, slot % x)]
