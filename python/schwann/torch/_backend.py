"""The back end of `torch.compile(module, backend="schwann")`, which PyTorch finds by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from schwann._native import Error
from schwann.torch._frozen import Frozen, compresses
from schwann.torch._layout import replay_views
from schwann.torch._operators import CELLS, adapted, is_recurrent, whole_recurrent
from schwann.torch._partition import Part, Partition, drop_metadata_checks, unsupported, warn_of
from schwann.torch._program import value_of
from schwann.torch._segment import Naming, Program, assemble, live_names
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


@dataclass(frozen=True)
class Settings:
    """How the passes of one graph are compiled."""

    # Those of `schwann.compile`.
    options: Mapping[str, Any]
    trains: bool
    freezes: bool


def compile_graph(
    captured: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are `freeze` and those of `schwann.compile`."""
    # They choose how long Inductor tunes, and whether it uses CUDA graphs. No answer depends on that.
    modes = torch._inductor.list_mode_options()
    if mode is not None and mode not in modes:
        raise Error(f"there is no mode `{mode}`; choose from {', '.join(modes)}")
    trains = torch.is_grad_enabled() and any(getattr(example, "requires_grad", False) for example in examples)
    settings = read_options(options or {}, trains)
    if not trains:
        keep_recurrent_whole(captured)
    compiler = aot_autograd(
        fw_compiler=lambda forward, _: make_boxed_func(compile_pass(forward, settings, is_forward=True)),
        bw_compiler=lambda backward, _: make_boxed_func(compile_pass(backward, settings, is_forward=False)),
        decompositions=adapted(
            {**torch._decomp.core_aten_decompositions(), **torch._decomp.get_decompositions(BACKWARD)}
        ),
    )
    compiled: Callable[..., Any] = compiler(captured, examples)
    return compiled


def read_options(given: Mapping[str, Any], trains: bool) -> Settings:
    options = {"cache": False, **given}
    # `freezing` is Inductor's name for the option.
    freezes = options.pop("freeze", options.pop("freezing", torch._inductor.config.freezing))
    if not isinstance(freezes, bool):
        raise Error(f"`freeze` must be a bool, not {freezes!r}")
    if compresses(options) and (trains or not freezes):
        remedy = "call the module under `torch.no_grad()`" if freezes else "add `'freeze': True` to the options"
        raise Error(f"`weights` needs frozen weights, and these are read live; {remedy}")
    # The gradient of a weight is a product of two computed tensors.
    if trains and options.get("auto_cast") == "matmult":
        options["auto_cast"] = "all"
    return Settings(options, trains, freezes and not trains)


def keep_recurrent_whole(captured: GraphModule) -> None:
    for node in captured.graph.nodes:
        if node.op == "call_function" and is_recurrent(node.target, node.args):
            node.target, node.args = whole_recurrent, (CELLS[node.target], *node.args)
    captured.recompile()


def compile_pass(captured: GraphModule, settings: Settings, is_forward: bool) -> Callable[..., Any]:
    graph = captured.graph
    drop_metadata_checks(graph)
    obstructed = unsupported(graph, draws=settings.trains)
    warn_of(obstructed, stacklevel=1)
    placeholders = graph.find_nodes(op="placeholder")
    stored = {node: getattr(captured, node.target) for node in graph.nodes if node.op == "get_attr"}
    weights: list[Node] = []
    visible = slice(None)
    if is_forward:
        facts = torch._guards.TracingContext.get().fw_metadata
        unchanged = set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
        weights = [node for place, node in enumerate(placeholders) if place in unchanged and has_fixed_shape(node)]
        # The results before are copied into inputs, and those after are saved for the backward pass.
        visible = slice(facts.num_mutated_inp_runtime_indices, facts.num_forward)
    naming = Naming(live_names(weights), {}, {})

    def compile_part(part: Part) -> tuple[torch.nn.Module, list[Node]]:
        constants = {node: stored[node] for node in part.weights if node in stored}
        if len(constants) < len(part.weights):
            frozen = Frozen(part, constants, settings.options)
            return frozen, part.inputs + frozen.weights
        # A back end is called while tensors are fake.
        with unset_fake_temporarily():
            program = Program.of(part, naming, keeps_layouts=True)
            return program.compile(list(constants.values()), settings.options), part.inputs

    kept = {*obstructed, *replay_views(graph, obstructed, placeholders)}
    fixed = {*filter(has_fixed_shape, stored), *(weights if settings.freezes else [])}
    steps = Partition(graph, fixed, kept).schedule()
    # All inputs are passed, whatever needs them.
    steps = [*placeholders, *(step for step in steps if isinstance(step, Part) or step.op != "placeholder")]
    run: Callable[..., Any] = assemble(steps, graph.output_node(), compile_part, stored, visible).forward
    return run


def has_fixed_shape(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor) and not symbols_in(value_of(node))
