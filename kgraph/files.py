"""Reading text of bounded size; writing files so that a failure leaves the old one whole; the cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from kgraph.errors import ArgumentError, LimitError, require

MAX_TEXT_BYTES = 512 * 2**20


def read_text(path: str | PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as stream:
            _check_length(path, os.fstat(stream.fileno()).st_size)
            return decode_text(stream, path)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def decode_text(stream: BinaryIO, name: object) -> str:
    content = stream.read(MAX_TEXT_BYTES + 1)
    _check_length(name, len(content))
    return content.decode("utf-8-sig", errors="replace")


def _check_length(name: object, length: int) -> None:
    if length > MAX_TEXT_BYTES:
        raise LimitError(f"{name} is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB; grep the lines that you need")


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
