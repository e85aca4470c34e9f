"""Decides which nodes of a graph schwann runs, and groups them into as few partitions as PyTorch's own nodes allow."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import sympy
import torch
from torch.fx import Graph, Node

from schwann.torch._program import is_assertion, is_item, is_random, obstacles, operator_of, value_of
from schwann.torch._sizes import readable_symbols, symbols_in

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
PYTORCH = str(Path(torch.__file__).parent)


class FallbackWarning(UserWarning):
    """Some of a model's operators run in PyTorch, because schwann lacks them."""


@dataclass(frozen=True)
class Partition:
    """Nodes that are compiled together."""

    inputs: list[Node]
    weights: list[Node]
    nodes: list[Node]
    outputs: list[Node]


def is_bookkeeping(node: Node) -> bool:
    """Whether `node` only computes or checks a number, which needs no more than Python."""
    has_no_tensor = isinstance(value_of(node), NUMBERS) or operator_of(node).startswith(("aten._assert", "aten.sym_"))
    return has_no_tensor and not is_assertion(node) and not node.meta.get("unbacked_bindings")


def operations(graph: Graph) -> list[Node]:
    """The nodes that compute tensors or check them."""
    return [node for node in graph.nodes if node.op == "call_function" and not (is_item(node) or is_bookkeeping(node))]


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target.is_view)


def is_dense(node: Node) -> bool:
    """Whether PyTorch would store the result of `node` as schwann does: contiguously, in memory of its own."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, list | tuple)
    # An input may be a part of a larger tensor.
    return node.op != "placeholder" and not is_view(node) and bool(value.is_contiguous())


def symbols_of(node: Node) -> set[sympy.Symbol]:
    return symbols_in([value_of(own) for own in [node, *node.all_input_nodes]])


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to `node`."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n *(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(PYTORCH)] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""


def drop_metadata_checks(graph: Graph) -> None:
    """Removes the assertions of tensors' metadata. They follow from the inputs' types, and would break the graph."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()


def symbol_sources(graph: Graph, fallbacks: Collection[Node]) -> dict[sympy.Symbol, Node]:
    """For each symbol, an input or a result of PyTorch from whose shape it can be read at run time."""
    given = [
        node
        for node in graph.nodes
        if node.op == "placeholder" or (node.args[0] if is_item(node) else node) in fallbacks
    ]
    # An input that is a number mostly repeats the size of a tensor, which is passed anyway.
    given.sort(key=lambda node: (node.op != "placeholder", not isinstance(value_of(node), torch.Tensor)))
    return {symbol: node for node in reversed(given) for symbol in readable_symbols(value_of(node))}


def unsupported(graph: Graph, draws: bool = False) -> dict[Node, str]:
    """The operations that stay in PyTorch, in their order, with the reasons.

    Random operations stay too, unless schwann `draws` the random numbers.
    """
    candidates = operations(graph)
    found = obstacles(candidates, draws)
    readable = symbol_sources(graph, found)
    for node in candidates:
        if node not in found and not symbols_of(node) <= readable.keys():
            found[node] = "it depends on a number that is no size"
    # An operator that addresses memory by strides needs its operand laid out as PyTorch would have it.
    strided = [node for node in candidates if "as_strided" in operator_of(node) and not is_dense(node.args[0])]
    while strided:
        node = strided.pop()
        if node.op == "call_function":
            if not is_item(node):
                found.setdefault(node, "it depends on how PyTorch lays tensors out in memory")
            strided.extend(source for source in node.all_input_nodes if not is_dense(source) and source not in found)
    return {node: found[node] for node in candidates if node in found}


def warn_of(fallbacks: Mapping[Node, str], stacklevel: int) -> None:
    counts = Counter((operator_of(node), reason) for node, reason in fallbacks.items())
    lines = "".join(f"\n  {name} ({count}x): {reason}" for (name, reason), count in counts.items())
    if lines:
        message = f"these operators stay in PyTorch; `schwann.torch.analyze` tells where they are:{lines}"
        warnings.warn(message, FallbackWarning, stacklevel=stacklevel + 1)


class Partitioner:
    """Gives each node the earliest stage that can run it: even stages are schwann's, and odd ones PyTorch's."""

    def __init__(self, graph: Graph, weights: Collection[Node], kept: Collection[Node]) -> None:
        """The operations that are `kept` stay in PyTorch."""
        self.graph = graph
        self.weights = weights
        self.symbol_sources = symbol_sources(graph, kept)
        self.compiled = set(operations(graph)).difference(kept)
        self.compiled.update(node for node in graph.nodes if is_item(node) and node.args[0] in self.compiled)
        self.stages: dict[Node, int] = {}
        # What follows from weights and sizes alone is repeated by each partition that needs it, so that it can be folded.
        self.constant = set(weights)
        last_random_stage = -1
        for node in graph.nodes:
            self.stages[node] = max((self.stages[source] for source in self.sources(node)), default=-1)
            if node in self.compiled:
                self.stages[node] += self.stages[node] % 2
                if not is_random(node) and all(source in self.constant for source in self.operands(node)):
                    self.constant.add(node)
            elif node.op == "call_function":
                self.stages[node] += 1 - self.stages[node] % 2
                # Random operations keep their order, since they share one generator.
                if is_random(node):
                    self.stages[node] = last_random_stage = max(last_random_stage, self.stages[node])

    def operands(self, node: Node) -> list[Node]:
        """The tensors that a compiled `node` reads. It computes its sizes by itself."""
        return [source for source in node.all_input_nodes if not isinstance(value_of(source), NUMBERS)]

    def sources(self, node: Node) -> list[Node]:
        """The nodes that must run before `node`."""
        if node not in self.compiled:
            return list(node.all_input_nodes)
        return [*self.operands(node), *(self.symbol_sources[symbol] for symbol in symbols_of(node))]

    def schedule(self, wanted: Iterable[Node] = ()) -> list[Partition | Node]:
        """The partitions and PyTorch's nodes in a topological order. The `wanted` nodes count as results."""
        position = {node: index for index, node in enumerate(self.graph.nodes)}
        needed = {node for node in position if is_assertion(node) or (node not in self.compiled and node.is_impure())}
        needed.update(self.graph.output_node().all_input_nodes, wanted)
        steps: list[Partition | Node] = []
        for stage in sorted(set(self.stages.values()), reverse=True):
            own = [node for node in position if self.stages[node] == stage and node.op != "output"]
            if stage % 2 == 0:
                outputs = [node for node in own if node in needed]
                if outputs:
                    steps.append(partition := self.partition(stage, outputs, position))
                    needed.update(partition.inputs)
                continue
            for node in reversed(own):
                if node in needed:
                    steps.append(node)
                    needed.update(node.all_input_nodes)
        return steps[::-1]

    def partition(self, stage: int, outputs: list[Node], position: Mapping[Node, int]) -> Partition:
        """The partition that computes the `outputs` of `stage`. `position` orders the nodes of the graph."""
        reached = set(outputs)
        pending = list(outputs)
        nodes: set[Node] = set()
        while pending:
            node = pending.pop()
            if node in self.compiled and (self.stages[node] == stage or node in self.constant):
                nodes.add(node)
                pending.extend(source for source in self.operands(node) if source not in reached)
                reached.update(self.operands(node))
        weights = reached.intersection(self.weights)
        inputs = reached - nodes - weights
        readable = {symbol for node in inputs for symbol in readable_symbols(value_of(node))}
        inputs.update(self.symbol_sources[symbol] for node in nodes for symbol in symbols_of(node) - readable)

        def ordered(group: Iterable[Node]) -> list[Node]:
            return sorted(group, key=position.__getitem__)

        return Partition(
            ordered(inputs), ordered(weights), ordered(nodes), [node for node in outputs if not is_assertion(node)]
        )
