"""Lends the memory of PyTorch's tensors to compiled steps."""

import torch


class Shared:
    """A tensor whose memory the steps work in; or in a copy, if that has another type or order."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        self.tensor, self.memory = tensor, tensor.detach().to(dtype).contiguous()
        self.is_copy = self.memory.data_ptr() != tensor.data_ptr()
        self.state = self.state_now()

    def state_now(self) -> tuple[int, int]:
        return self.tensor.data_ptr(), self.tensor._version if self.is_copy else -1

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Whether the memory still stands for `tensor`."""
        return tensor is self.tensor and self.state == self.state_now()

    def write_back(self) -> None:
        if self.is_copy:
            self.tensor.detach().copy_(self.memory)
        self.state = self.state_now()


class Mirrored(Shared):
    """One that is written back after every step. So any difference is a change, even one that PyTorch does not count."""

    def state_now(self) -> tuple[int, int]:
        is_equal = not self.is_copy or torch.equal(self.tensor, self.memory.to(self.tensor.dtype))
        return self.tensor.data_ptr(), is_equal
