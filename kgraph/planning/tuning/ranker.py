"""A learned correction to the analytical model's estimates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kgraph.errors import ArgumentError
from kgraph.planning.gemm.space import Space
from kgraph.planning.problems import Problem
from kgraph.planning.tuning import subjects
from kgraph.planning.tuning.database import Hardware
from kgraph.planning.tuning.forest import Forest
from kgraph.runtime import driver

_NOMINAL_FLOPS = 1e15


class Ranker:
    """A learned correction to the planner's estimates on one `hardware`, for `kg.plan(ranker=...)`. `train` makes it.

    `model` is LightGBM's text. From `feature_names`, it predicts the logarithm of the measured time over the estimate.
    """

    def __init__(self, model: str, feature_names: Sequence[str], hardware: Hardware) -> None:
        self.model, self.feature_names, self.hardware = model, tuple(feature_names), hardware
        if "seconds" not in self.feature_names and not {"M", "N", "K"} <= set(self.feature_names):
            raise ArgumentError("a ranker's features must include seconds, or else M, N and K")
        self._forest = Forest(model, len(self.feature_names))

    def __repr__(self) -> str:
        return f"<Ranker for {self.hardware}>"

    def seconds(self, problem: Problem, space: Space) -> np.ndarray:
        """The predicted time of each candidate that the planner has for a problem.

        The device's name is checked only where a GPU of the target is present.
        """
        target, gpu = space.target, driver.gpu_present()
        device = gpu.name if gpu and gpu.target == target.name else self.hardware.device
        check_hardware(self, Hardware(device, target.name, target.multiprocessors))
        return self.predict(subjects.features(problem, space, self.hardware))

    def predict(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """Seconds for each kernel, from a column for each of `feature_names`. Other columns are ignored."""
        if missing := [name for name in self.feature_names if name not in features]:
            raise ArgumentError(f"this ranker needs the feature {missing[0]!r}, which is not among those given")
        own = {name: np.asarray(features[name]) for name in self.feature_names}
        return baseline(own) * np.exp(self._forest(matrix(own, self.feature_names)))


def check_ranker(ranker: object) -> None:
    if not isinstance(ranker, Ranker | None):
        raise ArgumentError(f"ranker must be a tuning.Ranker, as kgraph train saves; not a {type(ranker).__name__}")


def check_hardware(ranker: Ranker, hardware: Hardware) -> None:
    if hardware != ranker.hardware:
        raise ArgumentError(f"this ranker was trained on {ranker.hardware}, and cannot rank for {hardware}")


def baseline(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """The seconds that a ranker corrects. Composable Kernel's kernels have no estimate, so their rate is learned."""
    if "seconds" in features:
        return features["seconds"]
    return 2 * features["M"] * features["N"] * features["K"] / _NOMINAL_FLOPS


def matrix(features: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
    return np.stack([features[name] for name in names], axis=1, dtype=np.float64)
