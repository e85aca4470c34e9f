"""`schwann.torch.trace`."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from schwann._native import Error, Model
from schwann.torch._branches import BranchGuards, Comparisons
from schwann.torch._export import Arguments, as_arguments, as_module, decompose, record
from schwann.torch._layout import replay_views
from schwann.torch._operators import WholeRecurrent
from schwann.torch._partition import Partition, Partitioner, unsupported, warn_of
from schwann.torch._program import operator_of, value_of
from schwann.torch._segment import Program, Segment, UserNames, assemble
from schwann.torch._signature import Signature
from schwann.torch._sizes import Inexpressible, Sizes, is_implied, symbols_in

# The largest size of an axis in schwann.
LARGEST_SIZE = 2**31 - 1
# The layers that compute something else in training mode.
TRAINING_MODE_LAYERS = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)


class Traced(torch.nn.Module):
    """A compiled module, made by `trace`. It has its own copy of the weights, and gives no gradients."""

    def __init__(
        self,
        body: GraphModule,
        signature: Signature,
        structure: pytree.TreeSpec,
        state: Sequence[torch.Tensor],
        updated: Sequence[int],
        obstacle: str | None,
    ) -> None:
        """`body` takes the `state` and the leaves of the arguments.

        Its first results are copied into the values whose indices are `updated`. `obstacle` says why the module cannot
        run without PyTorch, if it cannot.
        """
        super().__init__()
        self._body = body
        self._signature = signature
        self._structure = structure
        self._state = list(state)
        self._updated = updated
        self._obstacle = obstacle
        self._gives_one = structure.is_leaf()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = self._run(self._signature.leaves(args, kwargs))
        return results[0] if self._gives_one else self._structure.unflatten(results)

    def _run(self, leaves: Sequence[Any]) -> list[Any]:
        self._signature.check(leaves)
        values = [*self._state, *leaves]
        if not self._obstacle and not self._updated:
            return list(self._body.forward(*values))
        with torch.no_grad():
            results = self._body.forward(*values)
            for index, result in zip(self._updated, results, strict=False):
                values[index].copy_(result)
        return list(results[len(self._updated) :])

    @property
    def model(self) -> Model:
        """The whole module as a model of schwann's, which takes and gives arrays by name."""
        if self._obstacle:
            raise Error(f"the module cannot do without PyTorch: {self._obstacle}")
        [segment] = [module for module in self._body.children() if isinstance(module, Segment)]
        return segment.model

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an artifact, which `schwann.load` and the command line run without PyTorch."""
        self.model.save(path)


def trace(
    module: Any,
    example_inputs: object,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: object = None,
    **options: Any,
) -> Traced:
    """Compiles a module or a function as it runs on the examples: a tuple of arguments, a mapping of keywords, or a tensor.

    `dynamic_shapes` frees axes, as for `torch.export.export`. The `options` are those of `schwann.compile`. Operators that
    schwann lacks stay in PyTorch, with one `FallbackWarning`.
    """
    module = as_module(module)
    if any(own.training and isinstance(own, TRAINING_MODE_LAYERS) for own in module.modules()):
        warnings.warn("the module is traced as it trains; call `eval()` first for inference", stacklevel=2)
    capture = Capture(module, as_arguments(example_inputs, example_kwarg_inputs), dynamic_shapes)
    exported = capture.exported
    graph = capture.exported.graph
    fallbacks = unsupported(graph)
    warn_of(fallbacks, stacklevel=2)
    # An artifact has to check the sizes by itself.
    inexpressible = [condition for condition in capture.conditions if not can_write(condition)]
    conditions = [] if fallbacks or inexpressible else [*capture.conditions, *capture.indirect_limits()]

    def compile_partition(partition: Partition) -> tuple[Segment, list[Node]]:
        program = Program.of(partition, capture.user_names, conditions=conditions)
        free = {name: capture.ranges[symbol] for symbol, name in program.axes.items() if symbol in capture.ranges}
        limits = {name: (allowed[0], allowed[-1]) for name, allowed in free.items() if len(allowed) <= LARGEST_SIZE}
        weights = [capture.weights[weight] for weight in partition.weights]
        return program.compile(weights, {**options, "dim": limits | (options.get("dim") or {})}), partition.inputs

    # An artifact has all outputs, even the views of inputs, which here are PyTorch's own.
    kept = {*fallbacks, *replay_views(graph, fallbacks, capture.inputs)}
    steps = Partitioner(graph, capture.weights, kept).schedule(() if fallbacks else capture.user_names.outputs)
    regions = {node: getattr(exported.graph_module, node.target) for node in graph.nodes if node.op == "get_attr"}
    body = assemble(
        steps, graph.output_node(), compile_partition, capture.weights | regions, slice(len(capture.updated), None)
    )
    examples = {node.name: value_of(node) for node in capture.inputs}
    forward = inspect.signature(module.forward)
    structures = exported.call_spec
    signature = Signature(forward, structures.in_spec, examples, capture.ranges, capture.conditions)
    obstacle = why_pytorch_is_needed(fallbacks, steps, inexpressible)
    return Traced(body, signature, structures.out_spec, capture.state, capture.updated, obstacle)


def why_pytorch_is_needed(
    fallbacks: Mapping[Node, str], steps: Sequence[Partition | Node], inexpressible: Sequence[sympy.Basic]
) -> str | None:
    """Why a trace cannot be saved as one artifact, or None if it can."""
    if fallbacks:
        return f"it needs {', '.join(dict.fromkeys(map(operator_of, fallbacks)))}"
    if sum(isinstance(step, Partition) for step in steps) != 1:
        return "it computes no tensor"
    if inexpressible:
        return f"only that can check that {inexpressible[0]}"
    return None


def can_write(condition: sympy.Basic) -> bool:
    """Whether the importer can express `condition`."""
    try:
        Sizes(None).margin(condition)
    except Inexpressible:
        return False
    return True


class Capture:
    """An exported module, with its graph prepared for compiling, and its weights, state and constraints on sizes."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments, dynamic_shapes: object) -> None:
        def record_with(comparisons: Comparisons) -> ExportedProgram:
            @contextmanager
            def capture() -> Iterator[None]:
                with WholeRecurrent(), comparisons.watch():
                    yield

            return record(module, arguments, dynamic_shapes, capture)

        comparisons = Comparisons()
        recorded = record_with(comparisons)
        self.exported = exported = decompose(recorded)
        graph = exported.graph
        specs = exported.graph_signature
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
        kinds = (InputKind.USER_INPUT, InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
        if any(spec.kind not in kinds for spec in specs.input_specs):
            raise Error("the module has side effects or script objects, which cannot be traced; use `torch.compile`")
        names = {node: spec.target or node.name for node, spec in placeholders.items()}
        changed = [spec.target for spec in specs.output_specs if spec.kind != OutputKind.USER_OUTPUT]
        stored = {**exported.state_dict, **exported.constants}
        self.inputs = [node for node, spec in placeholders.items() if spec.kind == InputKind.USER_INPUT]
        self.weights = {
            node: stored[name] for node, name in names.items() if node not in self.inputs and name not in changed
        }
        passed = [name for node, name in names.items() if node not in self.weights]
        self.state = [stored[name].detach().clone() for name in passed[: len(passed) - len(self.inputs)]]
        self.updated = [passed.index(name) for name in changed]
        self.ranges = {size: as_range(bounds) for size, bounds in exported.range_constraints.items()}
        self.conditions = take_conditions(graph, symbols_in([value_of(node) for node in self.inputs]))
        if sizes := free_sizes(self.inputs):
            branches = BranchGuards(recorded, comparisons, self.ranges)
            branches.guard(record_with, sizes[0].node.shape_env.replace)
            noted = [condition for condition in self.conditions if not is_implied(condition, self.ranges)]
            self.ranges = branches.ranges
            self.conditions = list(dict.fromkeys(noted + branches.conditions))
        results = [*(f"{name}.updated" for name in changed), *leaf_names(exported.call_spec.out_spec)]
        self.user_names = UserNames(names, name_outputs(graph, results), size_names(self.inputs))

    def indirect_limits(self) -> Iterator[sympy.Basic]:
        """The ranges of the symbols that no axis equals, as `n` in `4 * n`."""
        axes = {size.node.expr for size in free_sizes(self.inputs)}
        for symbol, allowed in self.ranges.items():
            if symbol.is_Symbol and symbol not in axes:
                if allowed.start > 0:
                    yield sympy.Ge(symbol, allowed.start, evaluate=False)
                if allowed[-1] < LARGEST_SIZE:
                    yield sympy.Le(symbol, allowed[-1], evaluate=False)


def as_range(bounds: Any) -> range:
    # PyTorch reasons as if a free size were at least 2, and lets it be less.
    lowest = int(bounds.lower) if bounds.lower > 2 else 0
    return range(lowest, int(min(bounds.upper, LARGEST_SIZE)) + 1)


def take_conditions(graph: torch.fx.Graph, symbols: set[sympy.Symbol]) -> list[sympy.Basic]:
    """What the graph assumes about the `symbols` of its inputs.

    The assertions that check this are removed from the graph, since they would read values.
    """
    conditions = [guard for guard in guards_of(graph) if guard.free_symbols <= symbols and not only_excludes_one(guard)]
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = value_of(node.args[0]) if isinstance(node.args[0], Node) else node.args[0]
        condition = condition.node.expr if isinstance(condition, torch.SymBool) else sympy.sympify(condition)
        if condition.free_symbols <= symbols:
            conditions.append(condition)
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return conditions


def guards_of(graph: torch.fx.Graph) -> list[sympy.Basic]:
    """The guards on free sizes that PyTorch recorded while it captured `graph`."""
    sizes = free_sizes(graph.find_nodes(op="placeholder"))
    if not sizes:
        return []
    shape_env = sizes[0].node.shape_env
    # PyTorch's own comparisons of strides say nothing about the module.
    guards = [guard.expr for guard in shape_env.guards if "has_same_metadata" not in str(guard.sloc)]
    # A symbol may have turned out later to equal another.
    return [guard for guard in map(shape_env.replace, guards) if guard.free_symbols]


def only_excludes_one(guard: sympy.Basic) -> bool:
    """Whether `guard` only says that a size is at least 2, which PyTorch assumes to avoid reasoning about broadcasts."""
    return (type(guard), guard.args[-1]) in [(sympy.Ne, 0), (sympy.Ne, 1), (sympy.Ge, 2), (sympy.Gt, 1)]


def free_sizes(inputs: Sequence[Node]) -> list[torch.SymInt]:
    sizes = [size for node in inputs for size in getattr(value_of(node), "shape", [value_of(node)])]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def name_outputs(graph: torch.fx.Graph, names: Sequence[str]) -> dict[Node, str]:
    """Gives each tensor among the results a node of its own, even one that is an input or comes twice."""
    output = graph.output_node()
    named: dict[Node, str] = {}
    results = list(output.args[0])
    with graph.inserting_before(output):
        for index, (result, name) in enumerate(zip(results, names, strict=True)):
            if isinstance(result, Node) and isinstance(value_of(result), torch.Tensor):
                results[index] = graph.call_function(torch.ops.aten.alias.default, (result,))
                results[index].meta["val"] = value_of(result)
                named[results[index]] = name
    output.args = (tuple(results),)
    return named


def leaf_names(structure: pytree.TreeSpec, path: str = "") -> Iterator[str]:
    """The keys that lead to each leaf, as in `logits` or `output.0`."""
    if structure.is_leaf():
        yield path or "output"
        return
    children = structure.children()
    keys = getattr(structure.context, "_fields", structure.context)
    has_names = (
        isinstance(keys, list | tuple) and len(keys) == len(children) and all(isinstance(key, str) for key in keys)
    )
    for key, child in zip(keys if has_names else range(len(children)), children, strict=True):
        if path:
            yield from leaf_names(child, f"{path}.{key}")
        else:
            yield from leaf_names(child, str(key) if has_names else f"output.{key}")


def size_names(inputs: Sequence[Node]) -> dict[sympy.Expr, str]:
    """The names of the `Dim`s in `dynamic_shapes`."""
    sizes = free_sizes(inputs)
    if not sizes:
        return {}
    shape_env = sizes[0].node.shape_env
    names = {
        symbol: shape_env.source_name_to_debug_name.get(source.name)
        for symbol, sources in shape_env.var_to_sources.items()
        for source in sources[:1]
    }
    return {symbol: name for symbol, name in names.items() if name and name.isidentifier()}
