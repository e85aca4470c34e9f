"""Keeps what a module says about its gradients, which `torch.export` would drop, and runs what schwann lacks in PyTorch."""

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


class StopGradients(TorchFunctionMode):
    """While it is active, `detach`, `.data` and `no_grad` leave an operator in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[torch.Tensor] = []

    def stopped(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or not value.requires_grad:
            return value
        copy = torch.ops.schwann.stop_gradient(value).detach()
        self.copies += [copy] * value.is_leaf
        return copy

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "register_hook":
            raise Error("a compiled step cannot call a tensor's hook; use `torch.compile`, or an `autograd.Function`")
        if name == "detach" or function == torch.Tensor.data.__get__:  # type: ignore[attr-defined, unused-ignore]
            return self.stopped(args[0]) if args[0].requires_grad else args[0].detach()
        changes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if changes and args and any(args[0] is copy for copy in self.copies):
            raise Error("the module changes a parameter through `.data`; do that between steps")
        if not torch.is_grad_enabled() and name != "__get__":
            args, kwargs = (
                (*args[:changes], *pytree.tree_map(self.stopped, args[changes:])),
                pytree.tree_map(self.stopped, kwargs),
            )
        return function(*args, **(kwargs or {}))


def as_callback(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `autograd.Function.apply`, whose backward pass only Python can run."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    places += [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.SymInt)]
    given, is_single = [leaves[place] for place in places], [True]
    fixed = [None if place in places else leaf for place, leaf in enumerate(leaves)]

    def call(*values: Any) -> Sequence[torch.Tensor]:
        own = dict(zip(places, values, strict=True))
        args, kwargs = pytree.tree_unflatten([own.get(place, leaf) for place, leaf in enumerate(fixed)], structure)
        results = APPLY.__get__(None, function)(*args, **kwargs)
        is_single[0] = isinstance(results, torch.Tensor)
        return [results] if is_single[0] else list(results)

    CAPTURED[name := f"{function.__name__}.{next(NUMBERS)}"] = call
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    results = torch.ops.schwann.callback(name, tensors, given[len(tensors) :])
    return results[0] if is_single[0] else tuple(results)


APPLY = vars(torch.autograd.Function)["apply"]


@contextmanager
def keeping_gradients() -> Iterator[None]:
    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        # PyTorch's own, such as that of a custom operator, are part of the operators in the graph.
        is_own = function.__module__.startswith(("torch.", "abc"))
        return APPLY.__get__(None, function)(*args, **kwargs) if is_own else as_callback(function, *args, **kwargs)

    with torch.enable_grad(), mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)), StopGradients():
        yield


def call_back(graph: Graph, node: Node) -> None:
    """Replaces `node` by a call of PyTorch's operator."""
    value, target = value_of(node), node.target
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
    places = {source: place for place, source in enumerate(tensors + sizes)}
    args, kwargs = node.args, node.kwargs

    def call(*values: Any) -> Sequence[torch.Tensor]:
        own_args, own_kwargs = torch.fx.map_arg((args, kwargs), lambda source: values[places[source]])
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
    """A function on arrays. PyTorch's record of its last call gives the gradients."""

    def __init__(self, function: Function, tensors: int) -> None:
        """Its first arguments are so many `tensors`, and the others integers."""
        self.function, self.tensors = function, tensors
        self.inputs: list[torch.Tensor] = []
        self.results: list[torch.Tensor] = []

    def forward(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        tensors = [to_tensor(array) for array in arrays[: self.tensors]]
        self.inputs = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        with torch.enable_grad():
            results = self.function(*tensors, *map(int, arrays[self.tensors :]))
        self.results = [result for result in results if result.is_floating_point()]
        return [to_array(result) for result in results]

    def backward(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        pairs = zip(self.results, map(to_tensor, arrays[-len(self.results) :]), strict=True)
        flowing = {result: cotangent for result, cotangent in pairs if result.requires_grad}
        found = (
            torch.autograd.grad(list(flowing), self.inputs, list(flowing.values()), allow_unused=True)
            if flowing
            else ()
        )
        gradients = [
            torch.zeros_like(input) if own is None else own for input, own in itertools.zip_longest(self.inputs, found)
        ]
        self.inputs, self.results = [], []
        return [to_array(gradient) for gradient in gradients]


def take_callbacks(graph: Graph) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Each function that `graph` calls, with its gradient."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.schwann.callback.default)
    callbacks = {node.args[0]: Callback(CAPTURED.pop(node.args[0]), len(node.args[1])) for node in calls}
    return {name: (callback.forward, callback.backward) for name, callback in callbacks.items()}
