"""Keeps what a module says about its gradients, which `torch.export` would drop, and runs what schwann lacks in PyTorch."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from numpy.typing import NDArray
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from schwann._native import Error
from schwann.torch._program import operator_of, value_of
from schwann.torch._segment import to_array, to_tensor

Function = Callable[..., Sequence[torch.Tensor]]

# The functions that the graphs under capture call, by name.
CAPTURED: dict[str, Function] = {}
NUMBERS = itertools.count()


def copy_of(input: torch.Tensor) -> torch.Tensor:
    return input.clone()


def call_captured(name: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    return [result.detach().clone() for result in CAPTURED[name](*inputs, *sizes)]


torch.library.custom_op("schwann::stop_gradient", copy_of, mutates_args=()).register_fake(copy_of)
torch.library.custom_op("schwann::callback", call_captured, mutates_args=()).register_fake(call_captured)


IN_PLACE = {f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "pow", "mod"]} | {"__setitem__"}
DATA: Any = torch.Tensor.data


class StopGradients(TorchFunctionMode):
    """While it is active, `detach`, `.data` and `no_grad` leave an operator in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[torch.Tensor] = []
        # What the module has asked for. PyTorch itself turns gradients off within every `autograd.Function`.
        self.wants_gradients = True

    def stopped(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or not value.requires_grad:
            return value
        self.copies.append(torch.ops.schwann.stop_gradient(value).detach())
        return self.copies[-1]

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "_set_grad_enabled":
            self.wants_gradients = args[0]
        if name == "register_hook":
            raise Error("a compiled step cannot call a tensor's hook; use `torch.compile`, or an `autograd.Function`")
        if name == "detach" or function == DATA.__get__:
            return self.stopped(args[0]) if args[0].requires_grad else args[0].detach()
        changes = name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if function == DATA.__set__ or (changes and args and self.hides_change(name, args[0])):
            raise Error(
                "the module changes a tensor in place where gradients do not see it (`.data`, `detach` or `no_grad`); "
                "write `x + (changed - x).detach()`, work on a clone, or change a parameter between steps"
            )
        if function is torch.tensor or (not torch.is_grad_enabled() and name != "__get__"):
            args, kwargs = (
                (*args[:changes], *pytree.tree_map(self.stopped, args[changes:])),
                pytree.tree_map(self.stopped, kwargs),
            )
        return function(*args, **(kwargs or {}))

    def hides_change(self, name: str, target: object) -> bool:
        if not isinstance(target, torch.Tensor):
            return False
        if target.requires_grad:
            return name == "detach_" or not (target.is_leaf or torch.is_grad_enabled())
        return any(own is copy for own in [target, target._base] for copy in self.copies)


def as_callback(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of an `autograd.Function`, whose backward pass only Python can run."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    indices += [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.SymInt)]
    given = [leaves[index] for index in indices]
    is_single = True
    fixed = [None if index in indices else leaf for index, leaf in enumerate(leaves)]

    def call(*values: Any) -> Sequence[torch.Tensor]:
        nonlocal is_single
        own = dict(zip(indices, values, strict=True))
        args, kwargs = pytree.tree_unflatten([own.get(index, leaf) for index, leaf in enumerate(fixed)], structure)
        results = function.apply(*args, **kwargs)
        is_single = isinstance(results, torch.Tensor)
        return [results] if is_single else list(results)

    CAPTURED[name := f"{function.__name__}.{next(NUMBERS)}"] = call
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    results = torch.ops.schwann.callback(name, tensors, given[len(tensors) :])
    return results[0] if is_single else tuple(results)


@contextmanager
def keeping_gradients() -> Iterator[None]:
    """An `autograd.Function` is caught at its `forward`, since modules often hold its `apply` from long before."""
    stops = StopGradients()
    running: list[type] = []

    def forward_of(function: Any) -> Any:
        original = next(vars(base)["forward"] for base in function.__mro__ if "forward" in vars(base))
        original = original.__get__(None, function)
        # The `autograd.Function` of a custom operator belongs to that operator's node in the graph.
        if running or function.__module__ == "abc" or function.__module__.startswith("torch._"):
            return original

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            has_context = function.setup_context is torch.autograd.Function.setup_context
            with torch._C.DisableTorchFunction():
                torch._C._set_grad_enabled(stops.wants_gradients and not torch.is_inference_mode_enabled())
            if function is CheckpointFunction:
                return args[1](*args[3:])
            running.append(function)
            try:
                return as_callback(function, *args[has_context:], **kwargs)
            finally:
                running.pop()

        return forward

    caught = mock.patch.object(type(torch.autograd.Function), "forward", property(forward_of), create=True)
    with torch.enable_grad(), caught, stops:
        yield


def call_back(graph: Graph, node: Node) -> None:
    """Replaces `node` by a call of PyTorch's operator."""
    value = value_of(node)
    target = node.target
    results = list(value) if isinstance(value, list | tuple) else [value]
    tensors = [source for source in node.all_input_nodes if isinstance(value_of(source), torch.Tensor)]
    sizes = [source for source in node.all_input_nodes if isinstance(value_of(source), int | torch.SymInt)]
    if (
        node.meta.get("unbacked_bindings")
        or len(tensors + sizes) < len(node.all_input_nodes)
        or not all(map(torch.is_tensor, results))
    ):
        remedy = 'train it with `torch.compile(module, backend="schwann")`'
        raise Error(f"`{operator_of(node)}` takes or gives more than tensors of known sizes; {remedy}")
    indices = {source: index for index, source in enumerate(tensors + sizes)}
    args, kwargs = node.args, node.kwargs

    def call(*values: Any) -> Sequence[torch.Tensor]:
        own_args, own_kwargs = torch.fx.map_arg((args, kwargs), lambda source: values[indices[source]])
        found = target(*own_args, **own_kwargs)
        return [found] if isinstance(found, torch.Tensor) else list(found)

    CAPTURED[name := f"{operator_of(node)}.{next(NUMBERS)}"] = call
    with graph.inserting_before(node):
        replacement = graph.call_function(torch.ops.schwann.callback.default, (name, tensors, sizes))
        replacement.meta = {**node.meta, "val": results}
        if isinstance(value, torch.Tensor):
            replacement = graph.call_function(operator.getitem, (replacement, 0))
            replacement.meta = dict(node.meta)
    node.replace_all_uses_with(replacement)
    graph.erase_node(node)


class Callback:
    """A function on arrays that runs in PyTorch. The autograd graph of its last call gives the gradients."""

    def __init__(self, function: Function, devices: Sequence[torch.device]) -> None:
        """The first arguments of `function` are tensors on these `devices`, and the others are integers."""
        self.function = function
        self.devices = devices
        self.inputs: list[torch.Tensor] = []
        self.results: list[torch.Tensor] = []

    def forward(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        tensors = [to_tensor(array).to(device) for array, device in zip(arrays, self.devices, strict=False)]
        self.inputs = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        with torch.enable_grad():
            results = self.function(*tensors, *map(int, arrays[len(tensors) :]))
        self.results = [result for result in results if result.is_floating_point()]
        return [to_array(result) for result in results]

    def backward(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        pairs = zip(self.results, map(to_tensor, arrays[-len(self.results) :]), strict=True)
        flowing = [pair for pair in pairs if pair[0].requires_grad]
        results = [result for result, _ in flowing]
        cotangents = [cotangent.to(result.device) for result, cotangent in flowing]
        found = torch.autograd.grad(results, self.inputs, cotangents, allow_unused=True) if flowing else ()
        gradients = [
            torch.zeros_like(input) if own is None else own for input, own in itertools.zip_longest(self.inputs, found)
        ]
        self.inputs, self.results = [], []
        return [to_array(gradient) for gradient in gradients]


def take_callbacks(graph: Graph) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Each function that `graph` calls, with its gradient."""
    callbacks = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.schwann.callback.default):
        name, tensors = node.args[:2]
        callbacks[name] = Callback(CAPTURED.pop(name), [value_of(tensor).device for tensor in tensors])
    return {name: (callback.forward, callback.backward) for name, callback in callbacks.items()}
