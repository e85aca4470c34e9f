"""Captures a module that returns a loss, for inputs of some shapes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from schwann._native import Error
from schwann.torch._autograd import call_back, take_callbacks
from schwann.torch._export import Arguments
from schwann.torch._forward import export_with_aliases, tensors_of
from schwann.torch._guards import Guards
from schwann.torch._partition import operations, unsupported, warn_of
from schwann.torch._program import DTYPES, Writer, value_of
from schwann.torch._signature import Signature
from schwann.torch._sizes import Inexpressible, Sizes
from schwann.torch._ties import follow_ties
from schwann.torch._trace import as_range, take_conditions


def storage_type(tensor: torch.Tensor) -> torch.dtype:
    """A weight of `float16` is trained in a copy of `float32`."""
    return torch.float32 if tensor.dtype == torch.float16 else tensor.dtype


def freed_axes(arguments: Arguments, others: Sequence[Arguments]) -> ShapesCollection:
    """Marks as dynamic the axes in which any of the `others` differs, as far as the module allows."""
    freed = ShapesCollection()
    leaves = pytree.tree_leaves(arguments)
    for own, *rest in zip(leaves, *map(pytree.tree_leaves, others), strict=True):
        if isinstance(own, torch.Tensor):
            differs = [any(other.shape[axis] != size for other in rest) for axis, size in enumerate(own.shape)]
            freed[own] = {axis: Dim.AUTO for axis, own_differs in enumerate(differs) if own_differs}
    return freed


class CapturedStep:
    """The graph for the importer, with the tensors that it reads and the conditions under which it holds."""

    def __init__(
        self,
        module: torch.nn.Module,
        trained: Sequence[torch.Tensor],
        name_of: Callable[[torch.Tensor], str],
        arguments: Arguments,
        dynamic_shapes: ShapesCollection | None,
    ) -> None:
        """`trained` are the optimizer's parameters, and `name_of` names the tensors that become variables."""
        wrapped, exported = export_with_aliases(module, trained, arguments, dynamic_shapes)
        graph = exported.graph
        specs = exported.graph_signature
        follow_ties(graph)
        obstructed = unsupported(graph, draws=True)
        warn_of(obstructed, stacklevel=5)
        for node in obstructed:
            call_back(graph, node)
        self.callbacks: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = take_callbacks(graph)

        results = list(zip(specs.output_specs, graph.output_node().args[0], strict=True))
        if any(spec.kind == OutputKind.USER_INPUT_MUTATION for spec, _ in results):
            raise Error("the module changes one of its inputs; let it work on a clone")
        loss, *stored = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
        self.loss_device = value_of(loss).device
        tensors = exported.constants | wrapped.recording.tensors
        updates = [(tensors[spec.target], node) for spec, node in results if spec.kind != OutputKind.USER_OUTPUT]
        self.updated = {name_of(tensor) for tensor, _ in updates}
        """The variables that the forward pass changes."""
        for name in sorted(self.updated & set(map(name_of, trained))):
            raise Error(f"the forward pass changes `{name}`, which is also trained; change it between steps instead")

        placeholders = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
        inputs = [node for node, spec in placeholders.items() if spec.target is None]
        kept = {*tensors_of(module).values(), *trained, *(tensor for tensor, _ in updates)}
        weights: dict[Node, torch.Tensor] = {}
        given: dict[Node, torch.Tensor] = {}
        for node, spec in placeholders.items():
            if spec.target is None:
                continue
            tensor = tensors[spec.target]
            if tensor in kept or (isinstance(tensor, torch.nn.Parameter) and spec.target in wrapped.recording.tensors):
                weights[node] = tensor
            elif node.users:
                given[node] = tensor
        self.variables = {name_of(tensor): tensor for tensor in weights.values()}
        """The tensors that the trainer keeps. Any other is passed in each step, like an argument."""
        self._given = list(given.values())
        self._reached = {*module.parameters(), *(tensor for node, tensor in weights.items() if node.users)}
        expect_no_aliases([tensors[name] for name in exported.constants if name not in wrapped.recording.tensors], kept)

        self.reads = wrapped.recording.reads
        self.effects = wrapped.recording.effects
        used = [tensor for tensor in [*wrapped.recording.tensors.values(), *self._given] if tensor not in kept]
        inspected = wrapped.recording.inspected
        if set(inspected) & {tensor for tensor, _ in updates}:
            raise Error(
                "the module changes a tensor and also reads its elements in Python; use a Python number instead"
            )
        self.guards = Guards(self.reads, list(self.variables.values()), used, inspected)

        examples = {node.name: value_of(node) for node in inputs}
        ranges = {size: as_range(bounds) for size, bounds in exported.range_constraints.items()}
        # The module may have a branch of its own for fewer than two entries, which a free axis never takes.
        ranges = {size: range(max(own.start, 2), own.stop) for size, own in ranges.items()}
        conditions = take_conditions(graph, set(ranges))
        self.signature = Signature(
            inspect.signature(module.forward), exported.call_spec.in_spec, examples, ranges, conditions
        )
        self.is_passed = [isinstance(value_of(node), torch.Tensor | torch.SymInt) for node in inputs]

        writer = Writer(Sizes({}), {node: name_of(tensor) for node, tensor in weights.items()}, draws=True)
        try:
            passed = [node for node, is_passed in zip(inputs, self.is_passed, strict=True) if is_passed]
            writer.add_inputs([*passed, *given])
            for name, tensor in self.variables.items():
                writer.variables.append((name, writer.type_of(tensor) | {"dtype": DTYPES[storage_type(tensor)]}))
            for node in operations(graph):
                writer.add(node)
        except Inexpressible as reason:
            raise Error(f'cannot compile the step: {reason}; use `torch.compile(module, backend="schwann")`') from None
        outputs = [("%loss", loss), *((f"%stored.{index}", node) for index, node in enumerate(stored))]
        self.text = writer.text([*outputs, *((name_of(tensor), node) for tensor, node in updates)])

    def reaches(self, parameter: torch.Tensor) -> bool:
        """Whether the module registers `parameter`, or its code can reach it."""
        return parameter in self._reached or id(parameter) in self.reads.objects

    def given(self) -> list[tuple[str, torch.Tensor]]:
        """The tensors that follow the arguments as inputs of the graph, each with its path in the module."""
        return [
            (self.reads.paths.get(id(tensor), "a tensor"), self.guards.current[id(tensor)]) for tensor in self._given
        ]


def expect_no_aliases(constants: Sequence[torch.Tensor], variables: set[torch.Tensor]) -> None:
    """A last check that no parameter has slipped past its stand-in, and would stay frozen."""
    memory = {tensor.untyped_storage().data_ptr() for tensor in variables if tensor.numel()} if constants else set()
    if any(constant.untyped_storage().data_ptr() in memory for constant in constants):
        raise Error(
            "the module uses a parameter or a buffer where the capture cannot see it, as in a tensor subclass; "
            'read it as an attribute of a module, or use `torch.compile(module, backend="schwann")`'
        )
