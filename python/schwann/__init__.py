"""Compile a machine-learning model once, then run it fast on the hardware you own.

>>> model = schwann.compile("model.onnx", threads=2)
>>> outputs = model.run({"input_ids": ids})
>>> model.save("model.schwann")
"""

from typing import NamedTuple

from schwann._native import Error, Model, __version__, compile, load

__all__ = ["Error", "Model", "TensorInfo", "__version__", "compile", "load"]


class TensorInfo(NamedTuple):
    """An input or an output of a model."""

    name: str
    dtype: str
    """The element type, as NumPy names it."""
    shape: tuple[int | str, ...]
    """Each size as a number, the name of a free axis, or a formula of such names."""
