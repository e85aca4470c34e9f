"""Captures a module with `torch.export`."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from schwann._native import Error
from schwann.torch._operators import WholeRecurrent, adapted
from schwann.torch._partition import drop_metadata_checks

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Function(torch.nn.Module):
    """Wraps a plain function, since `torch.export` takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def as_module(model: object) -> torch.nn.Module:
    if not callable(model):
        raise Error(f"expected an `nn.Module` or a function, not a {type(model).__name__}")
    return model if isinstance(model, torch.nn.Module) else Function(model)


def as_arguments(example_inputs: object, keywords: Mapping[str, Any] | None) -> Arguments:
    """A tuple holds positional arguments, and a mapping keywords. Anything else is the only argument."""
    if isinstance(example_inputs, Mapping) and keywords is None:
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple) else (example_inputs,), dict(keywords or {})


def export(
    module: torch.nn.Module,
    arguments: Arguments,
    dynamic_shapes: object,
    capture: Callable[[], AbstractContextManager[Any]] = WholeRecurrent,
) -> ExportedProgram:
    """The module as a functional graph, in the operators that suit the importer. The module runs within `capture`."""
    return decompose(record(module, arguments, dynamic_shapes, capture))


def record(
    module: torch.nn.Module,
    arguments: Arguments,
    dynamic_shapes: object,
    capture: Callable[[], AbstractContextManager[Any]],
) -> ExportedProgram:
    """The first half of `export`, which gives the operators that the module calls."""
    if "transformers" in sys.modules:
        register_caches()
    with exporting():
        if isinstance(dynamic_shapes, ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *arguments)
        arguments = without_repeats(arguments)
        with capture():
            return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes, strict=False)


def decompose(recorded: ExportedProgram) -> ExportedProgram:
    """The second half of `export`, which decomposes the operators that schwann lacks."""
    # Guards are checked from their expressions. As code they do not survive decomposing a module that takes `**kwargs`.
    vars(recorded)["_guards_code"] = []
    with exporting():
        exported = recorded.run_decompositions(adapted(torch.export.default_decompositions()))
    drop_metadata_checks(exported.graph)
    return exported


@contextmanager
def exporting() -> Iterator[None]:
    """Runs `torch.export` without gradients, and turns its failures into an `Error` with a remedy."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # Recurrent layers list their own parameters again as they run, which is harmless.
            warnings.filterwarnings("ignore", r"The tensor attributes? .*_flat_weights")
            yield
    except Error:
        raise
    except Exception as error:
        remedy = 'if the model cannot be one graph, use `torch.compile(module, backend="schwann")`'
        if isinstance(error, TypeError) and "argument" in str(error):
            remedy = "several arguments go in a tuple, and keywords in a mapping"
        raise Error(f"`torch.export` failed ({remedy}): {error}") from error


def without_repeats(arguments: Arguments) -> Arguments:
    """Clones each tensor that is passed again, since PyTorch would take the two for one input."""
    seen: set[torch.Tensor] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        own = tensor.detach().clone() if tensor in seen else tensor
        seen.add(tensor)
        return own

    found: Arguments = pytree.tree_map_only(torch.Tensor, distinct, arguments)
    return found


def register_caches() -> None:
    """Decoders return their KV cache, which `torch.export` can take apart only once it has been told how."""
    try:
        from transformers.integrations.executorch import register_dynamic_cache_export_support
    except ImportError:
        return
    register_dynamic_cache_export_support()
