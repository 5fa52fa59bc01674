"""Measuring kernels, and what follows from the measurements: tuned libraries and learned rankers."""

from kgraph.planning.tuning.database import Database, Hardware, Trial
from kgraph.planning.tuning.export import library
from kgraph.planning.tuning.ranker import Ranker
from kgraph.planning.tuning.shapes import read_shapes
from kgraph.planning.tuning.training import evaluate, train
from kgraph.planning.tuning.tuner import tune

__all__ = ["Database", "Hardware", "Ranker", "Trial", "evaluate", "library", "read_shapes", "train", "tune"]
