"""LightGBM's text model, evaluated with NumPy: its own reader can abort the process on a damaged one."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from kgraph.errors import FormatError

_NOT_ABOVE_GOES_LEFT = 2  # LightGBM's decision type for a numerical split with no missing values
_ROWS_AT_ONCE = 128


class Forest:
    """Regression trees, whose nodes share one numbering. A leaf is its own child."""

    def __init__(self, model: str, features: int) -> None:
        body, end, _ = model.partition("\nend of trees")
        trees = re.split(r"\nTree=\d+\n", body)[1:]
        if not (end and trees):
            raise FormatError("it is not a whole LightGBM text model")
        parts, roots = [], [0]
        for number, tree in enumerate(trees):
            try:
                parts.append(_nodes(tree, features, roots[-1]))
            except (KeyError, ValueError, OverflowError, FormatError) as error:
                raise FormatError(f"tree {number} is damaged: {error}") from None
            roots.append(roots[-1] + len(parts[-1][0]))
        self._roots = np.array(roots[:-1])
        self._feature, self._threshold, self._children, self._value = map(np.concatenate, zip(*parts, strict=True))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return np.concatenate([np.empty(0), *(self._sum(rows[start : start + _ROWS_AT_ONCE]) for start in starts)])

    def _sum(self, rows: np.ndarray) -> np.ndarray:
        cells, offsets = rows.ravel(), np.arange(len(rows))[:, None] * rows.shape[1]
        nodes = np.tile(self._roots, (len(rows), 1))
        while True:
            goes_right = cells.take(offsets + self._feature.take(nodes)) > self._threshold.take(nodes)
            nodes, previous = self._children.take(2 * nodes + goes_right), nodes
            if np.array_equal(nodes, previous):
                return self._value.take(nodes).sum(1)


def _nodes(tree: str, features: int, first: int) -> tuple[np.ndarray, ...]:
    """The feature, threshold, two children and value of each split, and then of each leaf."""
    fields = dict(line.split("=", 1) for line in tree.splitlines() if line)
    leaves = int(fields["num_leaves"])
    splits = leaves - 1

    def numbers(name: str, kind: Any, count: int) -> np.ndarray:
        values = np.array(fields[name].split(), kind)
        if len(values) != count or not np.isfinite(values).all():
            raise FormatError(f"{name} should be {count} finite numbers")
        return values

    value, feature = numbers("leaf_value", float, leaves), numbers("split_feature", int, splits)
    children = np.stack([numbers(f"{side}_child", int, splits) for side in ("left", "right")], axis=1)
    children = np.where(children < 0, splits + ~children, children)
    if ((children <= np.arange(splits)[:, None]) | (children >= splits + leaves)).any():
        raise FormatError("a child is not a later node")
    if ((feature < 0) | (feature >= features)).any():
        raise FormatError(f"a split is on none of the {features} features")
    if (numbers("decision_type", int, splits) != _NOT_ABOVE_GOES_LEFT).any():
        raise FormatError("a split is categorical, or allows missing values")
    children = np.concatenate([children.ravel(), np.arange(splits, splits + leaves).repeat(2)]) + first
    threshold = numbers("threshold", float, splits)
    return np.pad(feature, (0, leaves)), np.pad(threshold, (0, leaves)), children, np.pad(value, (splits, 0))
