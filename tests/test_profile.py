"""Profiles, in the tools that open them."""

import csv
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import chat_model
import commands
import models
import schwann
from models import random, tensor
from programs import needs

MARKUP, FORMULA = "</script><!--<img src=x onerror=alert(1)>|*a*", '=HYPERLINK("x"),\n1'
ROWS, WIDE = 96, 256


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a profile in every form, and its report."""
    folder = tmp_path_factory.mktemp("profile")
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], MARKUP),
        helper.make_node("MatMul", ["a", "w"], ["b"], FORMULA),
        helper.make_node("Softmax", ["b"], ["y"], "last"),
    ]
    path = models.save(
        folder / "<b>.onnx", nodes, [tensor("x", [ROWS, WIDE])], [tensor("y", None)], {"w": random(WIDE, WIDE)}
    )
    outputs = [f"--output={folder / name}" for name in ["report.html", "trace.json", "steps.csv", "board"]]
    [section] = commands.report("profile", path, "--threads", 2, "--runs", 4, *outputs)["sections"]
    return folder, section


def test_a_step_has_its_work_and_its_distance_from_the_roofline(saved):
    section = saved[1]
    first, second, last = section["steps"]
    assert (section["runs"], section["threads"], first["nodes"], second["nodes"]) == (4, 2, [MARKUP], [FORMULA])
    assert (first["flops"], first["bytes"]) == (2 * ROWS * WIDE * WIDE, 4 * WIDE * (2 * ROWS + WIDE))
    assert (last["flops"], last["bytes"]) == (0, 2 * 4 * ROWS * WIDE)
    least = max(first["flops"] / section["peak_gflops"], first["bytes"] / section["bandwidth_gb_per_second"]) / 1e9
    assert first["share_of_roof"] == pytest.approx(least / first["seconds"])


def assert_tracks_do_not_overlap(trace):
    slices = sorted((event["pid"], event["tid"], event["ts"], event["dur"]) for event in trace if event["ph"] == "X")
    for earlier, later in itertools.pairwise(slices):
        assert earlier[:2] != later[:2] or earlier[2] + earlier[3] <= later[2] + 0.002


def test_the_trace_has_a_track_for_each_thread(saved):
    trace = json.loads((saved[0] / "trace.json").read_text())["traceEvents"]
    assert {"<b>", "runs", "thread 0"} <= {event["args"]["name"] for event in trace if event["ph"] == "M"}
    assert sum(event["name"] == "run" for event in trace) == 4
    assert sum(event["args"].get("nodes") == [MARKUP] for event in trace) >= 4
    assert_tracks_do_not_overlap(trace)


def test_a_formula_stays_text_in_the_table(saved):
    with open(saved[0] / "steps.csv", newline="") as file:
        assert [row["nodes"] for row in csv.DictReader(file)] == [MARKUP, f"'{FORMULA}", "last"]


def test_tensorboard_reads_it(saved):
    board = EventAccumulator(str(saved[0] / "board")).Reload()
    times = [event.value for event in board.Scalars("1. <b>/microseconds")]
    np.testing.assert_allclose(times, [step["seconds"] * 1e6 for step in saved[1]["steps"]], rtol=1e-6)
    [table] = board.Tensors("1. <b>/steps")[0].tensor_proto.string_val
    assert board.SummaryMetadata("1. <b>/steps").plugin_data.plugin_name == "text"
    assert b"<" not in table and [line.count(b"|") for line in table.splitlines()] == [7] * 5


@needs("chromium")
def test_the_page_draws_sorts_and_filters_and_names_stay_text(saved):
    with sync_playwright() as tools, tools.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page, happened = browser.new_page(), []
        for event in ["pageerror", "dialog", "console", "request"]:
            page.on(event, lambda what: happened.append(what))
        page.goto((saved[0] / "report.html").as_uri())

        def column(number):
            return page.locator(f"tbody tr:visible td:nth-child({number})").all_text_contents()

        assert page.text_content("h1") == "<b>" and page.locator("img").count() == 0
        assert column(1) == [
            str(index) for index in np.argsort([-step["seconds"] for step in saved[1]["steps"]], kind="stable")
        ]
        page.click("th >> text=step")
        assert column(10) == [MARKUP, FORMULA, "last"]
        page.click("th >> text=step")
        assert column(1) == ["2", "1", "0"]
        assert [page.locator(shapes).count() for shapes in ["#roofline circle", "#memory rect"]] == [2, 2]
        page.locator("#memory rect").last.click()
        assert page.text_content("tr.chosen td:last-child") == FORMULA
        before = page.locator("#timeline text").all_text_contents()
        page.hover("#timeline")
        page.mouse.wheel(0, -1000)
        page.wait_for_function(
            "old => String([...document.querySelectorAll('#timeline text')].map(t => t.textContent)) != String(old)",
            arg=before,
        )
        page.fill("input", "SOFTMAX")
        assert column(1) == ["2"] and len(happened) == 1, "only the page itself is asked for"


def test_a_language_model_has_a_prefill_and_a_decode():
    report = commands.report("profile", chat_model.FOLDER, "--prompt-tokens", 20, "--runs", 5)
    prefill, decode = report["sections"]
    assert [(section["phase"], section["runs"]) for section in [prefill, decode]] == [("prefill", 1), ("decode", 5)]
    assert prefill["total"]["flops"] > 5 * decode["total"]["flops"]
    assert any("self_attn" in node for step in decode["steps"] for node in step["nodes"])
    assert {"chat, prefill", "chat, decode"} <= set(commands.succeeds("profile", chat_model.FOLDER).splitlines())


def test_a_block_records_all_threads_and_models_and_nothing_else(perceptron, inputs, llm):
    model = schwann.compile(perceptron)
    model.run(inputs)
    with schwann.Profiler() as profiler:
        with pytest.raises(schwann.Error, match="only after"):
            profiler.save("early.html")
        schwann.compile(perceptron, auto_cast_type="int8", samples=[inputs], cache=False)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(model.run, [inputs] * 200))
        llm.generate([1, 2, 3, 4, 5], max_tokens=3, ignore_eos=True)
    model.run(inputs)
    found = [(section["phase"], section["runs"]) for section in profiler.report["sections"]]
    assert found == [("run", 200), ("prefill", 1), ("decode", 2)] and "of roof" in str(profiler)
    profiler.save("trace.json")
    assert_tracks_do_not_overlap(json.loads(Path("trace.json").read_text())["traceEvents"])
    profiler.save("logs/v1.2/")
    assert len(list(Path("logs/v1.2").iterdir())) == 1
    with pytest.raises(schwann.Error, match="give a .html"):
        profiler.save("profile.onnx")
