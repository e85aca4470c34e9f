"""Compares what schwann makes of a PyTorch module with the module itself."""

import warnings

import torch
from torch.utils import _pytree as pytree

import schwann.torch


def assert_close(found, expected, tolerance=1e-4):
    (found, found_structure), (expected, structure) = map(pytree.tree_flatten_with_path, [found, expected])
    assert found_structure == structure
    wrong = []
    for (_, ours), (path, theirs) in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            is_close = ours == theirs
        elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            is_close = False
        elif theirs.is_floating_point():
            ours, theirs, finite = ours.double(), theirs.double(), theirs.isfinite()
            is_close = torch.allclose(ours[~finite], theirs[~finite], equal_nan=True)
            is_close &= bool((ours - theirs)[finite].norm() <= tolerance * theirs[finite].norm())
        else:
            is_close = torch.equal(ours, theirs)
        wrong += [] if is_close else [pytree.keystr(path)]
    assert not wrong, f"these differ: {wrong}"


def trace_whole(module, examples, **options):
    """Fails if anything falls back."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", schwann.torch.FallbackWarning)
        return schwann.torch.trace(module, examples, **options)


def compile_whole(module, **options):
    """A function that fails if the graph breaks or anything falls back."""
    torch.compiler.reset()
    compiled = torch.compile(module, backend="schwann", fullgraph=True, **options)

    def call(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("error", schwann.torch.FallbackWarning)
            return compiled(*args, **kwargs)

    return call
