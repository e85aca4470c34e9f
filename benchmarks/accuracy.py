"""Measures how far an engine's outputs are from the reference's."""

import math

import numpy as np

from cases import Array
from engines import Outputs


def worst_error(outputs: Outputs, references: Outputs) -> float:
    """The largest error of any output. It is never NaN, which would slip through a comparison with a limit."""
    if len(outputs) != len(references):
        return math.inf
    return max(map(error, outputs, references))


def error(output: Array, reference: Array) -> float:
    """Relative L2 distance for floats, else the mismatch rate. Infinite if the shape or the type is wrong."""
    if output.shape != reference.shape or output.dtype != reference.dtype:
        return math.inf
    if np.issubdtype(reference.dtype, np.floating):
        return relative_distance(output.astype(np.float64), reference.astype(np.float64))
    return int(np.count_nonzero(output != reference)) / max(reference.size, 1)


def relative_distance(output: Array, reference: Array) -> float:
    """Absolute where the reference is zero. Infinities and NaNs must match exactly."""
    finite = np.isfinite(output) & np.isfinite(reference)
    if not np.array_equal(output[~finite], reference[~finite], equal_nan=True):
        return math.inf
    distance = float(np.linalg.norm(output[finite] - reference[finite]))
    return distance / (float(np.linalg.norm(reference[finite])) or 1.0)
