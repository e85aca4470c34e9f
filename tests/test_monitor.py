"""The counters, and the tools that show them."""

import json
import os
import shlex
import socket
import subprocess
import sys
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

import chat_model
import commands
import models
import schwann
from programs import needs
from server import wait_until

ODD = 'b"\\<i>\x1b[2J'
FLOPS = 2 * 3 * 48 * (48 + 21)
WORKER = """
import sys, numpy, schwann
model = schwann.compile(sys.argv[1], threads=1)
for line in sys.stdin:
    for _ in range(int(line)):
        model.run({"x": numpy.ones((3, 48), "f")})
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("SCHWANN_RUNTIME_DIR", str(tmp_path / "run"))
    return tmp_path / f"run/schwann-{os.geteuid()}"


@contextmanager
def running(*command, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(worker, runs):
    print(runs, file=worker.stdin, flush=True)
    assert worker.stdout.readline()


@pytest.fixture
def workers():
    """Two processes that have run their models 137 and 4021 times. The first has claimed a core."""
    settings = [("alpha", 137, {"SCHWANN_NUM_CORES": "1"}), (ODD, 4021, {"SCHWANN_PROCESS_TAG": "second"})]
    with ExitStack() as stack:
        processes = []
        for name, runs, variables in settings:
            processes.append(
                stack.enter_context(
                    running(sys.executable, "-c", WORKER, models.perceptron(f"{name}.onnx"), **variables)
                )
            )
            ask(processes[-1], runs)
        yield processes


def counts(report):
    return {
        model["name"]: (process["pid"], model["runs"]["completed"])
        for process in report["processes"]
        for model in process["models"]
    }


def own():
    [[model]] = [process["models"] for process in commands.report("ls")["processes"]]
    return model


def test_ls_shows_who_runs_what_and_totals_outlive_a_killed_process(workers, folder):
    first, second = workers
    report = commands.report("ls")
    assert counts(report) == {"alpha": (first.pid, 137), ODD: (second.pid, 4021)}
    assert [claim["pid"] for claim in report["claims"]] == [first.pid] and report["nodes"][0]["memory"][
        "total_bytes"
    ] > 0
    text = commands.succeeds("ls")
    assert "second" in text and "4021" in text and "\x1b" not in text
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])
    first.kill()
    first.wait()
    for report in [commands.report("ls"), commands.report("ls")]:
        assert counts(report) == {ODD: (second.pid, 4021)} and report["claims"] == []
        assert (report["totals"]["models"], report["totals"]["runs"]["completed"], report["totals"]["flops"]) == (
            2,
            4158,
            4158 * FLOPS,
        )


def test_ls_tells_no_rates(perceptron):
    with running(sys.executable, "-c", WORKER, perceptron) as worker:
        ask(worker, 1)
        [process] = commands.report("ls")["processes"]
    assert not {"cpu_usage", "runs_per_second", "gflops", "latency_seconds"} & {*process, *process["models"][0]}


def test_a_process_that_changes_its_name_stays_one(perceptron):
    rename = """
import pathlib, sys, schwann
earlier = schwann.compile(sys.argv[1])
pathlib.Path("/proc/self/comm").write_text("a) b")
"""
    with running(sys.executable, "-c", rename + WORKER, perceptron) as worker:
        ask(worker, 1)
        [process] = commands.report("ls")["processes"]
    assert len(process["models"]) == 2 and process["resident_bytes"] > 0


def test_monitor_reports_each_period(workers):
    with running(*commands.SCHWANN, "monitor", "--period", 0.05) as monitor:
        reports = [json.loads(monitor.stdout.readline())]
        ask(workers[0], 500)
        while counts(reports[-1])["alpha"][1] < 637:
            reports.append(json.loads(monitor.stdout.readline()))
        reports.append(json.loads(monitor.stdout.readline()))
    assert counts(reports[-1]) == {"alpha": (workers[0].pid, 637), ODD: (workers[1].pid, 4021)}
    seen = [
        (report["period"], model)
        for report in reports
        for process in report["processes"]
        for model in process["models"]
    ]
    assert sum(period * model["runs_per_second"] for period, model in seen) == pytest.approx(500)
    assert sum(period * model["gflops"] for period, model in seen) == pytest.approx(500 * FLOPS / 1e9)
    assert {len(model["latency_seconds"]) for _, model in seen} == {0, 7}
    assert all(process["resident_bytes"] > 0 for process in reports[0]["processes"])


def test_each_request_counts_once_however_it_runs(perceptron, inputs):
    model = schwann.compile(perceptron, check_nan=True, auto_cast_type="int8", samples=[inputs], cache=False)
    futures = [model.submit(given) for given in [inputs] * 50 + [{"x": inputs["x"] * np.nan}, {}] + [inputs] * 50]
    assert sum(future.exception() is not None for future in futures) == 2
    model.run(inputs)
    assert own()["runs"] == {"completed": 101, "incorrect_input": 1, "timed_out": 0, "numerical_error": 1, "failed": 0}
    del model, futures
    wait_until(lambda: commands.report("ls")["processes"] == [])


def test_memory_is_told_by_category_as_calc_expects_it():
    schwann.LLM(chat_model.FOLDER).save("chat.schwann")
    llm = schwann.LLM("chat.schwann")
    llm.generate([1] * 40, max_tokens=4, ignore_eos=True)
    [expected] = commands.report(
        "calc",
        chat_model.FOLDER,
        "--weights",
        "f32",
        "--batch-size",
        1,
        "--length",
        43,
        "--bandwidth",
        1,
        "--gflops",
        1,
    )["rows"]
    memory = own()["memory_bytes"]
    assert own()["runs"]["completed"] == 4 and memory["kv_cache"] == expected["cache_bytes"] and memory["scratch"] > 0
    assert memory["weights"] == pytest.approx(expected["weight_bytes"], rel=0.1)


def test_a_folder_that_others_can_read_is_not_used(perceptron, inputs, expected, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    models.assert_close(schwann.compile(perceptron).run(inputs), expected)
    assert list(folder.iterdir()) == [] and str(folder) in commands.fails("ls")


def test_files_do_not_pile_up_and_counters_can_be_off(perceptron, folder, monkeypatch):
    for _ in range(20):
        schwann.compile(perceptron)
    assert len(list(folder.iterdir())) <= 2
    monkeypatch.setenv("SCHWANN_COUNTERS", "off")
    schwann.compile(perceptron)
    assert commands.report("ls")["totals"]["models"] == 20


@needs("tmux")
def test_top_in_a_terminal(workers, tmp_path_factory):
    tmux = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path_factory.mktemp("tmux") / "socket"]
    command = shlex.join([*commands.SCHWANN, "top", "--period", "0.1"]) + "; echo ended $?; cat"

    def shows(*words):
        wait_until(lambda: all(word in commands.capture([*tmux, "capture-pane", "-p"]).stdout for word in words))
        return commands.capture([*tmux, "capture-pane", "-p"]).stdout

    subprocess.run([*tmux, "new-session", "-d", "-x", "120", "-y", "40", command], check=True)
    try:
        shows("alpha", " 137 ", " 4021 ", "\\u001b[2J", f"pid {workers[0].pid}", "GFLOP/s", "weights")
        ask(workers[1], 10)
        workers[0].kill()
        wait_until(lambda: "alpha" not in shows(" 4031 "))
        for size in ["1", "5", "30", "100"]:
            subprocess.run(
                [*tmux, "resize-window", "-x", size, "-y", size, ";", "send-keys", "Down", "Down", "Up"], check=True
            )
        shows(" 4031 ")
        subprocess.run([*tmux, "send-keys", "q"], check=True)
        shows("ended 0")
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)
    assert commands.execute("top").returncode == 2


@needs("prometheus")
def test_prometheus_answers_every_query_of_the_dashboard(workers):
    dashboard = json.loads(commands.succeeds("monitor", "--dashboard"))
    queries = [
        target["expr"].replace("$__rate_interval", "10s")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def answer(query):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://{address}/api/v1/query?{urlencode({'query': query})}"
            ) as response:
                return json.load(response)["data"]["result"]
        except URLError:
            return []

    def has_data(query):
        ask(workers[0], 1)
        return any(series["value"][1] != "NaN" for series in answer(query))

    with running(*commands.SCHWANN, "monitor", "--port", 0) as monitor:
        target = monitor.stdout.readline().split("/")[2]
        job = {"job_name": "schwann", "scrape_interval": "500ms", "static_configs": [{"targets": [target]}]}
        Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        with running(
            "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
        ):
            wait_until(lambda: all(map(has_data, queries)))
            [odd] = answer('schwann_model_runs_total{status="completed", tag="second"}')
    assert (odd["metric"]["model"], odd["value"][1], len(queries)) == (ODD, "4021", 10)


def test_a_bug_report_has_facts_and_no_secrets(perceptron, monkeypatch):
    secrets = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "SCHWANN_API_KEY", "SCHWANN_LATER", "OTHER"]
    for variable in secrets:
        monkeypatch.setenv(variable, "hunter2")
    monkeypatch.setenv("SCHWANN_ISA", "portable")
    with running(sys.executable, "-c", WORKER, perceptron, "--api-key=hunter2") as worker:
        ask(worker, 1)
        commands.succeeds("gather-info", perceptron, "missing.onnx")
    with zipfile.ZipFile("schwann-info.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert not any("hunter2" in text for text in files.values())
    assert "SCHWANN_ISA=portable" in files["environment.txt"] and "HF_TOKEN is set" in files["environment.txt"]
    assert counts(json.loads(files["ls.json"])) == {"perceptron": (worker.pid, 1)} and "proc/cpuinfo" in files
    assert (
        '"kernels"' in files["model-1.txt"] and len(files["model-1.txt"]) < 2000 and "error: " in files["model-2.txt"]
    )
