"""Gives results the strides that they have in eager PyTorch, and lets them share memory as they do there."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from schwann.torch._partition import is_view
from schwann.torch._program import value_of
from schwann.torch._sizes import Affine, as_affine, readable_sizes, size_expr

# The strides of a tensor, and its offset in its storage.
Layout = tuple[tuple[int, ...], int]


def memory_order(value: object) -> tuple[int, ...] | None:
    """The axes of a fake tensor from the outermost in memory to the innermost, unless that is their own order."""
    if not isinstance(value, torch.Tensor):
        return None
    sizes = [hint(size) for size in value.shape]
    strides = [hint(stride) for stride in value.stride()]
    non_unit = [axis for axis, size in enumerate(sizes) if size != 1]
    # Expanded axes go outside, where they do not separate axes that a view could merge.
    by_stride = sorted(non_unit, key=lambda axis: -(strides[axis] or math.inf))
    if by_stride == non_unit or 0 in sizes or None in strides:
        return None
    moved = dict(zip(non_unit, by_stride, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(value.ndim))


def hint(number: int | torch.SymInt) -> int | None:
    """The value that `number` had during the capture, or None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def base_of(node: Node, kept: Collection[Node]) -> Node:
    """The node that `node` is a view of, through the views that are not `kept` in PyTorch."""
    while is_view(node) and node not in kept:
        node = node.args[0]
    return node


def replay_views(graph: Graph, kept: Collection[Node], given: Collection[Node]) -> set[Node]:
    """Lets PyTorch compute the results that are views of its own tensors: those `given`, and those of `kept` nodes.

    It returns the new nodes. Compiled partitions that read the same views still compute them themselves.
    """
    copies: dict[Node, Node] = {}

    def replayed(node: Node) -> Node:
        if node in kept or not is_view(node):
            return node
        if node not in copies:
            # The tensor may have other strides than its fake tensor.
            target = torch.ops.aten.reshape.default if node.target is torch.ops.aten.view.default else node.target
            copies[node] = graph.call_function(target, (replayed(node.args[0]), *node.args[1:]), node.kwargs)
            copies[node].meta["val"] = value_of(node)
        return copies[node]

    def result(node: Node) -> Node:
        base = base_of(node, kept)
        return replayed(node) if base in kept or base in given else node

    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = torch.fx.map_arg(output.args, result)
    return set(copies.values())


def restore_layouts(graph: Graph, results: Mapping[Node, Any], copies: dict[Node, Node]) -> None:
    """Appends to `graph` nodes that give the `results` of partitions the layouts of their fake tensors.

    `copies` has the node of `graph` for each captured one, and gets the new ones.
    """
    groups = defaultdict(list)
    for node in results:
        groups[base_of(node, ())].append(node)
    sizes = SizeNodes(graph, {node: copy for node, copy in copies.items() if node.op == "placeholder"})
    for members in groups.values():
        expressions = [
            [size_expr(n) for n in (*results[node].stride(), results[node].storage_offset())] for node in members
        ]
        # Strides that depend on data cannot be worked out. The result is dense then.
        if all(sizes.knows(number) for numbers in expressions for number in numbers):
            layouts = [(tuple(map(sizes.compute, numbers[:-1])), sizes.compute(numbers[-1])) for numbers in expressions]
            placed = Proxy(graph.call_function(lay_out, ([copies[node] for node in members], layouts)), sizes.tracer)
            for index, node in enumerate(members):
                copies[node] = placed[index].node


def traced_rounding(function: Callable[[float], int]) -> Any:
    return staticmethod(lambda size, _dtype: size.tracer.create_proxy("call_function", function, (size,), {}))


class SizeArithmetic(PythonReferenceAnalysis):
    """Adds the rounding of proxies, which PyTorch lacks and a size that is scaled by a float needs."""

    trunc_to_int = traced_rounding(math.trunc)
    floor_to_int = traced_rounding(math.floor)
    ceil_to_int = traced_rounding(math.ceil)


class SymbolSource(NamedTuple):
    """An input from which a symbol can be read at run time."""

    node: Node
    # None if the input is an integer.
    axis: int | None
    size: Affine


class SizeNodes:
    """Adds nodes to a graph that compute expressions from the sizes of its inputs."""

    def __init__(self, graph: Graph, inputs: Mapping[Node, Node]) -> None:
        """`inputs` maps each captured placeholder to its copy in `graph`."""
        self.tracer = GraphAppendingTracer(graph)
        self.values: dict[sympy.Symbol, Proxy] = {}
        self.sources: dict[sympy.Symbol, SymbolSource] = {}
        for node, copy in inputs.items():
            is_tensor = isinstance(value_of(node), torch.Tensor)
            for axis, size in enumerate(readable_sizes(value_of(node))):
                if affine := as_affine(size):
                    self.sources.setdefault(affine.symbol, SymbolSource(copy, axis if is_tensor else None, affine))

    def knows(self, size: sympy.Expr) -> bool:
        return bool(size.free_symbols <= self.sources.keys())

    def compute(self, size: sympy.Expr) -> Node | int:
        if size.is_Integer:
            return int(size)
        for symbol in size.free_symbols - self.values.keys():
            source = self.sources[symbol]
            value = Proxy(source.node, self.tracer)
            if source.axis is not None:
                value = value.size(source.axis)
            self.values[symbol] = source.size.solve(value)
        computed: Node = sympy_interp(SizeArithmetic, self.values, size).node
        return computed


def lay_out(tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> Sequence[torch.Tensor]:
    """The dense `tensors` with these `layouts` in one storage. Where they overlap, they have the same elements."""
    if len(tensors) == 1:
        if tensors[0].stride() == layouts[0][0]:
            return tensors
        layouts = [(layouts[0][0], 0)]
    pairs = list(zip(tensors, layouts, strict=True))
    length = max(end_of(tensor, layout) for tensor, layout in pairs)
    whole = next((tensor for tensor, layout in pairs if tensor.numel() == length and has_layout(tensor, layout)), None)
    storage = (tensors[0].new_empty(length) if whole is None else whole).untyped_storage()
    # Autograd would not let users change a view in place, and `set_` makes none.
    placed = [tensor.new_empty(0).set_(storage, offset, tensor.shape, strides) for tensor, (strides, offset) in pairs]
    if whole is None:
        for target, tensor in zip(placed, tensors, strict=True):
            distinct = tuple(slice(None if stride else 1) for stride in target.stride())
            target[distinct] = tensor[distinct]
    return placed


def end_of(tensor: torch.Tensor, layout: Layout) -> int:
    """The length of the storage that `tensor` needs in `layout`."""
    strides, offset = layout
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return last + 1 if tensor.numel() else 0


def has_layout(tensor: torch.Tensor, layout: Layout) -> bool:
    strides, offset = layout
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return offset == tensor.storage_offset() and all(size == 1 or own == stride for size, own, stride in axes)
