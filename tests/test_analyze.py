"""`schwann analyze`."""

import json
from pathlib import Path

import numpy as np
from onnx import helper

import commands
import models
from models import tensor


def blocked(path):
    result = commands.execute("analyze", path, "--json")
    assert result.returncode == 1 and result.stderr.startswith("error: ")
    return json.loads(result.stdout)


def test_a_supported_model_has_no_blockers(perceptron):
    report = commands.report("analyze", perceptron)
    assert report["operators"][0] == {"name": "MatMul", "domain": "ai.onnx", "opset": 17, "count": 2, "supported": True}
    assert (report["nodes"], report["supported_percent"], report["blockers"]) == (5, 100, [])
    assert "100.0% (5 of 5 nodes)" in commands.succeeds("analyze", perceptron)
    commands.succeeds("compile", perceptron, "-o", "model.schwann")
    assert commands.report("analyze", "model.schwann")["blockers"] == []


def test_every_unsupported_operator_is_listed_in_subgraphs_too():
    def branch(operator):
        return helper.make_graph([helper.make_node(operator, ["t"], ["u"], name="inner")], "b", [], [tensor("u", [1])])

    nodes = [
        helper.make_node("Foo", ["x"], ["t"], name="outer"),
        helper.make_node("If", ["c"], ["y"], then_branch=branch("Bar"), else_branch=branch("Foo")),
    ]
    path = models.save("model.onnx", nodes, [tensor("x", [1]), tensor("c", [], np.bool_)], [tensor("y", [1])])
    report = blocked(path)
    rows = [(row["name"], row["count"], row["supported"]) for row in report["operators"]]
    assert rows == [("Foo", 2, False), ("Bar", 1, False), ("If", 1, True)]
    assert report["supported_percent"] == 25
    foo, bar = report["blockers"]
    assert "Foo" in foo and "`outer`" in foo and "Bar" in bar and "`inner`" in bar
    assert all(blocker in commands.execute("analyze", path).stdout for blocker in report["blockers"])


def test_any_other_failure_to_import_is_the_blocker():
    nodes = [helper.make_node("Transpose", ["x"], ["y"], name="twisted", perm=[0, 0])]
    report = blocked(models.save("model.onnx", nodes, [tensor("x", [2, 2])], [tensor("y", [2, 2])]))
    [blocker] = report["blockers"]
    assert report["supported_percent"] == 100 and "`twisted`" in blocker


def test_a_file_that_is_no_model_gets_no_report():
    Path("model.onnx").write_text("<html>")
    assert "web page" in commands.fails("analyze", "model.onnx")
