"""Compiles the parts of a graph, and puts them in their places."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from schwann import _native
from schwann.torch._partition import Part
from schwann.torch._program import Writer, is_item, is_random
from schwann.torch._sizes import Sizes

# The input that a program's random numbers follow from.
KEY = "%key"


def new_key() -> torch.Tensor:
    """From PyTorch's generator, so that `torch.manual_seed` holds."""
    return torch.randint(2**62, ())


def to_array(value: torch.Tensor | int) -> NDArray[Any]:
    """Shares the tensor's memory. An integer becomes the length of an empty array."""
    if not isinstance(value, torch.Tensor):
        return np.empty((value, 0), np.float32)
    array: NDArray[Any]
    if value.dtype == torch.bfloat16:
        import ml_dtypes

        array = value.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    else:
        # Forcing takes four of PyTorch's operators, which shows on a small model.
        array = value.numpy(force=value.requires_grad or value.is_neg() or not value.is_cpu)
    return array


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Shares the array's memory."""
    # The one type here that NumPy itself lacks.
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclass(frozen=True)
class Naming:
    """What users call the values and the sizes of a graph."""

    values: Mapping[Node, str]
    outputs: Mapping[Node, str]
    sizes: Mapping[sympy.Expr, str]


@dataclass(frozen=True)
class Program:
    """A part as the importer reads it."""

    text: str
    inputs: list[str]
    weights: list[str]
    # The name of the input axis that is each symbol.
    axes: dict[sympy.Symbol, str]

    @classmethod
    def of(cls, part: Part, naming: Naming, thawed: Collection[Node] = ()) -> "Program":
        """Weights that are `thawed` follow the part's inputs as more of them."""
        writer = Writer(Sizes(naming.sizes), naming.values, any(map(is_random, part.nodes)))
        inputs = [*part.inputs, *(weight for weight in part.weights if weight in thawed)]
        writer.add_inputs(inputs)
        for node in part.nodes:
            if not is_item(node):
                writer.add(node)
        return cls(
            text=writer.text((naming.outputs.get(node, node.name), node) for node in part.outputs),
            inputs=[*map(writer.name, inputs), *[KEY] * writer.draws],
            weights=[writer.name(weight) for weight in part.weights if weight not in thawed],
            axes={symbol: size["symbol"] for symbol, size in writer.sizes.known.items() if "symbol" in size},
        )

    def compile(self, weights: Sequence[torch.Tensor], options: Mapping[str, Any]) -> "Segment":
        arrays = dict(zip(self.weights, map(to_array, weights), strict=True))
        # PyTorch's setting holds, unless schwann is told about cores itself.
        if not any(options.get(name) for name in ["threads", "cores", "replicas", "stages"]):
            options = {**options, "threads": torch.get_num_threads()}
        return Segment(_native.compile_program("aten", self.text, arrays, **options), self.inputs, options)


class Segment(torch.nn.Module):
    """A compiled part."""

    def __init__(self, model: _native.Model, inputs: Sequence[str], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs
        # Those that an artifact does not keep, apart from the cores.
        self.options = {name: options[name] for name in ["device", "timeout", "check_nan"] if name in options}

    def forward(self, *values: torch.Tensor | int) -> list[torch.Tensor]:
        if KEY in self.inputs[-1:]:
            values = (*values, new_key())
        outputs = _native.run_on_openmp(self.model, dict(zip(self.inputs, map(to_array, values), strict=True)))
        return [to_tensor(array) for array in outputs.values()]

    # It has no hooks to look for.
    __call__ = forward


def assemble(
    steps: Sequence[Part | Node],
    output: Node,
    compile_part: Callable[[Part], tuple[torch.nn.Module, Sequence[Node]]],
    stored: Mapping[Node, object],
) -> GraphModule:
    """A module that takes the placeholders among `steps`. `compile_part` also says what its module is called with.

    The nodes that are `stored` are not passed. The module keeps a copy of those that it needs.
    """
    graph, root = Graph(), torch.nn.Module()
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            name, value = f"stored_{node.name}", stored[node]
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
        if isinstance(step, Part):
            module, passed = compile_part(step)
            root.add_module(f"part{index}", module)
            results = graph.call_module(f"part{index}", tuple(map(copy_of, passed)))
            for place, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, place))
        elif step not in stored:
            copies[step] = graph.node_copy(step, copy_of)
            # The stand-ins would keep the whole capture alive.
            copies[step].meta.clear()
    graph.output(torch.fx.map_arg(output.args[0], copy_of))
    return GraphModule(root, graph)
