"""Compile a machine-learning model once, then run it fast on the hardware you own.

>>> model = schwann.compile("model.onnx", threads=2)
>>> outputs = model.run({"input_ids": ids})
>>> model.save("model.schwann")
>>> schwann.compile("sentence-transformers/all-MiniLM-L6-v2").embed(["A cat sits on the mat."])
>>> schwann.LLM("openai-community/gpt2").generate("Once upon a time", max_tokens=32).text
"""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from schwann._bench import bench
from schwann._generation import Chunk, Completion, Decoding, DraftStats, Logprob
from schwann._native import LLM, Error, Model, Profiler, Stream, Timeout, TruncationWarning, __version__, compile, load
from schwann._nvidia import register_libraries
from schwann._operators import build_operators

__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "Decoding",
    "DraftStats",
    "Error",
    "Logprob",
    "Model",
    "Profiler",
    "Stream",
    "TensorInfo",
    "Timeout",
    "TruncationWarning",
    "__version__",
    "bench",
    "build_operators",
    "compile",
    "load",
]

register_libraries()


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model."""

    name: str
    dtype: str
    """The element type, as NumPy names it."""
    shape: tuple[int | str, ...]
    """Each size as a number, the name of a free axis, or a formula of such names."""
    container: str | None = None
    """`"sequence"` or `"optional"`, if it is not a plain tensor. The type and shape are then those of its contents."""


def __getattr__(name: str) -> ModuleType:
    # Each needs another package, so it is imported only on first use.
    if name in ("onnx_backend", "torch", "jax", "tensorflow"):
        return import_module(f"schwann.{name}")
    raise AttributeError(f"module 'schwann' has no attribute {name!r}")
