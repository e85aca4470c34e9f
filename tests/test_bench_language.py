"""`schwann bench` on a language model."""

import csv
from pathlib import Path

import pytest

import commands
import schwann
from chat_model import CONTEXT, FOLDER


def test_each_context_and_number_of_clients_is_measured():
    sweep = {"context": [8, 100], "clients": [1, 3]}
    report = schwann.bench(FOLDER, sweep=sweep, runs=2, max_tokens=5, threads=1, cost_per_hour=3.6)
    settings = [(result["context"], result["clients"]) for result in report["results"]]
    assert settings == [(8, 1), (8, 3), (100, 1), (100, 3)]
    for result in report["results"]:
        assert (result["requests"], result["output_tokens"]) == (2 * result["clients"], 10 * result["clients"])
        assert 0 < result["first_token_p50_seconds"] <= result["first_token_p99_seconds"]
        assert result["prefill_tokens_per_second"] * result["first_token_p50_seconds"] == pytest.approx(
            result["context"]
        )
        assert result["decode_tokens_per_second"] > 0
        assert result["cost_per_million"] * result["output_tokens_per_second"] == pytest.approx(1000)


def test_a_context_that_does_not_fit_is_skipped_and_a_full_one_has_no_decode():
    sweep = f"context=4,{CONTEXT},{CONTEXT + 1}"
    result = commands.execute("bench", FOLDER, "--sweep", sweep, "--runs", 1, "-o", "results.csv")
    assert result.returncode == 0 and "first token p50" in result.stdout
    assert f"skipped context={CONTEXT + 1}: the prompt has" in result.stderr
    short, full = csv.DictReader(Path("results.csv").read_text().splitlines())
    assert (short["output_tokens"], full["output_tokens"], full["decode_tokens_per_second"]) == ("64", "1", "")


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (FOLDER, ["--sweep", "batch=2"], "no `batch` to sweep; choose among threads, context, clients"),
        (FOLDER, ["--max-latency", 1], "not for language models"),
        (FOLDER, ["--sweep", f"context={10**15}"], "at most"),
        ("perceptron.onnx", ["--sweep", "clients=2"], "no `clients` to sweep"),
        ("perceptron.onnx", ["--max-tokens", 2], "for language models"),
    ],
)
def test_options_for_the_other_kind_of_model_are_wrong_usage(perceptron, model, arguments, words):
    result = commands.execute("bench", model, *arguments)
    assert result.returncode == 2 and words in result.stderr
