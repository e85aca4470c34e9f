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
from schwann.torch._cuda_attention import ATTENTION_DECOMPOSITIONS, one_attention_kernel
from schwann.torch._frozen import FrozenPartition, narrows_weights
from schwann.torch._layout import replay_views
from schwann.torch._operators import CELLS, adapted, is_recurrent, whole_recurrent
from schwann.torch._partition import Partition, Partitioner, drop_metadata_checks, unsupported, warn_of
from schwann.torch._program import value_of
from schwann.torch._segment import Program, UserNames, assemble, live_names
from schwann.torch._sizes import symbols_in

# Otherwise Dynamo would break the graph at each recurrent layer and run it eagerly, before any back end is asked.
torch._dynamo.config.allow_rnn = True

# Backward operators of Core ATen that schwann lacks, and that PyTorch can decompose into ones it has.
BACKWARD_DECOMPOSITIONS = [
    torch.ops.aten.embedding_dense_backward,
    torch.ops.aten.max_pool2d_with_indices_backward,
    torch.ops.aten.native_batch_norm_backward,
    torch.ops.aten.native_group_norm_backward,
]


@dataclass(frozen=True)
class CompileSettings:
    """How the forward and the backward pass of one graph are compiled."""

    # The options of `schwann.compile`.
    options: Mapping[str, Any]
    trains: bool
    freezes: bool


def compile_graph(
    captured: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo has captured. `options` has `freeze` and the options of `schwann.compile`."""
    # The modes choose how long Inductor tunes, and whether it uses CUDA graphs. No answer depends on that.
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
            {
                **torch._decomp.core_aten_decompositions(),
                **torch._decomp.get_decompositions(BACKWARD_DECOMPOSITIONS),
                **ATTENTION_DECOMPOSITIONS,
            }
        ),
    )
    with one_attention_kernel(examples):
        compiled: Callable[..., Any] = compiler(captured, examples)
    return compiled


def read_options(given: Mapping[str, Any], trains: bool) -> CompileSettings:
    options = {"cache": False, **given}
    # `freezing` is Inductor's name for the option.
    freezes = options.pop("freeze", options.pop("freezing", torch._inductor.config.freezing))
    if not isinstance(freezes, bool):
        raise Error(f"`freeze` must be a bool, not {freezes!r}")
    if narrows_weights(options) and (trains or not freezes):
        remedy = "call the module under `torch.no_grad()`" if freezes else "add `'freeze': True` to the options"
        raise Error(f"`weights` needs frozen weights, and these are read live; {remedy}")
    # The gradient of a weight is a matmul of two activations.
    if trains and options.get("auto_cast") == "matmult":
        options["auto_cast"] = "all"
    return CompileSettings(options, trains, freezes and not trains)


def keep_recurrent_whole(captured: GraphModule) -> None:
    """Replaces each recurrent layer by one operator, which AOTAutograd does not unroll."""
    for node in captured.graph.nodes:
        if node.op == "call_function" and is_recurrent(node.target, node.args):
            node.args = (CELLS[node.target], *node.args)
            node.target = whole_recurrent
    captured.recompile()


def compile_pass(captured: GraphModule, settings: CompileSettings, is_forward: bool) -> Callable[..., Any]:
    """Compiles the forward or the backward graph that AOTAutograd has made."""
    graph = captured.graph
    drop_metadata_checks(graph)
    fallbacks = unsupported(graph, draws=settings.trains)
    warn_of(fallbacks, stacklevel=1)
    placeholders = graph.find_nodes(op="placeholder")
    stored = {node: getattr(captured, node.target) for node in graph.nodes if node.op == "get_attr"}
    weights: list[Node] = []
    visible = slice(None)
    if is_forward:
        metadata = torch._guards.TracingContext.get().fw_metadata
        unchanged = set(metadata.static_input_indices).difference(metadata.mutated_inp_runtime_indices)
        weights = [node for index, node in enumerate(placeholders) if index in unchanged and has_fixed_shape(node)]
        # The results before the user's are copied into inputs, and those after are saved for the backward pass.
        visible = slice(metadata.num_mutated_inp_runtime_indices, metadata.num_forward)
    user_names = UserNames(live_names(weights), {}, {})

    def compile_partition(partition: Partition) -> tuple[torch.nn.Module, list[Node]]:
        constants = {node: stored[node] for node in partition.weights if node in stored}
        if len(constants) < len(partition.weights):
            frozen = FrozenPartition(partition, constants, settings.options)
            return frozen, partition.inputs + frozen.weights
        # A back end is called while tensors are fake.
        with unset_fake_temporarily():
            program = Program.of(partition, user_names, keeps_layouts=True)
            return program.compile(list(constants.values()), settings.options), partition.inputs

    kept = {*fallbacks, *replay_views(graph, fallbacks, placeholders)}
    fixed = {*filter(has_fixed_shape, stored), *(weights if settings.freezes else [])}
    steps = Partitioner(graph, fixed, kept).schedule()
    # PyTorch passes all inputs, even those that nothing reads.
    steps = [*placeholders, *(step for step in steps if isinstance(step, Partition) or step.op != "placeholder")]
    run: Callable[..., Any] = assemble(steps, graph.output_node(), compile_partition, stored, visible).forward
    return run


def has_fixed_shape(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor) and not symbols_in(value_of(node))
