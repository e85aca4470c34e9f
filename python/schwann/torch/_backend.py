"""The back end of `torch.compile(module, backend="schwann")`, which PyTorch finds by its entry point."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule, Node

from schwann._native import Error
from schwann.torch._operators import CELLS, adapted, is_recurrent, whole_recurrent
from schwann.torch._partition import Part, Partition, drop_checks, is_view, unsupported, warn_of
from schwann.torch._program import is_item, value_of
from schwann.torch._segment import Naming, Program, Segment, assemble, to_array
from schwann.torch._sizes import symbols_in

# Otherwise PyTorch would cut the graph at each recurrent layer, and run that itself. A back end has no later say.
torch._dynamo.config.allow_rnn = True

# Core ATen has these, and PyTorch can write them in operators that schwann has.
BACKWARD = [
    torch.ops.aten.embedding_dense_backward,
    torch.ops.aten.max_pool2d_with_indices_backward,
    torch.ops.aten.native_batch_norm_backward,
    torch.ops.aten.native_group_norm_backward,
]

# The elements of each weight that are compared in every call.
SAMPLES = 8
# A weight that has changed more often than this is no longer packed ahead of time.
PATIENCE = 2


def compile_graph(
    captured: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of `schwann.compile`. The cache is off unless they ask for it, since weights may change."""
    if mode is not None:
        raise Error(f"schwann has no mode `{mode}`; pass `options`, such as {{'auto_cast': 'matmult'}}")
    trains = torch.is_grad_enabled() and any(getattr(example, "requires_grad", False) for example in examples)
    if not trains:
        keep_recurrent_whole(captured)
    settings = {"cache": False, **(options or {})}
    # In training no weight is frozen, so it is the products of computed tensors that have to be narrow.
    if trains and settings.get("auto_cast") == "matmult":
        settings["auto_cast"] = "all"
    compiler = aot_autograd(
        fw_compiler=lambda forward, _: make_boxed_func(compile_pass(forward, settings, trains)),
        bw_compiler=lambda backward, _: make_boxed_func(compile_pass(backward, settings, trains)),
        decompositions=adapted(
            {**torch._decomp.core_aten_decompositions(), **torch._decomp.get_decompositions(BACKWARD)}
        ),
    )
    compiled: Callable[..., Any] = compiler(captured, examples)
    return compiled


def keep_recurrent_whole(captured: GraphModule) -> None:
    for node in captured.graph.nodes:
        if node.op == "call_function" and is_recurrent(node.target, node.args):
            node.target, node.args = whole_recurrent, (CELLS[node.target], *node.args)
    captured.recompile()


def compile_pass(captured: GraphModule, options: Mapping[str, Any], trains: bool) -> Callable[..., Any]:
    """Weights that are in training change in every step, so they are passed like any other input."""
    graph = captured.graph
    drop_checks(graph)
    obstructed = unsupported(graph, draws=trains)
    warn_of(obstructed, stacklevel=1)
    placeholders, static = graph.find_nodes(op="placeholder"), []
    if not trains:
        facts = torch._guards.TracingContext.get().fw_metadata
        static = [placeholders[at] for at in facts.static_input_indices if at not in facts.mutated_inp_runtime_indices]
    stored = {node: getattr(captured, node.target) for node in graph.nodes if node.op == "get_attr"}
    tensors = [node for node in [*static, *stored] if isinstance(value_of(node), torch.Tensor)]
    weights = {node for node in tensors if not symbols_in(value_of(node))}
    steps = Partition(graph, weights, {*obstructed, *returned_views(graph)}).schedule()
    # Parts are handed their weights in every call, whatever else needs them.
    steps = [*placeholders, *(step for step in steps if isinstance(step, Part) or step.op != "placeholder")]
    body = assemble(
        steps, graph.output_node(), lambda part: (Watched(part, options), part.inputs + part.weights), stored
    )
    run: Callable[..., Any] = body.forward
    return run


def returned_views(graph: torch.fx.Graph) -> set[Node]:
    """Views of inputs that no operator reads, such as the weights that a backward pass wants. Compiling would copy them."""
    of_inputs = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if is_view(node) and node.args[0] in of_inputs:
            of_inputs.add(node)
    unread = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in of_inputs and all(user in unread for user in node.users):
            unread.add(node)
    return {node for node in unread if node.op == "call_function" and not is_item(node)}


class Snapshot:
    """Tells whether a weight is still as it was.

    PyTorch counts the changes to a tensor, but not those made through `.data` or NumPy. So some elements are kept too.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        # The view also keeps the memory from being reused for another tensor.
        array = to_array(weight)
        self.samples = array.transpose(np.argsort(array.strides)[::-1]).reshape(-1)[:: array.size // SAMPLES | 1]
        self.state = self.state_of(weight)

    def state_of(self, weight: torch.Tensor) -> tuple[int, int, bytes]:
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version, self.samples.tobytes()


class Watched(torch.nn.Module):
    """A part that is given its weights in every call. It packs them once, and again when one has changed."""

    def __init__(self, part: Part, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.part, self.options, self.lock = part, options, threading.Lock()
        self.changes: Counter[int] = Counter()
        # The places of the weights that are packed, and of those that are passed like inputs.
        self.frozen: dict[int, Snapshot] = {}
        self.thawed: list[int] = []
        self.segment: Segment | None = None

    def forward(self, *values: Any) -> list[torch.Tensor]:
        inputs, weights = values[: len(self.part.inputs)], values[len(self.part.inputs) :]
        with self.lock:
            changed = [place for place, old in self.frozen.items() if old.state_of(weights[place]) != old.state]
            if changed or self.segment is None:
                self.changes.update(changed)
                self.segment = self.compile(weights)
            segment, thawed = self.segment, self.thawed
        return segment.forward(*inputs, *(weights[place] for place in thawed))

    def compile(self, weights: Sequence[torch.Tensor]) -> Segment:
        self.segment = None
        self.thawed = sorted(place for place, count in self.changes.items() if count > PATIENCE)
        self.frozen = {
            place: Snapshot(weight) for place, weight in enumerate(weights) if self.changes[place] <= PATIENCE
        }
        program = Program.of(self.part, Naming({}, {}, {}), {self.part.weights[place] for place in self.thawed})
        return program.compile([weights[place] for place in self.frozen], self.options)
