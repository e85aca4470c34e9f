"""Finds tensors by identity while a module is captured, wherever it keeps them.

`torch.export` puts stand-ins for the parameters and buffers into the module's own tables. A tensor that the module reaches in
any other way, as through a list, a closure or a Keras variable, would become a constant.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from schwann._native import Error
from schwann.torch._reads import Reads

# The methods that hand the elements of a tensor to Python.
ELEMENT_READERS = [
    getattr(torch.Tensor, name) for name in ["item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"]
]


class StandIns(TorchFunctionMode):
    """While it is active, every operator gets the stand-in of each real tensor."""

    def __init__(
        self, stand_ins: Mapping[int, torch.Tensor], registered: Collection[int], reads: Reads, is_complete: bool
    ) -> None:
        """`stand_ins` is keyed by the `id` of real tensors. If it `is_complete`, each call makes any others anew."""
        super().__init__()
        self._stand_ins = dict(stand_ins)
        self._registered = registered
        self._reads = reads
        self._is_complete = is_complete
        self.unknown: list[torch.Tensor] = []
        """The tensors that had no stand-in. The graph is of no use if there are any."""
        self.inspected: list[torch.Tensor] = []
        """The real tensors whose elements Python has read."""
        self.items: dict[int, tuple[object, torch.Tensor]] = {}
        """By the `id` of each number that `item()` gave, that number and its tensor."""

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            if isinstance(tensor, FakeTensor) or self._is_complete:
                return tensor
            self.unknown.append(tensor)
            self._stand_ins[id(tensor)] = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        return self._stand_ins[id(tensor)]

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and id(tensor) not in self._registered and not tensor.requires_grad

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # A wrapper such as a Keras variable then calls the function again, with its tensor.
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        with self._reads.paused():
            if function in ELEMENT_READERS and self._is_plain(args[0]):
                self.inspected.append(args[0])
                with torch._C.DisableTorchFunction(), unset_fake_temporarily(), _disable_current_modes():
                    return function(*args, **(kwargs or {}))
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._stand_in, (args, kwargs or {}))
            if is_from_pytorch(function):
                result = function(*args, **kwargs)
                if function is torch.Tensor.item:
                    self.items[id(result)] = result, args[0]
                return result
        return function(*args, **kwargs)


def is_from_pytorch(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


def expect_no_gradient(tensor: torch.Tensor, description: str, trained: Collection[torch.Tensor]) -> None:
    """Fails if eager PyTorch would pass a gradient through `tensor`, which a step takes as given, to a `trained` one."""
    pending = [tensor.grad_fn]
    seen = set()
    is_reached = tensor in trained
    while pending and not is_reached:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            is_reached = hasattr(node, "variable") and node.variable in trained
            pending += [following for following, _ in node.next_functions]
    if is_reached:
        raise Error(
            f"{description} is a parameter of the optimizer, or was computed from one outside the step, so its gradient "
            "would be lost; keep the parameter in the module and compute with it in `forward`, or `detach()` the tensor"
        )
