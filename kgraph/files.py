"""Writing files so that a reader never sees half of one, and a failure leaves the old one whole; the cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from os import PathLike
from pathlib import Path

from kgraph.errors import ArgumentError, require


def write_atomically(path: str | PathLike[str], content: bytes | str) -> None:
    target = Path(path).resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(target)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def cache_directory() -> Path:
    if chosen := os.environ.get("KGRAPH_CACHE_DIR"):
        return Path(chosen)
    return Path(require("platformdirs", "the cache", "platformdirs").user_cache_dir("kgraph"))


def read_cached(name: str) -> bytes | None:
    """An entry is a checksum and the content. A damaged one counts as absent."""
    try:
        stored = (cache_directory() / name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:32], stored[32:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_cached(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError, ArgumentError):  # a cache that cannot be written only costs time
        cache_directory().mkdir(parents=True, exist_ok=True)
        write_atomically(cache_directory() / name, hashlib.sha256(content).digest() + content)
