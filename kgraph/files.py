"""Writing files so that a reader never sees half of one, and a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import uuid
from os import PathLike
from pathlib import Path

from kgraph.errors import ArgumentError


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
