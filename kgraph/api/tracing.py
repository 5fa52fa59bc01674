"""Telling when a call must go through PyTorch. TorchDynamo traces this, so it is kept plain."""

from __future__ import annotations

import sys
from typing import Any


def needs_operator(first: Any, *others: Any) -> bool:
    """Whether PyTorch is tracing these arguments, or wants a gradient for one."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    return (isinstance(first, torch.Tensor) and is_traced()) or is_tracked(first, *others)


def is_traced() -> bool:
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def is_tracked(*arrays: Any) -> bool:
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return sys.modules["torch"].is_grad_enabled()
    return False
