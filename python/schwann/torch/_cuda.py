"""Finds the GPU that PyTorch's tensors are on, which is where their graph then runs."""

import torch
from torch.utils import _pytree as pytree

from schwann._native import Error

# PyTorch for ROCm calls its devices `cuda` too.
DEVICE_TYPES = ("cpu", "cuda") if torch.version.cuda else ("cpu",)


def cuda_ordinal(values: object) -> int | None:
    """The number of the GPU that the CUDA tensors among the leaves of `values` are on, if there are any."""
    tensors = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    ordinals = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    if len(ordinals) > 1:
        raise Error(
            f"there are tensors on cuda:{ordinals[0]} and on cuda:{ordinals[1]}, but a model uses one GPU; "
            "move them to one, or compile each part by itself"
        )
    return ordinals[0] if ordinals else None


def device_for(ordinal: int | None, chosen: str | None) -> str | None:
    """The option `device` for tensors on the GPU `ordinal`, if any are, where the user has `chosen` one or none."""
    if ordinal is None:
        return chosen
    device = f"cuda:{ordinal}"
    if chosen not in (None, "cuda", device):
        raise Error(f"the tensors are on {device}, but `device` is {chosen!r}; leave that option out, or move them")
    return device
