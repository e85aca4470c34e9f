"""Captures a module that returns a loss, for inputs of some shapes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from schwann._native import Error
from schwann.torch._autograd import call_back, keeping_gradients, take_callbacks
from schwann.torch._export import Arguments, export
from schwann.torch._partition import operations, unsupported, warn_of
from schwann.torch._program import DTYPES, Writer, value_of
from schwann.torch._signature import Signature
from schwann.torch._sizes import Inexpressible, Sizes
from schwann.torch._trace import as_range, take_conditions


class Loss(torch.nn.Module):
    """A module with only its loss as the result."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = self.module(*args, **kwargs)
        loss = result.get("loss") if isinstance(result, Mapping) else result[0] if isinstance(result, tuple) else result
        if not isinstance(loss, torch.Tensor):
            raise Error("the module must return its loss: by itself, first in a tuple, or as `loss` in a mapping")
        return loss


def storage_type(tensor: torch.Tensor) -> torch.dtype:
    """A weight of `float16` is trained in a copy of `float32`."""
    return torch.float32 if tensor.dtype == torch.float16 else tensor.dtype


def freed_axes(arguments: Arguments, others: Sequence[Arguments]) -> ShapesCollection:
    """Frees the axes in which any of the `others` differs, as far as the module allows."""
    freed, leaves = ShapesCollection(), pytree.tree_leaves(arguments)
    for own, *rest in zip(leaves, *map(pytree.tree_leaves, others), strict=True):
        if isinstance(own, torch.Tensor):
            differs = [any(other.shape[axis] != size for other in rest) for axis, size in enumerate(own.shape)]
            freed[own] = {axis: Dim.AUTO for axis, own_differs in enumerate(differs) if own_differs}
    return freed


class Captured:
    """The graph for the importer, with the tensors that it reads as variables."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments, dynamic_shapes: ShapesCollection | None) -> None:
        wrapped = Loss(module)
        exported = export(wrapped, arguments, dynamic_shapes, keeping_gradients)
        graph, specs = exported.graph, exported.graph_signature
        obstructed = unsupported(graph, draws=True)
        warn_of(obstructed, stacklevel=4)
        for node in obstructed:
            call_back(graph, node)
        self.callbacks: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = take_callbacks(graph)

        # A tensor that is tied has several names, and goes by its first.
        stored = {
            **dict(wrapped.named_parameters(remove_duplicate=False)),
            **dict(wrapped.named_buffers(remove_duplicate=False)),
        }
        first = {tensor: name.removeprefix("module.") for name, tensor in reversed(stored.items())}
        renamed = {name: first[tensor] for name, tensor in stored.items()}
        for name, constant in exported.constants.items():
            if name not in stored:
                stored[name], renamed[name] = constant.detach().clone(), f"{name}.{id(self)}"
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
        inputs = [node for node, spec in placeholders.items() if spec.target is None]
        weights = {node: spec.target for node, spec in placeholders.items() if spec.target is not None}
        self.variables = {renamed[name]: stored[name] for name in weights.values()}

        examples = {node.name: value_of(node) for node in inputs}
        ranges = {size: as_range(bounds) for size, bounds in exported.range_constraints.items()}
        # The module may have a branch of its own for fewer than two entries, which a free axis never takes.
        ranges = {size: range(max(own.start, 2), own.stop) for size, own in ranges.items()}
        conditions = take_conditions(graph, set(ranges))
        self.signature = Signature(
            inspect.signature(module.forward), exported.call_spec.in_spec, examples, ranges, conditions
        )
        self.is_passed = [isinstance(value_of(node), torch.Tensor | torch.SymInt) for node in inputs]

        results = list(zip(specs.output_specs, graph.output_node().args[0], strict=True))
        if any(spec.kind == OutputKind.USER_INPUT_MUTATION for spec, _ in results):
            raise Error("the module changes one of its inputs; let it work on a clone")
        writer = Writer(Sizes({}), {node: renamed[name] for node, name in weights.items()}, draws=True)
        try:
            writer.add_inputs([node for node, is_passed in zip(inputs, self.is_passed, strict=True) if is_passed])
            for name, tensor in self.variables.items():
                writer.variables.append((name, writer.type_of(tensor) | {"dtype": DTYPES[storage_type(tensor)]}))
            for node in operations(graph):
                writer.add(node)
        except Inexpressible as reason:
            raise Error(f'cannot compile the step: {reason}; use `torch.compile(module, backend="schwann")`') from None
        updates = [(renamed[spec.target], node) for spec, node in results[:-1]]
        self.text = writer.text([("%loss", results[-1][1]), *updates])
