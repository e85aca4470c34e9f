"""`schwann bench` and `schwann calc`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import commands
import miniatures
import models
import schwann
from models import random

CHECKPOINTS = sorted(path.parent for path in (Path(__file__).parent / "checkpoints").glob("*/config.json"))
# transformers saves it as tied, and only its weights tell otherwise.
CHECKPOINTS = [folder for folder in CHECKPOINTS if folder.name != "flan-t5"]


def test_a_sweep_tries_each_combination_and_names_the_best(perceptron):
    sweep = {"precision": ["f32", "int8"], "batch": [1, 16], "workers": [2], "replicas": [1, 5000]}
    report = schwann.bench(perceptron, sweep=sweep, runs=9, threads=1, cost_per_hour=3.6, output="results.csv")
    rows = report["results"]
    assert [(row["precision"][:3], row["batch"]) for row in rows] == [("f32", 1), ("f32", 16), ("int", 1), ("int", 16)]
    assert len(report["failures"]) == 4 and "replicas=5000" in report["failures"][0]
    for row in rows:
        assert (row["runs"], row["workers"], row["threads"]) == (9, 2, 1)
        latencies = [row[f"p{percent}_seconds"] for percent in [0, 50, 90, 95, 99, 100]]
        assert latencies == sorted(latencies) and min(row["compile_seconds"], row["load_seconds"], latencies[0]) > 0
        assert row["cost_per_million"] * row["inferences_per_second"] == pytest.approx(1000)
        assert row["gflops"] * 1e9 / row["inferences_per_second"] == pytest.approx(2 * 48 * (48 + 21))
    assert report["best"] == np.argmax([row["inferences_per_second"] for row in rows])
    with open("results.csv", newline="") as file:
        assert [float(row["p99_seconds"]) for row in csv.DictReader(file)] == [row["p99_seconds"] for row in rows]


def test_samples_are_no_longer_than_the_model_can_take():
    report = schwann.bench(miniatures.FOLDER / "bert", runs=1)
    assert [given["shape"] for given in report["inputs"]] == [[1, 48]] * 3


def test_a_latency_limit_may_leave_no_setting(perceptron, inputs):
    assert schwann.bench(perceptron, inputs, runs=1, max_latency=1e-9)["best"] is None
    text = commands.succeeds("bench", perceptron, "--runs", 1, "--sweep", "batch=1,2", "--max-latency", 1000)
    assert "The best with a p99 within 1000.00 s: precision f32" in text


def test_classes_are_scored_as_scikit_learn_does(perceptron):
    x = random(300, models.WIDTH)
    scores = models.reference(perceptron, {"x": x})["scores"]
    labels = (np.log(scores) + random(300, 21, seed=1) / 2).argmax(1)
    [row] = schwann.bench(perceptron, data={"x": x, "labels": labels}, top_k=3, dim={"batch": (1, 7)}, runs=1)[
        "results"
    ]
    means = metrics.precision_recall_fscore_support(labels, scores.argmax(1), average="macro", zero_division=0)
    tops = {f"top_{k}": metrics.top_k_accuracy_score(labels, scores, k=k, labels=range(21)) for k in [1, 3]}
    assert row["accuracy"] == pytest.approx(dict(zip(["precision", "recall", "f1"], means, strict=False)) | tops)


def test_data_need_not_fill_the_last_batch(perceptron):
    data = {"x": random(10, models.WIDTH), "labels": random(10, 21)}
    whole, parts = (schwann.bench(perceptron, data=data, dim={"batch": size}, runs=1) for size in [10, 4])
    assert parts["results"][0]["accuracy"] == pytest.approx(whole["results"][0]["accuracy"])


def test_numbers_are_scored_as_scikit_learn_does(perceptron, inputs, expected):
    truth = random(5, models.WIDTH, seed=3)
    [row] = schwann.bench(perceptron, data=inputs | {"y": truth}, labels="y", prediction="hidden", runs=1)["results"]
    pair = truth, expected["hidden"]
    assert row["accuracy"] == pytest.approx(
        {"mae": metrics.mean_absolute_error(*pair), "mse": metrics.mean_squared_error(*pair)}
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": {"x": random(2, 48)}}, "no array `labels`"),
        ({"data": {"x": random(2, 48), "labels": np.arange(3)}}, "a row for each of the 3 labels"),
        ({"data": {"x": random(2, 48), "labels": np.array([1, 21])}}, "label 21"),
        ({"data": {"x": random(2, 48), "labels": np.ones(2)}}, "give classes as integers"),
        ({"sweep": {"colour": [1]}}, "one of threads"),
        ({"sweep": {"batch": 8}}, "must be a list"),
        ({"sweep": ["batch"]}, "must be a dict"),
        ({"inputs": [random(2, 48)]}, "must be a dict or a path"),
        ({"sweep": {"replicas": [4000, 5000]}}, "no setting could run"),
        ({"output": "results.txt"}, r"\.csv or \.json"),
        ({"output": "missing/results.csv", "sweep": {"replicas": [4000, 5000]}}, "cannot write `missing/results.csv`"),
    ],
)
def test_what_cannot_be_measured_is_refused(perceptron, options, words):
    with pytest.raises(schwann.Error, match=words):
        schwann.bench(perceptron, runs=1, **options)


def test_a_model_that_is_loaded_is_refused(perceptron):
    with pytest.raises(schwann.Error, match="a path or a hub id"):
        schwann.bench(schwann.compile(perceptron))


def test_calc_takes_only_the_configuration_of_a_language_model(perceptron):
    assert "is no configuration" in commands.execute("calc", perceptron).stderr
    Path("config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "which is an encoder" in commands.fails("calc", ".")


def test_matmul_gives_the_rates_of_the_machine():
    report = commands.report("bench", "--matmul", 64, "--runs", 3)
    [row] = report["results"]
    assert row["gflops"] * 1e9 / row["inferences_per_second"] == pytest.approx(4 * 2 * 64 * 64) and row["batch"] == 64
    assert report["peak_gflops"] > 0 and report["bandwidth_gb_per_second"] > 0


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_configuration_alone_gives_the_sizes_of_the_model(folder):
    report = commands.report("calc", shutil.copy(folder / "config.json", "."), "--bandwidth", 10, "--gflops", 100)
    assert report["parameters"] == commands.report("inspect", folder)["parameters"]


def test_the_cache_and_the_speed_follow_from_the_configuration():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | sizes | heads))
    machine = ["--bandwidth", 100, "--gflops", 4000, "--memory", "12GB"]
    report = commands.report("calc", ".", "--weights", "f32,int8", "--batch-size", "1,64", "--length", 100, *machine)
    # That of Llama 3 8B.
    assert report["parameters"] == 8_030_261_248
    rows = {(row["weights"], row["batch"]): row for row in report["rows"]}
    assert [rows[key]["cache_bytes"] / 112 for key in [("f32", 1), ("int8", 64)]] == [
        32 * 2 * 1024 * size for size in [4, 128]
    ]
    assert [rows[weights, 1]["weight_bytes"] / 8.03e9 for weights in ["f32", "int8"]] == pytest.approx(
        [2, 8.125 / 8], abs=0.03
    )
    assert all(
        row["total_bytes"] == sum(row[f"{part}_bytes"] for part in ["weight", "cache", "other"])
        for row in rows.values()
    )
    assert [(row["fits"], row["limit"]) for row in rows.values()][::3] == [(False, "bandwidth"), (True, "arithmetic")]
    assert 100 / 8.3 / 2 < rows["int8", 1]["tokens_per_second"] < 100 / 7.5
    assert commands.execute("calc", ".", "--length", 8193).returncode == 2
