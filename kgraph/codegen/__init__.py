"""Printers for thread-level graphs. They walk operations one by one, and know no kernel by name."""
