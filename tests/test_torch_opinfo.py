"""PyTorch's own samples of its operators (OpInfo), in other dtypes and layouts, through `torch.compile`.

The test takes a seeded slice. `python tests/test_torch_opinfo.py COUNT [SEED [OPERATOR...]]` tries COUNT samples of every
operator in every dtype, and prints those that are wrong.
"""

import itertools
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import schwann
from schwann.torch._program import OPERATORS

# The relative and the absolute tolerance.
TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-4),
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
}
DTYPES = [*TOLERANCES, torch.int64, torch.int32, torch.uint8, torch.bool]
# Their results are undefined, in part or between equal elements; or they address memory, which the layouts change.
UNDEFINED = ("empty", "new_empty", "as_strided", "resize", "argsort", "sort", "topk", "nn.functional.max_unpool")
SAMPLES_IN_A_GRAPH = 25


def with_gaps(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def transposed(x):
    axes = [*reversed(range(x.ndim))]
    return x.permute(axes).contiguous().permute(axes)


def expanded(x):
    return x[:1].expand_as(x) if x.ndim else x


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


LAYOUTS = [with_gaps, transposed, expanded, channels_last]


class Calls(TorchDispatchMode):
    """Notes whether schwann can be expected to take all operators that are called."""

    known = OPERATORS | set(map(str, torch._decomp.core_aten_decompositions()))
    are_taken = True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)
        # An operator in place is captured as the one that is not.
        self.are_taken &= not is_random and str(operator).replace("_.", ".") in self.known
        return operator(*args, **(kwargs or {}))


@dataclass
class Case:
    label: str
    function: object
    args: tuple
    kwargs: dict
    expected: object


def cases_of(info, dtype, count, rng):
    torch.manual_seed(rng.getrandbits(32))
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype, set_seed=False), 60))
    for sample in rng.sample(samples, min(count, len(samples))):
        layout, given = rng.choice(LAYOUTS), ((sample.input, *sample.args), sample.kwargs)
        try:
            args, kwargs = pytree.tree_map_only(torch.Tensor, layout, given)
            with Calls() as calls:
                info.op(*args, **kwargs)
            expected = info.op(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError):
            # The sample does not bear this layout.
            continue
        if calls.are_taken:
            shapes = pytree.tree_map_only(torch.Tensor, lambda x: f"{[*x.shape]}/{[*x.stride()]}", (args, kwargs))
            yield Case(f"{info.full_name} {dtype} {layout.__name__} {shapes}", info.op, args, kwargs, expected)


def choices(names=()):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        is_defined = not info.name.startswith(UNDEFINED) and not info.has_nondeterministic_output
        # Those of the jiterator need CUDA, and those of dropout set a seed, which cannot be captured.
        can_run = "jiterator" not in info.name and "dropout" not in info.name
        if is_defined and can_run and (not names or info.name in names):
            yield from ((info, dtype) for dtype in DTYPES if info.supports_dtype(dtype, "cpu"))


def run(cases, backend):
    functions = [case.function for case in cases]

    def call_all(arguments):
        return [functions[place](*args, **kwargs) for place, (args, kwargs) in enumerate(arguments)]

    torch.compiler.reset()
    compiled = torch.compile(call_all, backend=backend, fullgraph=True, dynamic=False)
    return compiled([(case.args, case.kwargs) for case in cases])


def is_close(found, expected):
    rtol, atol = TOLERANCES.get(expected.dtype, (0, 0))
    if expected.is_floating_point() and expected.numel():
        # Sums cancel, so an element's error goes with the size of its neighbours.
        atol *= max(1, expected.double().nan_to_num(0, 0, 0).abs().median().item())
    return bool(torch.isclose(found, expected, rtol, atol, equal_nan=True).all())


def in_float64(case):
    def widen(x):
        return x.double() if x.is_floating_point() else x

    args, kwargs = pytree.tree_map_only(torch.Tensor, widen, (case.args, case.kwargs))
    return pytree.tree_leaves(case.function(*args, **kwargs))


def verdict(case, results):
    pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(case.expected), strict=True)
    for place, (found, expected) in enumerate(pairs):
        if not isinstance(expected, torch.Tensor):
            if found != expected:
                return f"wrong value: {found}, not {expected}"
        elif (found.dtype, found.shape) != (expected.dtype, expected.shape):
            return f"wrong type: {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
        # Eager PyTorch rounds 16-bit floats after every step, and so may be further from the truth.
        elif not is_close(found, expected) and not is_close(found, in_float64(case)[place].to(found.dtype)):
            return f"wrong value: {found.flatten()[:8].tolist()}, not {expected.flatten()[:8].tolist()}"
        elif expected.numel() and long_strides(found) != long_strides(expected):
            return f"wrong strides: {found.stride()}, not {expected.stride()}"
    return "right"


def long_strides(x):
    """Those of the axes that have more than one entry. The others differ even between PyTorch's own kernels."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def verdicts(cases):
    """A graph that fails is halved, until the sample at fault is alone."""
    try:
        results = run(cases, "schwann")
    except (RuntimeError, schwann.Error) as error:
        if len(cases) > 1:
            return verdicts(cases[: len(cases) // 2]) + verdicts(cases[len(cases) // 2 :])
        try:
            run(cases, "aot_eager")
        except RuntimeError:
            return ["PyTorch cannot capture it"]
        return [f"error: {str(error)[:300]!r}"]
    return [verdict(case, result) for case, result in zip(cases, results, strict=True)]


def judge(pairs, count, rng):
    cases = (case for info, dtype in pairs for case in cases_of(info, dtype, count, rng))
    while batch := list(itertools.islice(cases, SAMPLES_IN_A_GRAPH)):
        yield from zip([case.label for case in batch], verdicts(batch), strict=True)


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_the_samples_gives_what_eager_gives():
    rng = random.Random(0)
    judged = list(judge(rng.sample(list(choices()), 200), 1, rng))
    assert [pair for pair in judged if pair[1].startswith(("wrong", "error"))] == []
    assert sum(found == "right" for _, found in judged) >= 80


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, seed, *names = [*sys.argv[1:], "0"] if len(sys.argv) == 2 else sys.argv[1:]
    counts = Counter()
    for label, found in judge(choices(names), int(count), random.Random(int(seed))):
        counts[found.split(":")[0]] += 1
        if found != "right":
            print(f"{label}: {found}", flush=True)
    print(dict(counts))
