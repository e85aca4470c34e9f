"""Narrow arithmetic, small weights, and the error that is measured of them."""

import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import commands
import models
import schwann
from models import random, tensor

EXPORTED = Path(__file__).with_name("exported")
WIDTH = 128
ERRORS = {"auto": 1e-3, "int16": 1e-3, "fp16": 2e-3, "tf32": 2e-3, "bf16": 2e-2, "int8": 5e-2, "fp8_e4m3": 0.15}


def distance(actual, expected):
    return max(np.linalg.norm(actual[name] - right) / np.linalg.norm(right) for name, right in expected.items())


def rows(seed, count=6):
    return {"x": random(count, WIDTH, seed=seed)}


@pytest.fixture
def wide():
    return models.perceptron(Path("wide.onnx"), width=WIDTH)


@pytest.fixture
def branches():
    """The sum of four products. That with `loud` makes nearly all of the result, and so of the error."""
    gains = {"quiet": 0.01, "loud": 1, "faint": 0.01, "soft": 0.01}
    nodes = [helper.make_node("MatMul", ["x", name], [f"{name}.y"]) for name in gains]
    nodes.append(helper.make_node("Sum", [f"{name}.y" for name in gains], ["y"]))
    weights = {name: gain * random(WIDTH, WIDTH, seed=seed) for seed, (name, gain) in enumerate(gains.items())}
    shape = ["batch", WIDTH]
    return models.save(Path("branches.onnx"), nodes, [tensor("x", shape)], [tensor("y", shape)], weights)


@pytest.fixture
def samples():
    Path("samples").mkdir()
    for seed in range(4):
        np.savez(f"samples/{seed}.npz", **rows(seed))
    Path("samples/._0.npz").write_bytes(b"left by macOS")
    Path("samples/notes.txt").write_text("not a sample")
    return Path("samples")


def test_nothing_is_rounded_unless_it_is_asked_for(wide):
    model = schwann.compile(wide)
    assert (model.precision["auto_cast_type"], model.precision["notes"]) == ("f32", [])
    assert distance(model.run(rows(0)), models.reference(wide, rows(0))) < 1e-6


@pytest.mark.parametrize("kind", ERRORS)
def test_each_type_rounds_and_is_stored(wide, kind):
    model = schwann.compile(wide, auto_cast="matmult", auto_cast_type=kind)
    if "auto keeps to that" in model.precision["notes"][0]:
        pytest.skip("this CPU has nothing faster than f32")
    assert 1e-5 < distance(model.run(rows(0)), models.reference(wide, rows(0))) < ERRORS[kind]
    assert any("unmeasured" in note for note in model.precision["notes"])
    model.save("model.schwann")
    assert distance(schwann.load("model.schwann").run(rows(0)), model.run(rows(0))) == 0
    exact = schwann.compile("model.schwann", auto_cast="none")
    assert distance(exact.run(rows(0)), schwann.compile(wide).run(rows(0))) == 0


@pytest.mark.parametrize("weights", [[], ["b"]])
def test_fp8_rounds_as_pytorch_does(weights):
    torch = pytest.importorskip("torch")

    def rounded(values, axis):
        values = torch.from_numpy(values)
        scales = values.abs().amax(axis, keepdim=True) / 448
        return (values / scales).to(torch.float8_e4m3fn).double() * scales

    # The fifth powers reach down into the subnormals.
    inputs = {"a": random(40, 96) ** 5, "b": random(96, 32, seed=1) ** 5}
    path, fed = models.single("MatMul", inputs, weights)
    [product] = schwann.compile(path, auto_cast="all", auto_cast_type="fp8_e4m3").run(fed).values()
    expected = (rounded(inputs["a"], 1) @ rounded(inputs["b"], 0)).numpy()
    assert distance({"y": product}, {"y": expected}) < 1e-6


def test_only_all_rounds_a_product_of_two_inputs():
    path, inputs = models.single("MatMul", {"a": random(5, 64), "b": random(64, 32, seed=1)})
    errors = [
        distance(schwann.compile(path, auto_cast=s, auto_cast_type="int16").run(inputs), models.reference(path, inputs))
        for s in ["matmult", "all"]
    ]
    assert errors[0] < 1e-6 and 1e-5 < errors[1] < 1e-3


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_masks_stay_finite_and_rows_keep_to_themselves(name, kind):
    model = schwann.compile(EXPORTED / f"{name}.onnx", auto_cast="all", auto_cast_type=kind)
    inputs = {port.name: np.random.default_rng(0).integers(0, 2, (3, 9)) for port in model.inputs}
    inputs["attention_mask"] = np.array([[1] * 5 + [0] * 4, [0] * 9, [1] * 9])
    together = model.run(inputs)
    assert distance(together, models.reference(EXPORTED / f"{name}.onnx", inputs)) < ERRORS[kind]
    alone = model.run({name: values[:1, :5] for name, values in inputs.items()})["y"][0]
    np.testing.assert_allclose(alone, together["y"][0, : len(alone)], atol=1e-5)


@pytest.mark.parametrize("kind", ERRORS)
def test_positions_and_angles_are_not_rounded(kind):
    inputs = {"positions": np.arange(250, 260, dtype=np.float32)[:, None], "rates": np.ones((1, 64), np.float32)}
    path, fed = models.single("MatMul", inputs, ["rates"])
    angles = schwann.compile(path, auto_cast="all", auto_cast_type=kind, weights="int4").run(fed)["y"]
    assert (angles == inputs["positions"]).all()


def test_scores_beside_boxes_survive_int8():
    weights = random(WIDTH, 32) * np.array([640] * 4 + [1] * 28, np.float32)
    path, fed = models.single("MatMul", {"x": rows(1)["x"], "w": weights}, ["w"])
    actual = schwann.compile(path, auto_cast_type="int8", weights="int8").run(fed)["y"]
    assert distance({"y": actual[:, 4:]}, {"y": models.reference(path, fed)["y"][:, 4:]}) < 0.02


@pytest.mark.parametrize(("form", "error", "share"), [("bf16", 4e-3, 0.53), ("int8", 1e-2, 0.3), ("int4", 0.1, 0.17)])
@pytest.mark.parametrize("scope", ["none", "matmult"])
def test_small_weights_make_a_small_file(branches, scope, form, error, share):
    model = schwann.compile(branches, weights=form, auto_cast=scope)
    assert distance(model.run(rows(9)), models.reference(branches, rows(9))) < error
    model.save("small.schwann")
    assert Path("small.schwann").stat().st_size < share * branches.stat().st_size + 8192
    assert distance(schwann.load("small.schwann").run(rows(9)), model.run(rows(9))) == 0
    for options in [{"weights": "f32"}, {"samples": [rows(0)]}]:
        with pytest.raises(schwann.Error, match=f"only as {form}; compile the source"):
            schwann.compile("small.schwann", **options)


@pytest.mark.parametrize("spelling", ["batched", "transposed", "einsum", "vector"])
def test_blocks_run_along_the_sums_however_a_weight_is_written(spelling):
    x, weights = rows(1)["x"], random(WIDTH, 64) * np.array([100] + [1] * 63, np.float32)
    op, inputs, attributes = {
        "batched": ("MatMul", {"x": x, "w": weights[None]}, {}),
        "transposed": ("Gemm", {"x": x, "w": weights.T.copy()}, {"transB": 1}),
        "einsum": ("Einsum", {"x": x, "w": weights.reshape(WIDTH, 4, 16)}, {"equation": "bk,khd->bhd"}),
        "vector": ("MatMul", {"w": weights.T.copy(), "x": x[0]}, {}),
    }[spelling]
    path, fed = models.single(op, inputs, ["w"], **attributes)
    outputs = [schwann.compile(path, weights="int8").run(fed), models.reference(path, fed)]
    assert 1e-4 < distance(*({"y": output["y"].reshape(-1, 64)[:, 1:]} for output in outputs)) < 0.01


def test_a_table_of_positions_is_not_rounded():
    table = np.arange(8192, dtype=np.float32).reshape(128, 64)
    path, fed = models.single("Gather", {"table": table, "at": np.array([4, 127])}, ["table"])
    model = schwann.compile(path, weights="int8", auto_cast="matmult")
    assert (model.run(fed)["y"] == table[[4, 127]]).all()
    assert all(any(part in note for note in model.precision["notes"]) for part in ["no weight", "every matmul"])


def test_a_layer_that_the_samples_do_not_reach_stays_f32():
    nodes = [
        helper.make_node("MatMul", ["x", "tried"], ["a"]),
        helper.make_node("MatMul", ["z", "untried"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["y"]),
    ]
    weights, shape = {"tried": random(WIDTH, WIDTH), "untried": random(WIDTH, WIDTH)}, ["batch", WIDTH]
    path = models.save(Path("m.onnx"), nodes, [tensor("x", shape), tensor("z", shape)], [tensor("y", shape)], weights)
    model = schwann.compile(path, auto_cast_type="int8", max_error=0.1, samples=[rows(1) | {"z": 0 * rows(1)["x"]}])
    assert model.precision["wider_layers"] == {"untried": "f32"}
    with pytest.raises(schwann.Error, match="only zeros"):
        schwann.compile(path, max_error=0.1, samples=[dict.fromkeys("xz", 0 * rows(1)["x"])])


def test_random_answers_cannot_be_measured():
    path, fed = models.single("RandomNormalLike", rows(0))
    with pytest.raises(schwann.Error, match="random numbers"):
        schwann.compile(path, auto_cast="matmult", samples=[fed])


def test_samples_give_the_error_the_agreement_and_the_worst_layer(branches, wide):
    given = [rows(seed) for seed in range(5)]
    model = schwann.compile(branches, auto_cast_type="int8", samples=given)
    measured = model.precision["accuracy"]
    worst = max(distance(model.run(inputs), models.reference(branches, inputs)) for inputs in given)
    assert (measured["samples"], measured["error"]) == (5, pytest.approx(worst, rel=1e-3))
    assert measured["worst_layers"][0]["layer"] == "loud" and measured["speedup"] > 0
    assert schwann.compile(wide, auto_cast="matmult", samples=given).precision["accuracy"]["top1_agreement"] == 1


@pytest.mark.parametrize(
    ("kind", "budget", "wider"),
    [("int8", 0.1, {}), ("int8", 1e-3, {"loud": "int16"}), ("bf16", 1e-3, {"loud": "f32"})],
)
def test_a_budget_keeps_the_sensitive_layer_wider_and_holds_on_other_inputs(branches, samples, kind, budget, wider):
    model = schwann.compile(branches, auto_cast_type=kind, samples=samples, max_error=budget)
    assert model.precision["wider_layers"] == wider
    for seed in range(100, 120):
        assert distance(model.run(rows(seed)), models.reference(branches, rows(seed))) < budget


def test_a_budget_that_nothing_narrow_meets_leaves_f32_or_fails(branches, samples):
    assert schwann.compile(branches, samples=samples, max_error=1e-9).precision["accuracy"]["error"] == 0
    with pytest.raises(schwann.Error, match="weights in int4 alone give an error of"):
        schwann.compile(branches, weights="int4", samples=samples, max_error=1e-3)


def test_the_command_line_reports_and_stores_what_it_measured(branches, samples):
    narrow = ["compile", branches, "--auto-cast-type", "int8"]
    assert "note: the error is unmeasured" in commands.execute(*narrow).stderr
    report = commands.execute(*narrow, "--samples", samples, "--max-error", 1e-3).stderr
    for text in [report, commands.succeeds("inspect", "branches.schwann")]:
        assert all(
            part in text for part in ["1 layer in int16", "worst of 4 samples", "loud (kept in int16)", "speed-up"]
        )
    assert "unmeasured" not in report
    assert commands.report("inspect", "branches.schwann", "--auto-cast-type", "bf16")["precision"]["accuracy"] is None
    for command, parts in [("bench", "results"), ("profile", "sections")]:
        assert commands.report(command, "branches.schwann", "--runs", 1)[parts][0]["precision"].startswith("int8")


def test_another_cpu_is_told_what_is_slow_there_and_where_the_error_was_measured(branches, samples, monkeypatch):
    monkeypatch.setenv("SCHWANN_ISA", "portable")
    model = schwann.compile(branches, auto_cast_type="fp16", samples=samples)
    assert model.precision["notes"] == ["on portable, fp16 is no faster than f32"]
    model.save("model.schwann")
    monkeypatch.delenv("SCHWANN_ISA")
    if commands.report("inspect", branches)["isa"] == "portable":
        pytest.skip("this CPU has only the portable kernels")
    assert schwann.load("model.schwann").precision["notes"][-1].endswith("on portable")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"auto_cast": "matmul"}, "choose one of none, matmult, all"),
        ({"auto_cast_type": "f32"}, "choose one of auto, bf16"),
        ({"weights": "int2"}, "choose one of f32, bf16"),
        ({"auto_cast": "none", "auto_cast_type": "int8"}, "has no effect"),
        ({"max_error": 0.1}, "needs samples"),
        ({"max_error": float("nan"), "samples": [rows(0)]}, "above zero"),
        ({"max_error": "small"}, "must be a number"),
        ({"samples": []}, "no samples"),
        ({"samples": rows(0)}, "a list of mappings"),
        ({"samples": "nowhere"}, "cannot read the samples in `nowhere`"),
        ({"samples": "."}, "holds no samples"),
        ({"samples": [rows(0), {"z": random(1)}]}, "sample 1 cannot be used: the model has no input `z`"),
    ],
)
def test_wrong_options_name_their_cause(wide, options, cause):
    with pytest.raises(schwann.Error, match=cause):
        schwann.compile(wide, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read as Linux counts it")
def test_a_thousand_samples_take_no_more_memory_than_ten(wide):
    # Kept, their inputs and outputs would be 280 MB.
    commands.script(f"""
import numpy, resource, schwann
class Samples:
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, index): return dict(x=numpy.full((256, {WIDTH}), index, numpy.float32))
def peak(count):
    schwann.compile("{wide}", auto_cast="matmult", samples=Samples(count), threads=1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
few, many = peak(10), peak(1000)
assert many < few + 20_000, (few, many)
""")
