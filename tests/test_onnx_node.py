"""All of ONNX's node tests: each passes, with ONNX's tolerances, or is refused with a `schwann.Error`.

As a script, it lists the wrong answers and the refusals, of all cases or of those whose names hold one of the words:

    python tests/test_onnx_node.py [WORD...]

`onnx_node_passing.txt` names the cases that pass. With `--record`, the script writes that file again.
"""

import os
import pickle
import re
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import schwann

CASES = 2228
PASSING = Path(__file__).with_name("onnx_node_passing.txt")

# Patterns for the cases whose values may differ, though not their types or shapes. They do not count as passed.
EXCUSED = [
    # The expected values are random.
    r"bernoulli.*",
    r"training_dropout(_default)?(_mask)?",
    # It counts what ceil_mode adds beyond the pads; PyTorch and ONNX Runtime do not.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # The expanded graph rounds the result to zero, in ONNX's reference evaluator and ONNX Runtime too.
    r"logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?",
    # It expects 1.9e-7, the rounding error of its own transform, where the exact result is zero.
    r"dft_inverse(_opset19)?",
]


def is_excused(name):
    return any(re.fullmatch(f"test_{pattern}", name) for pattern in EXCUSED)


class WrongValues(AssertionError):
    """An output has the right type and shape, but not the right elements."""


def load_cases():
    """onnx ships no data, only the code that computes it. That is slow, so the cases are kept between runs."""
    versions = "-".join(module.__version__ for module in [onnx, np, ml_dtypes])
    cache = Path(__file__).parent / "__pycache__" / f"onnx-{versions}.pickle"
    if cache.exists():
        return pickle.loads(cache.read_bytes())
    from onnx.backend.test.case.node import collect_testcases

    # Some cases overflow on purpose.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    cache.parent.mkdir(exist_ok=True)
    partial = cache.with_suffix(f".{os.getpid()}")
    partial.write_bytes(pickle.dumps(cases))
    partial.replace(cache)
    return cases


def plain(value):
    """An array, a list of arrays, or None."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def assert_similar(output, expected, case):
    """ONNX's comparison, which itself overlooks missing items of a sequence and cannot take None."""
    assert type(output) is type(expected), f"{type(output).__name__}, not {type(expected).__name__}"
    if isinstance(expected, list):
        assert len(output) == len(expected), f"{len(output)} items, not {len(expected)}"
        for item, expected_item in zip(output, expected, strict=True):
            assert_similar(item, expected_item, case)
    elif expected is not None:
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in [output, expected])
        assert found == wanted, f"{found}, not {wanted}"
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        if expected.dtype.type.__module__ == "ml_dtypes":
            output, expected = output.astype(np.float32), expected.astype(np.float32)
        try:
            np.testing.assert_allclose(output, expected, rtol=rtol, atol=case.atol)
        except AssertionError as error:
            raise WrongValues(error) from None


@dataclass
class Results:
    passed: list[str] = field(default_factory=list)
    # These map the name of a case to a message.
    refused: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)
    excused: dict[str, str] = field(default_factory=dict)

    def add(self, case):
        try:
            model = schwann.onnx_backend.prepare(case.model, threads=1)
            for inputs, expected in case.data_sets:
                assert_similar(list(model.run(plain(inputs))), plain(expected), case)
        except schwann.Error as error:
            (self.wrong if "has a bug" in str(error) else self.refused)[case.name] = str(error)
        except AssertionError as error:
            may_differ = is_excused(case.name) and isinstance(error, WrongValues)
            (self.excused if may_differ else self.wrong)[case.name] = str(error)
        else:
            self.passed.append(case.name)

    def __str__(self):
        return ", ".join(f"{len(names)} {outcome}" for outcome, names in vars(self).items())


def run(cases):
    results = Results()
    for case in cases:
        results.add(case)
    return results


@pytest.fixture(scope="module")
def results():
    cases = load_cases()
    assert len(cases) == CASES
    return run(cases)


def test_no_answer_is_wrong(results):
    assert results.wrong == {}


def test_the_recorded_cases_pass(results, capsys):
    with capsys.disabled():
        print(f"\nONNX node tests: {results}")
    lost = set(PASSING.read_text().split()) - set(results.passed)
    reasons = results.refused | results.wrong | results.excused
    assert {name: reasons.get(name, "there is no such case") for name in sorted(lost)} == {}


def test_each_passing_case_is_recorded(results):
    # An excused case may pass by chance.
    gained = {name for name in results.passed if not is_excused(name)} - set(PASSING.read_text().split())
    assert sorted(gained) == [], "run `python tests/test_onnx_node.py --record`"


def causes(refusal):
    """Its message without names and numbers, or each of the operators that it lists."""
    operators = re.findall(r"\n  (\w+) \(domain ([^,]+)", refusal)
    general = re.sub(r"(?<![A-Za-z\d])\d+", "N", re.sub(r"`[^`]*`", "_", refusal))
    return [f"no operator {name} in {domain}" for name, domain in operators] or [general]


def record():
    results = run(load_cases())
    PASSING.write_text("".join(f"{name}\n" for name in sorted(results.passed)))
    print(results)
    return 1 if results.wrong else 0


def main(words):
    if words == ["--record"]:
        return record()
    results = run(case for case in load_cases() if not words or any(word in case.name for word in words))
    groups = defaultdict(list)
    for name, refusal in results.refused.items():
        for cause in causes(refusal):
            groups[cause].append(name)
    for cause, names in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        print(f"{len(names):4} {cause}\n       {' '.join(names if words else names[:3])}")
    for name, message in results.wrong.items():
        print(f"WRONG {name}: {' '.join(message.split())[:300]}")
    if words and results.excused:
        print(f"excused: {' '.join(results.excused)}")
    print(results)
    return 1 if results.wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
