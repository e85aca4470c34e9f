"""Rewrites the operators whose gradient at a tie PyTorch defines otherwise than schwann's differentiation does.

Schwann's maximum passes no gradient at a constant bound, like `relu` and `clamp` with numbers. Its reductions share the gradient
among equal extremes, like `amax`, except over sliding windows, where the first takes it, as in `max_pool2d`.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from schwann.torch._program import is_item, value_of

aten = torch.ops.aten
Emit = Callable[..., Node]


def follow_ties(graph: Graph) -> None:
    has_windows = bool(graph.find_nodes(op="call_function", target=aten.unfold.default))
    for node in list(graph.nodes):
        source = node.args[0] if is_item(node) and node.args[1] == 0 else node
        rewrite = REWRITES.get(source.target)
        value = value_of(node)
        if rewrite is None or not isinstance(value, torch.Tensor) or not value.is_floating_point():
            continue
        if rewrite is not even_maximum or has_windows:
            with graph.inserting_before(node):
                node.replace_all_uses_with(rewrite(emitter(graph, node), source, *source.args, **source.kwargs))
            graph.erase_node(node)


def emitter(graph: Graph, replaced: Node) -> Emit:
    def emit(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        with value_of(replaced).fake_mode:
            value = target(*torch.fx.map_arg(args, value_of), **torch.fx.map_arg(kwargs, value_of))
        node.meta = {**replaced.meta, "val": value}
        return node

    return emit


def promoted(emit: Emit, x: Node, result: Node) -> Node:
    dtype = value_of(result).dtype
    return x if value_of(x).dtype == dtype else emit(aten._to_copy.default, x, dtype=dtype)


def tie_splitting(emit: Emit, extreme: Any, a: Node, b: Node) -> Node:
    """A maximum or a minimum that gives each operand half the gradient at a tie."""
    mean = emit(aten.add.Tensor, emit(aten.mul.Tensor, a, 0.5), emit(aten.mul.Tensor, b, 0.5))
    return emit(aten.where.self, emit(aten.eq.Tensor, a, b), mean, emit(extreme, a, b))


def binary_extreme(emit: Emit, node: Node, a: Node, b: Node) -> Node:
    return tie_splitting(emit, node.target, promoted(emit, a, node), promoted(emit, b, node))


def clamp(emit: Emit, node: Node, x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = promoted(emit, x, node)
    low = min and promoted(emit, min, node)
    high = max and promoted(emit, max, node)
    result = x if low is None else tie_splitting(emit, aten.maximum.default, x, low)
    result = result if high is None else tie_splitting(emit, aten.minimum.default, result, high)
    if low is None or high is None:
        return result
    # Equal bounds leave the gradient to `x` if it equals them, and bounds that cross give it to the upper one.
    result = emit(aten.where.self, emit(aten.lt.Tensor, high, low), high, result)
    pinched = emit(aten.where.self, emit(aten.lt.Tensor, x, low), low, high)
    pinched = emit(aten.where.self, emit(aten.eq.Tensor, x, low), x, pinched)
    return emit(aten.where.self, emit(aten.eq.Tensor, low, high), pinched, result)


def first_extreme(emit: Emit, node: Node, x: Node, dim: int, keepdim: bool = False) -> Node:
    """The entry whose index `max` or `min` returns takes the whole gradient."""
    if value_of(x).ndim == 0:
        return x
    indices = emit(operator.getitem, node, 1)
    if keepdim:
        return emit(aten.gather.default, x, dim, indices)
    return emit(aten.squeeze.dims, emit(aten.gather.default, x, dim, emit(aten.unsqueeze.default, indices, dim)), [dim])


def even_maximum(emit: Emit, node: Node, x: Node, *args: Any, **kwargs: Any) -> Node:
    """`amax` over the result of `unfold` must not be taken for pooling."""
    return emit(aten.neg.default, emit(aten.amin.default, emit(aten.neg.default, x), *args, **kwargs))


REWRITES: dict[Any, Callable[..., Node]] = {
    aten.maximum.default: binary_extreme,
    aten.minimum.default: binary_extreme,
    aten.clamp.Tensor: clamp,
    aten.max.dim: first_extreme,
    aten.min.dim: first_extreme,
    aten.amax.default: even_maximum,
}
