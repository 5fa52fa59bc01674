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


class Ranker:
    """`model` is LightGBM's text. It predicts the logarithm of the measured time over the feature `seconds`."""

    def __init__(self, model: str, feature_names: Sequence[str], hardware: Hardware) -> None:
        self.model, self.feature_names, self.hardware = model, tuple(feature_names), hardware
        self._forest = Forest(model, len(self.feature_names))

    def __repr__(self) -> str:
        return f"<Ranker for {self.hardware}>"

    def seconds(self, problem: Problem, space: Space) -> np.ndarray:
        """The time of each candidate. The device's name is checked only where a GPU of the target is present."""
        target, gpu = space.target, driver.gpu_present()
        device = gpu.name if gpu and gpu.target == target.name else self.hardware.device
        self.check(Hardware(device, target.name, target.multiprocessors))
        return self.predict(subjects.features(problem, space, self.hardware))

    def predict(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """Seconds, from a column for each feature."""
        if missing := [name for name in (*self.feature_names, "seconds") if name not in features]:
            raise ArgumentError(
                f"this ranker needs the feature {missing[0]!r}, which is not known here; train it again"
            )
        return features["seconds"] * np.exp(self._forest(matrix(features, self.feature_names)))

    def check(self, hardware: Hardware) -> None:
        if hardware != self.hardware:
            raise ArgumentError(f"this ranker was trained on {self.hardware}, and cannot rank for {hardware}")


def matrix(features: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
    return np.stack([features[name] for name in names], axis=1, dtype=np.float64)
