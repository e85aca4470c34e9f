"""Whole models on a GPU, against the CPU. `scripts/lavapipe` provides one where there is none."""

import copy
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from onnx import helper
from torch import nn

import chat_model
import commands
import miniatures
import models
import schwann
import test_recent_families as recent
from programs import check_download, not_tested
from schwann.torch import Trainer
from server import HELLO, Server
from test_families import CHECKPOINTS, FAMILIES, IDS, error, source_of
from test_minilm import sentences
from test_trainer import MODELS, follow, mlp, rows, sgd

GPU = "gpu:0"
EXPORTED = Path(__file__).with_name("exported")


@pytest.fixture(autouse=True, scope="module")
def adapter():
    if not (found := commands.report("ls")["gpus"]):
        not_tested("there is no GPU; run the tests through `scripts/lavapipe`")
    return found[0]


def downloaded(open_model, name, **options):
    try:
        return open_model(name, **options)
    except schwann.Error as failure:
        check_download(str(failure))
        raise


def pieces(model):
    return commands.report("analyze", model, "--device", GPU)["pieces"]


def kernels_of(work):
    with schwann.Profiler() as profiler:
        work()
    sections = profiler.report["sections"]
    assert all(section["device"].startswith(GPU) for section in sections)
    return {kernel["kernel"] for section in sections for kernel in section["kernels"]}


@pytest.mark.parametrize("name", ["Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_real_encoders_run_wholly_on_the_device(name):
    on_cpu, on_gpu = (downloaded(schwann.compile, name, device=device) for device in ["cpu", GPU])
    image = {"pixel_values": models.random(1, 3, 224, 224)}
    for inputs in [sentences(1, 7), sentences(3, 37)] if "MiniLM" in name else [image]:
        models.assert_close(on_gpu.run(inputs), on_cpu.run(inputs))
    assert [piece["device"] for piece in pieces(name)] == ["gpu"]


def test_a_real_language_model_runs_wholly_on_the_device():
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is Paris, and that of Italy is"
    on_cpu, on_gpu = (downloaded(schwann.LLM, name, device=device, cache_tokens=256) for device in ["cpu", GPU])
    tokens = on_cpu.tokenize(prompt)
    assert error(on_gpu.logits(tokens), on_cpu.logits(tokens)) < 1e-4
    assert len({llm.generate(prompt, max_tokens=4, temperature=0).text for llm in [on_cpu, on_gpu]}) == 1
    assert [piece["device"] for piece in pieces(name)] == ["gpu"]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name):
    logits = schwann.LLM(CHECKPOINTS / name, device=GPU).logits(IDS["tokens"], **source_of(name))
    assert error(logits, np.load(CHECKPOINTS / name / "logits.npy")) < 1e-5


@pytest.mark.parametrize(("weights", "kernel"), [("bf16", "matvec_w16"), ("int8", "matvec_w8"), ("int4", "matvec_w8")])
def test_decoding_reads_narrow_weights(weights, kernel):
    """Under int4, matrices this small get five bits, which a GPU holds as bytes."""
    hf.LlamaForCausalLM(
        hf.LlamaConfig(
            hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4, vocab_size=99
        )
    ).save_pretrained("llama")
    # By default the CPU rounds activations to 8 bits, and would be the less exact of the two.
    on_cpu = schwann.LLM("llama", weights=weights, auto_cast_type="int16")
    on_gpu = schwann.LLM("llama", device=GPU, weights=weights)
    for tokens in [[5], list(range(40))]:
        assert error(on_gpu.logits(tokens), on_cpu.logits(tokens)) < 5e-3
    assert kernel in kernels_of(lambda: on_gpu.generate([5], max_tokens=3, ignore_eos=True))


def test_an_int8_cache_stays_on_the_device():
    llama = CHECKPOINTS / "llama3"
    on_cpu, on_gpu = (schwann.LLM(llama, device=device, kv_cache="int8") for device in ["cpu", GPU])
    assert error(on_gpu.logits(IDS["tokens"]), on_cpu.logits(IDS["tokens"])) < 3e-3
    greedy = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    assert on_gpu.generate(IDS["tokens"], **greedy).token_ids == on_cpu.generate(IDS["tokens"], **greedy).token_ids
    # The CPU would compute it with a kernel of its own.
    assert "quantize_rows" not in kernels_of(lambda: on_gpu.logits(IDS["tokens"]))


def test_beams_share_and_copy_pages_on_the_device(llm):
    on_gpu, settings = schwann.LLM(chat_model.FOLDER, device=GPU), {"beams": 3, "max_tokens": 24, "ignore_eos": True}
    prompt = chat_model.tokens(21)
    assert on_gpu.generate(prompt, **settings).token_ids == llm.generate(prompt, **settings).token_ids


SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 2, "top_p": 0.8},
    {"temperature": 9, "top_p": 0.05},
    {"temperature": 2, "top_k": 20, "top_p": 0.9},
    {"temperature": 2, "outputs": 2},
    {"temperature": 2, "repetition_penalty": 1.3},
]


def test_the_device_samples_the_tokens_of_the_cpu(llm):
    on_gpu, prompts = schwann.LLM(chat_model.FOLDER, device=GPU), [chat_model.tokens(n) for n in [3, 9, 14, 21, 40]]
    for sampling in SAMPLINGS:
        settings = {"max_tokens": 6, "ignore_eos": True, "seed": 3, **sampling}
        expected = [answer.token_ids for answer in llm.generate_batch(prompts, **settings)]
        assert [answer.token_ids for answer in on_gpu.generate_batch(prompts, **settings)] == expected, sampling
        assert on_gpu.generate(prompts[2], **settings).token_ids == expected[2], sampling


@pytest.mark.parametrize("name", ["bloom", "gpt2", "t5"])
def test_the_padding_of_a_batch_changes_no_answer(name):
    prompts, settings = [list(range(3, 4 + 2 * n)) for n in range(5)], {"max_tokens": 4, "ignore_eos": True}
    on_cpu, on_gpu = (
        schwann.LLM(CHECKPOINTS / name, device=device, check_nan=True).generate_batch(
            prompts, temperature=0, **settings
        )
        for device in ["cpu", GPU]
    )
    assert [answer.token_ids for answer in on_gpu] == [answer.token_ids for answer in on_cpu]


def test_bf16_arithmetic_gets_a_bf16_cache_that_no_artifact_keeps():
    schwann.LLM(CHECKPOINTS / "llama3", device=GPU, auto_cast_type="bf16").save("llama.schwann")
    graphs = {
        device: commands.succeeds("inspect", "llama.schwann", "--graph", "--device", device) for device in ["cpu", GPU]
    }
    assert "cache.0.keys: bfloat16" in graphs[GPU] and "cache.0.keys: float32" in graphs["cpu"]
    assert "sampling" not in graphs["cpu"]
    logits = schwann.LLM("llama.schwann", device=GPU).logits(IDS["tokens"])
    assert error(logits, np.load(CHECKPOINTS / "llama3" / "logits.npy")) < 2e-2


def test_an_artifact_moves_between_devices(perceptron, inputs, expected):
    schwann.compile(perceptron, device=GPU).save("from-gpu.schwann")
    schwann.compile(perceptron).save("from-cpu.schwann")
    models.assert_close(schwann.load("from-gpu.schwann").run(inputs), expected)
    models.assert_close(schwann.load("from-cpu.schwann", device=GPU).run(inputs), expected)
    models.assert_close(commands.outputs_of("from-cpu.schwann", "--input", "inputs.npz", "--device", GPU), expected)


def test_the_task_commands_take_the_device():
    for command, model, given in [("embed", "bert", "the cat"), ("classify", "vit", miniatures.PHOTOS[0])]:
        on_cpu, on_gpu = (
            commands.report(command, miniatures.FOLDER / model, given, "--device", device) for device in ["cpu", GPU]
        )
        numbers = [own.get("embedding") or [label["score"] for label in own["labels"]] for own in [on_gpu, on_cpu]]
        miniatures.assert_close(*numbers)


def test_generate_and_serve_take_the_device(llm):
    greedy = {"max_tokens": 8, "temperature": 0}
    arguments = ["--prompt", "the cat", "--max-tokens", 8, "--temperature", 0, "--device"]
    on_gpu, on_cpu = (commands.succeeds("generate", chat_model.FOLDER, *arguments, device) for device in [GPU, "cpu"])
    assert on_gpu == on_cpu
    with Server(chat_model.FOLDER, "--device", GPU) as server:
        answer = server.openai().chat.completions.create(model="chat", messages=HELLO, **greedy)
    assert answer.choices[0].message.content == llm.chat(HELLO, **greedy).text


def test_analyze_shows_what_stays_on_the_cpu():
    steps = [("MatMul", ["x", "x"], "a"), ("Atan", ["a"], "b"), ("Relu", ["b"], "c"), ("MatMul", ["c", "a"], "y")]
    nodes = [helper.make_node(op, inputs, [output], output) for op, inputs, output in steps]
    path = models.save(Path("model.onnx"), nodes, [models.tensor("x", [9, 9])], [models.tensor("y", [9, 9])])
    assert [(piece["device"], *piece["kernels"]) for piece in pieces(path)] == [
        ("gpu", "matmul"),
        ("cpu", "atan"),
        ("gpu", "matmul", "max"),
    ]
    assert commands.succeeds("analyze", path, "--device", GPU).splitlines()[-2].split()[:3] == ["2", "cpu", "1"]
    inputs = {"x": models.random(9, 9)}
    models.assert_close(schwann.compile(path, device=GPU).run(inputs), models.reference(path, inputs))


def test_a_profile_says_which_steps_use_tensor_cores(adapter, perceptron):
    arguments = ["--dim", "batch=64", "--device", GPU, "--auto-cast", "matmult", "--runs", 2]
    [section] = commands.report("profile", perceptron, *arguments)["sections"]
    product = "matmul_fp16_tensor" if adapter["tensor_cores"] else "matmul"
    assert [step["kernel"] for step in section["steps"]] == [f"{product}+add+max", product, "softmax"]
    assert all(step["seconds"] > 0 for step in section["steps"]) and section["peak_gflops"] > 0


def test_samples_measure_the_error_on_the_device(perceptron):
    options = {"auto_cast_type": "fp16", "samples": [{"x": models.random(20, models.WIDTH)}]}
    schwann.compile(perceptron, device=GPU, **options).save("model.schwann")
    accuracy = commands.report("inspect", "model.schwann")["precision"]["accuracy"]
    assert accuracy["isa"].startswith(GPU) and 1e-5 < accuracy["error"] < 2e-3


@pytest.mark.parametrize("name", ["mlp", "vit"])
def test_training_follows_pytorch(name):
    torch.manual_seed(0)
    module, batch = MODELS[name]()
    adam = lambda module: torch.optim.AdamW(module.parameters(), 1e-3, eps=1e-5)
    _, losses = follow(module, adam, [batch] * 4, device=GPU, max_grad_norm=1.0)
    assert losses[-1] < losses[0]


def test_training_keeps_statistics_and_scales_the_loss_of_fp16():
    follow(mlp(nn.BatchNorm1d(40), nn.ReLU()), sgd, [rows(seed=seed) for seed in range(3)], device=GPU)
    wide = mlp(nn.Linear(40, 40), nn.ReLU())
    follow(wide, sgd, [rows(32)] * 3, tolerance=5e-3, device=GPU, auto_cast_type="fp16")


def test_weights_stay_on_the_device_and_a_bad_batch_leaves_them_alone():
    module, batch = mlp(), rows()
    before, trainer = copy.deepcopy(module), Trainer(module, batch, optimizer=sgd(module), device=GPU)
    trainer.step(**batch)
    assert all(map(torch.equal, module.parameters(), before.parameters()))
    trainer.sync()
    after = copy.deepcopy(module)
    with pytest.raises(schwann.Error, match="index 77"):
        trainer.step(x=batch["x"], labels=batch["labels"] * 0 + 77)
    trainer.sync()
    assert all(map(torch.equal, module.parameters(), after.parameters()))
    assert not any(map(torch.equal, module.parameters(), before.parameters()))


class Picks(nn.Linear):
    """Its loss is finite whatever the labels are."""

    def __init__(self, mask):
        super().__init__(4, 3)
        self.mask = mask

    def forward(self, x, labels):
        return (super().forward(x) * self.mask(labels[:, None])).sum()


@pytest.mark.parametrize(
    ("mask", "label", "problem"),
    [
        (lambda labels: torch.zeros(2, 3).scatter(1, labels, 1.0), 8, "index 8"),
        (lambda labels: torch.div(6, labels, rounding_mode="trunc").clamp(1, 2), 0, "by zero"),
    ],
)
def test_no_step_with_a_fault_is_taken(mask, label, problem):
    module, x, labels = Picks(mask), torch.ones(2, 4), torch.tensor([1, 2])
    before, trainer = copy.deepcopy(module), Trainer(module, (x, labels), optimizer=sgd(module), device=GPU)
    trainer.step(x, labels)
    trainer.sync()
    after = copy.deepcopy(module)
    with pytest.raises(schwann.Error, match=problem):
        trainer.step(x, torch.tensor([1, label]))
    trainer.sync()
    assert torch.equal(module.weight, after.weight) and not torch.equal(module.weight, before.weight)


@pytest.mark.parametrize("edit", [lambda own: own.mul_(1), lambda own: own.data.mul_(2)])
def test_a_parameter_that_is_changed_before_a_sync_is_reported(edit):
    module, batch = mlp(), rows()
    before, trainer = copy.deepcopy(module), Trainer(module, batch, optimizer=sgd(module), device=GPU)
    trainer.step(**batch)
    with torch.no_grad():
        edit(next(module.parameters()))
    with pytest.raises(schwann.Error, match="was changed while the trainer had a newer one"):
        trainer.sync()
    assert not any([*map(torch.equal, module.parameters(), before.parameters())][1:])
    assert trainer.step(**batch).isfinite()


def test_the_logarithm_of_subnormal_numbers():
    x = np.array([1e-38, 1e-40, 1e-45, -1e-40, 0, -0.0, 2e-38, -1, np.inf, -np.inf, np.nan] * 10_000, np.float32)
    path, _ = models.single("Log", {"x": x})
    assert [piece["device"] for piece in pieces(path)] == ["gpu"]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(schwann.compile(path, device=GPU).run({"x": x})["y"], np.log(x), rtol=1e-6)


def test_the_train_command_writes_what_the_cpu_does():
    Path("rows.csv").write_text("text,label\nthe cat is good,yes\na dog,no\nit is bad,no\nit is good,yes\n")
    arguments = [
        "--data",
        "rows.csv",
        "--validation",
        "rows.csv",
        "--epochs",
        2,
        "--optimizer",
        "sgd",
        "--learning-rate",
        0.05,
    ]
    reports = [
        commands.report("train", miniatures.FOLDER / "bert", *arguments, "--device", device, "-o", device[:3])
        for device in ["cpu", GPU]
    ]
    assert reports[1]["validation"] == pytest.approx(reports[0]["validation"], rel=1e-4)
    miniatures.assert_close(*(miniatures.scores(schwann.compile(own).classify(["a cat"])) for own in ["gpu", "cpu"]))


def test_a_device_that_cannot_be_had_is_a_clear_error(adapter, perceptron, monkeypatch):
    for options, words in [
        ({"device": "tpu"}, "choose one of cpu, gpu, gpu:N, cuda, cuda:N"),
        ({"device": "gpu:99"}, "there is no `gpu:99`"),
        ({"device": GPU, "replicas": 2}, "divide the cores of CPUs"),
    ]:
        with pytest.raises(schwann.Error, match=words):
            schwann.compile(perceptron, **options)
    if adapter["kind"] == "software":
        assert "emulates one on the CPU" in commands.fails("inspect", perceptron, "--device", "gpu")
    monkeypatch.setenv("VK_DRIVER_FILES", os.devnull)
    assert "no GPU was found; install" in commands.fails("inspect", perceptron, "--device", "gpu")
    assert json.loads(commands.succeeds("ls", "--json"))["gpus"] == []


@pytest.fixture
def faulty_driver(monkeypatch):
    """Puts `native/faulty_driver.c` in front of lavapipe, for the processes that a test starts."""
    if "lvp_icd" not in (real := os.environ.get("VK_DRIVER_FILES", "")):
        not_tested("faults are injected into lavapipe; run the tests through `scripts/lavapipe`")
    source, manifest = Path(__file__).parent / "native/faulty_driver.c", json.loads(Path(real).read_text())
    assert commands.capture(["gcc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", "faulty.so"]).stderr == ""
    monkeypatch.setenv("REAL_DRIVER", manifest["ICD"]["library_path"])
    manifest["ICD"]["library_path"] = os.path.abspath("faulty.so")
    Path("faulty.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("VK_DRIVER_FILES", os.path.abspath("faulty.json"))


def test_a_run_is_one_submission_and_a_new_shape_compiles_no_shader(faulty_driver):
    commands.script(f"""
import ctypes, numpy as np, schwann
encoder, llm = schwann.compile("{EXPORTED}/bert.onnx", device="{GPU}"), schwann.LLM("{chat_model.FOLDER}", device="{GPU}")
submissions, pipelines = (ctypes.c_int.in_dll(ctypes.CDLL("./faulty.so"), name) for name in ["submissions", "pipelines"])
compiled = pipelines.value
for shape in [(1, 1), (3, 17), (2, 5)]:
    before = submissions.value
    encoder.run({{port.name: np.ones(shape, np.int64) for port in encoder.inputs}})
    assert submissions.value == before + 1
before = submissions.value
llm.generate(list(range(3, 33)), max_tokens=50, ignore_eos=True)
assert (submissions.value, pipelines.value) == (before + 50, compiled) and compiled > 0
""")


def test_too_little_memory_is_a_clear_error_and_leaves_the_model_usable(faulty_driver):
    nodes = [helper.make_node("MatMul", ["a", "b"], ["square"]), helper.make_node("ReduceMax", ["square"], ["y"])]
    inputs = [models.tensor("a", ["n", 1]), models.tensor("b", [1, "n"])]
    models.save(Path("model.onnx"), nodes, inputs, [models.tensor("y", [1, 1])])
    commands.script(f"""
import numpy as np, pytest, schwann
model = schwann.compile("model.onnx", device="{GPU}")
run = lambda n: model.run({{"a": np.ones((n, 1), np.float32), "b": np.ones((1, n), np.float32)}})["y"].item()
assert run(100) == 1
with pytest.raises(schwann.Error, match="too little free memory"):
    run(20_000)
assert run(200) == 1
""")
    models.perceptron(Path("wide.onnx"), width=5300)
    assert "too little free memory" in commands.fails("inspect", "wide.onnx", "--device", GPU, "--no-cache")


@pytest.mark.parametrize("call", ["submit", "wait"])
def test_a_lost_device_is_a_clear_error_and_can_be_opened_again(call, faulty_driver, perceptron, inputs):
    result = commands.capture(
        [
            sys.executable,
            "-c",
            f"""
import os, pathlib, numpy as np, pytest, schwann
inputs, model = dict(np.load("inputs.npz")), schwann.compile("{perceptron}", device="{GPU}")
before = model.run(inputs)["scores"]
pathlib.Path("lose-at-{call}").touch()
for _ in range(2):
    with pytest.raises(schwann.Error, match="was lost.*load the model again"):
        model.run({{"x": np.zeros((5000, {models.WIDTH}), np.float32)}})
os.remove("lose-at-{call}")
assert (schwann.compile("{perceptron}", device="{GPU}").run(inputs)["scores"] == before).all()
""",
        ]
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_no_driver_starts_unasked_and_none_is_used_after_a_fork(perceptron, inputs):
    commands.script(f"""
import os, numpy as np, schwann
inputs = dict(np.load("inputs.npz"))
schwann.compile("{perceptron}").run(inputs)
assert "vulkan" not in open("/proc/self/maps").read()
model = schwann.compile("{perceptron}", device="{GPU}")
assert "vulkan" in open("/proc/self/maps").read()
if os.fork() == 0:
    try:
        model.run(inputs)
    except schwann.Error as error:
        os._exit("spawn the process" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
""")


@pytest.mark.parametrize("draft", ["auto", "ngram", chat_model.FOLDER])
def test_a_device_speculates_only_when_asked(llm, draft):
    prompts = [chat_model.tokens(5), [7, 8, 9] * 12]
    on_gpu = schwann.LLM(chat_model.FOLDER, device=GPU, cache_tokens=256, draft=draft)
    for sampling in [{"temperature": 0}, {"temperature": 0.3, "seed": 1}]:
        settings = {"max_tokens": 24, "ignore_eos": True, **sampling}
        assert on_gpu.generate_batch(prompts, **settings) == llm.generate_batch(prompts, **settings)
    assert (on_gpu.draft_stats().drafted_tokens > 0) == (draft != "auto")


def test_experts_stay_on_the_device():
    expected = recent.logits_of(recent.saved("granitemoe"), recent.TOKENS[:40])
    assert error(schwann.LLM("model", device=GPU).logits(recent.TOKENS[:40]), expected) < 1e-5
    assert [piece["device"] for piece in pieces("model")] == ["gpu"]
