"""The library's tile programs."""
