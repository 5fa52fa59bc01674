"""The functions that `import kgraph as kg` offers."""
