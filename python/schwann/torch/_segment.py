"""Compiles the partitions of a graph, and assembles them with PyTorch's nodes into one module."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from schwann import _native
from schwann.torch._cuda import cuda_ordinal, device_for
from schwann.torch._layout import memory_order, restore_layouts
from schwann.torch._partition import Partition
from schwann.torch._program import Writer, is_item, is_random, value_of
from schwann.torch._sizes import Sizes

# The name of the input that seeds a program's random numbers.
RNG_KEY = "%key"
# The prefix of the names of inputs that are weights (`crates/core/ir/src/graph.rs`).
LIVE_WEIGHT = "%weight."


def new_key() -> torch.Tensor:
    """An RNG key from PyTorch's generator, so that `torch.manual_seed` holds."""
    return torch.randint(2**62, (), device="cpu")


def to_array(value: torch.Tensor | int) -> NDArray[Any]:
    """Shares the tensor's memory, if that is the CPU's. An integer becomes the length of an empty array."""
    if not isinstance(value, torch.Tensor):
        return np.empty((value, 0), np.float32)
    array: NDArray[Any]
    if value.dtype == torch.bfloat16:
        import ml_dtypes

        array = value.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    else:
        # Forcing takes four of PyTorch's operators, which shows on a small model.
        array = value.numpy(force=value.requires_grad or value.is_neg() or not value.is_cpu)
    return array


def as_input(value: torch.Tensor | int) -> torch.Tensor:
    """`value` as a compiled graph takes it. An integer becomes the length of an empty tensor."""
    if not isinstance(value, torch.Tensor):
        return torch.empty(value, 0, dtype=torch.float32, device="cpu")
    return value.resolve_neg() if value.is_neg() else value


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Shares the array's memory."""
    # The one type here that NumPy itself lacks.
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclass(frozen=True)
class UserNames:
    """What users call the values and the sizes of a graph."""

    values: Mapping[Node, str]
    outputs: Mapping[Node, str]
    sizes: Mapping[sympy.Expr, str]


def live_names(weights: Iterable[Node]) -> dict[Node, str]:
    return {node: LIVE_WEIGHT + node.name for node in weights}


@dataclass(frozen=True)
class Ports:
    """What a compiled partition takes and gives."""

    inputs: tuple[str, ...]
    # The permutations of the inputs and outputs, by index, that are passed with their axes reordered.
    input_orders: Mapping[int, Sequence[int]]
    output_orders: Mapping[int, Sequence[int]]
    # The GPU that its CUDA tensors are on, if it has any, and for each output whether it is one.
    ordinal: int | None
    is_cuda: tuple[bool, ...]


@dataclass(frozen=True)
class Program:
    """A partition as the importer reads it."""

    text: str
    ports: Ports
    weights: list[str]
    # The name of the input axis that is each symbol.
    axes: dict[sympy.Symbol, str]

    @classmethod
    def of(
        cls,
        partition: Partition,
        user_names: UserNames,
        *,
        live_weights: Sequence[Node] = (),
        keeps_layouts: bool = False,
        conditions: Iterable[sympy.Basic] = (),
    ) -> "Program":
        """Writes `partition` for the importer. The `live_weights` are not frozen, and follow its inputs as further inputs.

        With `keeps_layouts`, tensors are passed with their axes in memory order, and so are not copied. The program checks
        those `conditions` that are about its own inputs.
        """
        writer = Writer(Sizes(user_names.sizes), user_names.values, any(map(is_random, partition.nodes)))
        inputs = [*partition.inputs, *live_weights]
        if keeps_layouts:
            writer.orders = {
                node: order for node in inputs + partition.outputs if (order := memory_order(value_of(node)))
            }
        writer.add_inputs(inputs)
        for node in partition.nodes:
            if not is_item(node):
                writer.add(node)
        for condition in conditions:
            if condition.free_symbols <= writer.sizes.known.keys():
                writer.add_condition(condition)

        def orders(nodes: Sequence[Node]) -> dict[int, Sequence[int]]:
            return {index: writer.orders[node] for index, node in enumerate(nodes) if node in writer.orders}

        input_names = [writer.name(node) for node in inputs]
        if writer.draws:
            input_names.append(RNG_KEY)
        ordinal = cuda_ordinal([value_of(node) for node in [*inputs, *partition.weights, *partition.nodes]])
        is_cuda = tuple(getattr(value_of(node), "is_cuda", False) for node in partition.outputs)
        return cls(
            text=writer.text((user_names.outputs.get(node, node.name), node) for node in partition.outputs),
            ports=Ports(tuple(input_names), orders(inputs), orders(partition.outputs), ordinal, is_cuda),
            weights=[writer.name(weight) for weight in partition.weights if weight not in live_weights],
            axes={symbol: size["symbol"] for symbol, size in writer.sizes.known.items() if "symbol" in size},
        )

    def compile(
        self, weights: Sequence[torch.Tensor], options: Mapping[str, Any], siblings: Sequence[_native.Model] = ()
    ) -> "Segment":
        """Compiles the program, which shares the packed weights that it has in common with the `siblings`."""
        options = {**options, "device": device_for(self.ports.ordinal, options.get("device"))}
        arrays = dict(zip(self.weights, map(to_array, weights), strict=True))
        # PyTorch's setting holds, unless schwann is told about cores itself.
        if not any(options.get(name) for name in ["threads", "cores", "replicas", "stages"]):
            options = {**options, "threads": torch.get_num_threads()}
        return Segment(_native.compile_program("aten", self.text, arrays, siblings, **options), self.ports, options)


class Segment(torch.nn.Module):
    """A compiled partition."""

    def __init__(self, model: _native.Model, ports: Ports, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.ports = ports
        # The options that an artifact does not keep, apart from the cores.
        self.options = {name: options[name] for name in ["device", "timeout", "check_nan"] if name in options}
        # The inputs that may need converting. Live weights, of which there are hundreds, never do.
        self.arguments = [index for index, name in enumerate(ports.inputs) if not name.startswith(LIVE_WEIGHT)]
        self.returned_axes = {index: np.argsort(order).tolist() for index, order in ports.output_orders.items()}

    def forward(self, *values: Any) -> list[torch.Tensor]:
        tensors = list(values)
        if RNG_KEY in self.ports.inputs[-1:]:
            tensors.append(new_key())
        for index in self.arguments:
            tensors[index] = as_input(tensors[index])
        for index, order in self.ports.input_orders.items():
            tensors[index] = tensors[index].permute(order)
        if self.ports.ordinal is not None:
            return self.run_on_cuda(tensors, self.ports.ordinal)
        arrays = _native.run_on_openmp(self.model, self.ports.inputs, tensors)
        # As views of tensors, autograd would not let users change them in place.
        for index, axes in self.returned_axes.items():
            arrays[index] = arrays[index].transpose(axes)
        return [to_tensor(array) for array in arrays]

    def run_on_cuda(self, tensors: Sequence[torch.Tensor], ordinal: int) -> list[torch.Tensor]:
        is_cuda = self.ports.is_cuda
        results = _native.run_on_cuda(self.model, self.ports.inputs, tensors, ordinal, is_cuda)
        if not all(is_cuda):
            results = [result if stays else to_tensor(result) for result, stays in zip(results, is_cuda, strict=True)]
        # In place, so that the results are no views.
        for index, axes in self.returned_axes.items():
            permuted = results[index].permute(axes)
            results[index].as_strided_(permuted.shape, permuted.stride())
        return results

    # Skips `nn.Module`'s search for hooks, of which a segment has none.
    __call__ = forward


def assemble(
    steps: Sequence[Partition | Node],
    output: Node,
    compile_partition: Callable[[Partition], tuple[torch.nn.Module, Sequence[Node]]],
    stored: Mapping[Node, object],
    visible: slice,
) -> GraphModule:
    """A module that takes the placeholders among `steps`. `compile_partition` also says what its module is called with.

    The nodes that are `stored` are not passed. The module keeps a copy of those that it needs. The results that are
    `visible` get the layouts that they have in eager PyTorch.
    """
    graph = Graph()
    root = torch.nn.Module()
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            name = f"stored_{node.name}"
            value = stored[node]
            if isinstance(value, torch.Tensor):
                # A back end is called while tensors are fake.
                with unset_fake_temporarily():
                    root.register_buffer(name, value.detach().clone())
            else:
                setattr(root, name, value)
            copies[node] = graph.get_attr(name)
        return copies[node]

    graph.owning_module = root
    for index, step in enumerate(steps):
        if isinstance(step, Partition):
            module, passed = compile_partition(step)
            root.add_module(f"part{index}", module)
            results = graph.call_module(f"part{index}", tuple(map(copy_of, passed)))
            for position, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, position))
        elif step not in stored:
            copies[step] = graph.node_copy(step, copy_of)
            # The fake tensors would keep the whole capture alive.
            copies[step].meta.clear()
    compiled = {node for step in steps if isinstance(step, Partition) for node in step.outputs}
    restore_layouts(graph, {node: value_of(node) for node in output.args[0][visible] if node in compiled}, copies)
    graph.output(torch.fx.map_arg(output.args[0], copy_of))
    return GraphModule(root, graph)
