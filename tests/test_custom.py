"""Custom operators from C and C++."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import commands
import models
import schwann
from models import random, tensor

EXAMPLE = Path(__file__).parent.parent / "examples/activation"


def one_node(op_type, outputs=("y",), **attributes):
    node = helper.make_node(op_type, ["x"], outputs, "mine", domain="test", **attributes)
    return models.save("model.onnx", [node], [tensor("x", ["n"])], [tensor(name, None) for name in outputs])


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder in which the tutorial has run, and what it printed."""
    folder = tmp_path_factory.mktemp("tutorial")
    result = commands.capture([sys.executable, EXAMPLE / "mlp.py"], cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


def test_the_tutorial_matches_numpy_and_keeps_its_sizes(tutorial):
    signature, difference = tutorial[1].splitlines()
    assert signature == "<schwann.Model (x: float32[batch, 64]) -> (y: float32[batch, 10])>"
    assert float(difference.split()[-1]) < 1e-5


def test_only_the_caller_loads_code(tutorial):
    model, library = (shutil.copy(tutorial[0] / name, name) for name in ["mlp.onnx", "snake.so"])
    np.savez("inputs.npz", x=random(3, 64))
    assert "Snake (domain com.example" in commands.fails("compile", model)
    assert commands.report("analyze", model, "--operators", library)["supported_percent"] == 100
    commands.succeeds("compile", model, "--operators", library)
    assert b"snake.so" not in Path("mlp.schwann").read_bytes()
    for unaided in [model, "mlp.schwann"]:
        assert "Snake" in commands.fails("run", unaided, "--input", "inputs.npz")
    outputs = commands.outputs_of("mlp.schwann", "--operators", library, "--input", "inputs.npz")
    np.testing.assert_equal(outputs, schwann.compile(model, operators=[library]).run({"x": random(3, 64)}))
    steps = commands.report("profile", model, "--operators", library)["sections"][0]["steps"]
    assert [step["nodes"] for step in steps if step["kernel"] == "custom Snake"] == [["activation"]]


@pytest.mark.parametrize("length", [0, 1, 5])
def test_computed_sizes_several_outputs_and_attributes(operators, length):
    table = numpy_helper.from_array(np.ones((20, 20), np.float32))
    path = one_node("Repeat", ["y", "sum"], times=3, a=0.5, b=[1.0, 2.0], c=[10, 20], d="AB", e=table)
    schwann.compile(path, operators=operators).save("model.schwann")
    outputs = schwann.load("model.schwann", operators=operators).run({"x": random(length)})
    np.testing.assert_equal(outputs, {"y": np.tile(random(length), 3), "sum": 3 + 0.5 + 3 + 30 + 65 + 66 + 400})


def test_an_operator_runs_in_a_loop(operators):
    nodes = [
        helper.make_node("Repeat", ["before"], ["after", "sum"], domain="test", times=2),
        helper.make_node("Identity", ["go"], ["go_on"]),
    ]
    inputs = [tensor("round", [], np.int64), tensor("go", [], bool), tensor("before", [None])]
    body = helper.make_graph(nodes, "body", inputs, [tensor("go_on", [], bool), tensor("after", [None])])
    loop = helper.make_node("Loop", ["rounds", "", "x"], ["y"], body=body)
    path = models.save("model.onnx", [loop], [tensor("x", ["n"])], [tensor("y", None)], {"rounds": np.array(3)})
    np.testing.assert_equal(
        schwann.compile(path, operators=operators).run({"x": random(3)})["y"], np.tile(random(3), 8)
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_uses_the_models_threads(operators, threads):
    model = schwann.compile(one_node("Whereabouts", ["thread", "core"]), operators=operators, threads=threads)
    # A worker may come too late for any one run.
    assert any(len(set(model.run({"x": random(100)})["thread"])) == threads for _ in range(100))


@pytest.mark.parametrize(
    ("op_type", "words"),
    [
        ("Repeat", "`mine`.*it needs `times`"),
        ("Refuse", "`mine`: operator `Refuse` failed: it never works"),
        ("Shapeless", "`mine`.*has no valid dtype"),
        ("Fickle", r"`mine`: expected float32\[n\], found float32\[5\]"),
    ],
)
def test_a_failure_names_its_node(operators, op_type, words):
    with pytest.raises(schwann.Error, match=words):
        schwann.compile(one_node(op_type), operators=operators).run({"x": random(4)})


def test_what_is_no_library_of_operators_is_refused(perceptron):
    Path("empty.c").write_text("int nothing;")
    for library, words in [
        ("missing.so", "No such file"),
        (".", "not a regular file"),
        ("empty.c", "cannot load operators from `empty.c`"),
        (schwann.build_operators("empty.c"), "does not define `schwann_operators_v1`"),
    ]:
        with pytest.raises(schwann.Error, match=words):
            schwann.compile(perceptron, operators=library)


def test_a_failed_build_quotes_the_compiler_and_keeps_the_old_library(monkeypatch):
    Path("broken.cpp").write_text("mistake")
    Path("broken.so").write_text("old")
    with pytest.raises(schwann.Error, match=r"broken\.cpp:1.*mistake"):
        schwann.build_operators("broken.cpp")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(schwann.Error, match="no-such-compiler"):
        schwann.build_operators("broken.cpp")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"broken.cpp": "mistake", "broken.so": "old"}


def test_a_rebuilt_library_gives_its_new_code_and_a_missing_symbol_an_error():
    def built(body):
        Path("own.c").write_text(f"""#include <schwann.h>
            const char *elsewhere(void);
            static const char *shape(const SchwannCall *call) {{ call->outputs[0] = call->inputs[0]; return 0; }}
            static const char *compute(const SchwannCall *call) {{ return {body}; }}
            static const SchwannOperator table[2] = {{{{"test", "Own", shape, compute}}}};
            const SchwannOperator *schwann_operators_v1(void) {{ return table; }}""")
        return schwann.compile(one_node("Own"), operators=schwann.build_operators("own.c"))

    for version, model in [(version, built(f'"{version}"')) for version in ["first", "second"]]:
        with pytest.raises(schwann.Error, match=f"failed: {version}"):
            model.run({"x": random(1)})
    with pytest.raises(schwann.Error, match=r"own\.so`: undefined symbol: elsewhere"):
        built("elsewhere()")


def test_an_operator_comes_before_a_function_of_its_name(operators):
    model = onnx.load(one_node("Refuse"))
    body, opsets = [helper.make_node("Neg", ["x"], ["y"])], [helper.make_opsetid("", 17)]
    model.functions.append(helper.make_function("test", "Refuse", ["x"], ["y"], body, opsets))
    assert schwann.compile(model.SerializeToString()).run({"x": np.ones(1, np.float32)})["y"] == -1
    with pytest.raises(schwann.Error, match="it never works"):
        schwann.compile(model.SerializeToString(), operators=operators).run({"x": random(1)})
