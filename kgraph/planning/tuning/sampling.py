"""Which of a problem's candidates are worth measuring."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

_PLAUSIBLE = 3  # times the best estimate


def shortlist(kernels: Sequence[str], estimates: np.ndarray, traits: np.ndarray, count: int, seed: int) -> list[int]:
    """The places of the best half of `count`, and of a spread of others. Candidates come best first.

    Each further one is that whose `traits` are the rarest so far. Ties go by a hash of the kernel's name, so that
    different problems tend to draw the same kernels, and fewer need compiling.
    """
    count = min(count, len(kernels))
    pool = max(count, int(np.count_nonzero(estimates <= _PLAUSIBLE * estimates[0])))
    digests = (hashlib.sha256(f"{seed} {kernel}".encode()).digest() for kernel in kernels[:pool])
    likeness = np.array([int.from_bytes(digest[:4]) / 2**32 for digest in digests])
    chosen: list[int] = []
    for number in range(count):
        chosen.append(place := number if 2 * number < count else int(likeness.argmin()))
        likeness += (traits[:pool] == traits[place]).sum(1)
        likeness[place] = np.inf
    return chosen
