"""The simulator, which defines what each operation does, and checks a kernel as it runs."""

# Importing these modules fills the table in `semantics`.
from kgraph.sim import arithmetic, control, products, synchronisation, transfers  # noqa: F401

__all__: list[str] = []
