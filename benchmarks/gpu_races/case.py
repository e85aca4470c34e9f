"""What all cases have in common.

A case has two sides, schwann's and PyTorch's. A side runs the case in one or more ways, such as eager and compiled.
"""

import fcntl
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Protocol

import numpy as np

import turns
from cases import Array

OURS, THEIRS = "schwann", "pytorch"
# schwann's ways: with products in 16 bits, and in true float32.
CAST, FLOAT32 = "schwann", "schwann f32"
# PyTorch's ways. The last is the compiled model without transfers, which is reported and not raced against.
EAGER, COMPILED, RESIDENT = "eager", "compiled", "resident"

TRUTH_FILE = "truth.npy"
# CUDA graphs are recorded in the second call and replayed from the third.
WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Setup:
    device: str
    torch_device: str
    # Holds the ONNX files and checkpoints that schwann reads.
    models: Path
    max_layers: int | None
    is_miniature: bool

    def layers(self, full: int) -> int:
        return min(full, self.max_layers or full)

    def model_folder(self, name: str, write: Callable[[Path], None]) -> Path:
        """Returns a folder that `write` has filled. The first process to ask writes it, and the others wait."""
        size = "miniature" if self.is_miniature else "full"
        folder = self.models / f"{name}-{size}-{self.max_layers or 'all'}-layers"
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = Path(mkdtemp(dir=self.models, prefix=".writing-"))
                turns.in_fresh_process(partial(write, draft))
                draft.rename(folder)
        return folder

    def torch(self) -> Any:
        """Imports PyTorch, seeded and with true float32."""
        import torch

        torch.manual_seed(0)
        # cuDNN would round to tf32 unasked.
        torch.backends.cudnn.allow_tf32 = False
        return torch

    def synchronize(self) -> None:
        import torch

        if self.torch_device != "cpu":
            torch.accelerator.synchronize()

    def release_memory(self) -> None:
        """Returns what PyTorch's allocator has cached, since other processes share the GPU."""
        import torch

        if self.torch_device != "cpu":
            torch.accelerator.empty_cache()


@dataclass(frozen=True)
class Way:
    """One way to run a case, warmed up. Its time is that of `work`, less that of `baseline`, for each of `steps`."""

    work: Callable[[], object]
    errors: dict[str, float]
    baseline: Callable[[], object] | None = None
    steps: int = 1


# Prepares each way. They are called in order, in the side's process.
Ways = dict[str, Callable[[], Way]]


class Case(Protocol):
    @property
    def sides(self) -> tuple[str, ...]: ...

    @property
    def gigabytes(self) -> float:
        """A generous estimate of the GPU memory that one side takes at full size."""

    def ways(self, side: str, setup: Setup) -> Ways: ...


def relative_error(found: Array, truth: Array) -> float:
    return float(np.linalg.norm(found.astype(np.float64) - truth) / np.linalg.norm(truth.astype(np.float64)))


def warmed_up(work: Callable[[], Array]) -> Array:
    for _ in range(WARM_UP_CALLS):
        output = work()
    return output
