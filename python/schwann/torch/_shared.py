"""Lends the memory of PyTorch's tensors to compiled steps."""

import zlib

import numpy as np
import torch

from schwann._native import Error
from schwann.torch._segment import to_array

# Checksumming this many bytes in each step costs less than a step's other overhead.
MAX_CHECKSUM_BYTES = 1 << 16
# What kernels need the address of a CUDA tensor to be a multiple of (`CudaTensor::ALIGNMENT`).
CUDA_ALIGNMENT = 16


class Fingerprint:
    """Tells whether a tensor has been edited, even through `.data`, which PyTorch does not count."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._version = tensor._version
        self._checksum = checksum_of(tensor)

    def is_edited(self, reads_all: bool = False) -> bool:
        """Whether the tensor has changed. Unless it `reads_all`, it can miss a write through an earlier NumPy array."""
        if self.tensor._version != self._version:
            return True
        if not reads_all and torch._C._is_cow_tensor(self.tensor):
            return False
        if checksum_of(self.tensor) != self._checksum:
            return True
        if not reads_all:
            mark_copy_on_write(self.tensor)
        return False


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Makes the memory of `tensor` copy-on-write, which lasts until something asks to write to it.

    The lazy clone is dropped at once, so nothing is ever copied.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        # Only memory that PyTorch has allocated can be marked, and not that of a mapped file.
        if tensor.nbytes > MAX_CHECKSUM_BYTES:
            tensor.data = tensor.detach().clone()
            torch._lazy_clone(tensor.detach())


def checksum_of(tensor: torch.Tensor) -> int:
    # An expanded axis repeats its first entry.
    distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return zlib.crc32(np.ascontiguousarray(to_array(distinct)).view(np.uint8).data)


def changed_too_early(name: str, moment: str | None = None) -> Error:
    described = f"the optimizer's `{moment}` of `{name}`" if moment else f"`{name}`"
    return Error(f"{described} was changed while the trainer had a newer one; call `sync()` before changing it")


class LentTensor:
    """A tensor whose memory the steps work in. If its type or layout does not suit them, they work in a copy."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        self.tensor = tensor
        self.memory = tensor.detach().to(dtype).contiguous()
        if self.memory.is_cuda and self.memory.data_ptr() % CUDA_ALIGNMENT:
            self.memory = self.memory.clone()
        self.is_copy = self.memory.data_ptr() != tensor.data_ptr()
        self.is_ahead = False
        """Whether steps have changed the memory since it was written back."""
        self._address = tensor.data_ptr()
        self.remember()

    def remember(self) -> None:
        self._fingerprint = Fingerprint(self.tensor) if self.is_copy else None

    def is_edited(self) -> bool:
        return self._fingerprint is not None and self._fingerprint.is_edited()

    def is_edited_too_early(self) -> bool:
        return self.is_ahead and self.is_edited()

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Whether the memory still stands for `tensor`."""
        return tensor is self.tensor and not self.is_edited() and (self.is_copy or tensor.data_ptr() == self._address)

    def write_back(self) -> None:
        if self.is_copy:
            self.tensor.detach().copy_(self.memory)
        self.is_ahead = False
        self.remember()


class MirroredTensor(LentTensor):
    """A lent tensor that is written back after every step, so that any difference from the copy is an edit."""

    def remember(self) -> None:
        """No fingerprint is needed, since edits show against the copy."""

    def is_edited(self) -> bool:
        return self.is_copy and not torch.equal(self.tensor, self.memory.to(self.tensor.dtype))
