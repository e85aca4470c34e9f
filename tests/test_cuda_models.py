"""Miniatures of whole models on the emulated CUDA device, against ONNX Runtime, transformers and the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import chat_model
import commands
import emulator
import miniatures
import models
import schwann
import test_recent_families as recent
from server import HELLO, Server
from test_families import error

EXPORTED = Path(__file__).with_name("exported")
# The options, and the range in which their error lies.
PRECISIONS = {"float32": ({}, 0, 1e-5), "auto-cast": ({"auto_cast": "matmult"}, 1e-5, 3e-2)}


@pytest.fixture(autouse=True)
def card(monkeypatch):
    emulator.install(monkeypatch)


def batches_of(name):
    """A shape comes three times, with other values, so that its CUDA graph is captured and replayed."""
    if name == "resnet":
        return [{"pixel_values": models.random(1, 3, 32, 32, seed=seed)} for seed in range(3)]
    batches = []
    for seed, (rows, length) in enumerate([(3, 17), (1, 5), (3, 17), (3, 17)]):
        tokens = np.random.default_rng(seed).integers(0, 50, (rows, length))
        mask = np.tril(np.ones_like(tokens), length // 2)
        batches.append({"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2})
    return batches


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_encoders(name, precision):
    path, batches = EXPORTED / f"{name}.onnx", batches_of(name)
    options, least, most = PRECISIONS[precision]
    found = emulator.call(emulator.run, path, batches, device="cuda", **options)
    errors = [error(own["y"], models.reference(path, inputs)["y"]) for own, inputs in zip(found, batches, strict=True)]
    assert least <= max(errors) < most


@pytest.mark.parametrize(
    "model", [EXPORTED / "bert.onnx", EXPORTED / "resnet.onnx", chat_model.FOLDER], ids=lambda path: path.stem
)
def test_nothing_is_left_to_the_cpu(model):
    assert [piece["device"] for piece in commands.report("analyze", model, "--device", "cuda")["pieces"]] == ["gpu"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, and the model in transformers. It is wide enough for groups of int4 and for flash attention."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 300}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.05)
    model, folder = hf.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize(
    ("weights", "auto_cast", "kv_cache", "tolerance"),
    [
        ("f32", "none", None, 1e-5),
        ("f32", "none", "int8", 2e-2),
        ("bf16", "none", None, 1e-5),
        ("bf16", "matmult", None, 3e-2),
        ("bf16", "matmult", "int8", 3e-2),
        ("int4", "none", None, 1e-2),
        ("int4", "matmult", None, 3e-2),
    ],
)
def test_a_llama_prefills_and_decodes_several_sequences(llama, weights, auto_cast, kv_cache, tolerance):
    folder, original = llama
    on_cpu = schwann.LLM(folder, weights=weights, auto_cast="none")

    def true_logits(tokens):
        if weights == "f32":
            return original(torch.tensor([tokens])).logits[0].detach().numpy()
        return on_cpu.logits(tokens)

    options = {"device": "cuda", "weights": weights, "auto_cast": auto_cast, "kv_cache": kv_cache, "cache_tokens": 512}
    prompts = [chat_model.tokens(count + 3)[3:] for count in [1, 14, 37, 6, 30]]
    [logits] = emulator.call(emulator.logits, folder, [prompts[2]], **options)
    assert error(logits, true_logits(prompts[2])) < tolerance

    greedy = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    [answers] = emulator.call(emulator.generate, folder, prompts, [greedy], **options)
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = true_logits(prompt + answer[:-1])[-5:]
        # Rounding may decide between tokens whose logits are close.
        assert (rows.max(1) - rows[range(5), answer]).max() <= 4 * tolerance * rows.std()


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-5), ({"weights": "int8"}, 5e-2)])
def test_experts_with_more_rows_than_bfloat16_can_count(options, tolerance):
    tokens = recent.TOKENS[:200]
    expected = recent.logits_of(recent.saved("granitemoe"), tokens)
    [logits] = emulator.call(emulator.logits, "model", [tokens], device="cuda", cache_tokens=512, **options)
    # A token whose experts are nearly tied may get another one.
    assert np.quantile([error(*rows) for rows in zip(logits, expected, strict=True)], 0.8) < tolerance


def test_the_card_samples_the_tokens_of_the_cpu():
    samplings = [
        {"temperature": 1.5, "min_p": 0.05},
        {"temperature": 2, "top_k": 20, "top_p": 0.9},
        {"temperature": 9, "top_p": 0.05},
        {"temperature": 2, "repetition_penalty": 1.3},
        {"beams": 2},
    ]
    samplings = [
        {"max_tokens": 4, "ignore_eos": True, **own} | ({} if "beams" in own else {"seed": 3}) for own in samplings
    ]
    arguments = chat_model.FOLDER, [chat_model.tokens(count) for count in [3, 14, 21]], samplings
    found = emulator.call(emulator.generate, *arguments, device="cuda", cache_tokens=512)
    assert found == emulator.generate(*arguments)


def test_the_server_takes_the_device_and_counts_its_cache(llm):
    greedy = {"max_tokens": 4, "temperature": 0}
    with Server(chat_model.FOLDER, "--device", "cuda", "--cache-tokens", 512) as server:
        answer = server.openai().chat.completions.create(model="chat", messages=HELLO, **greedy)
        [process] = [own for own in commands.report("ls")["processes"] if own["pid"] == server.process.pid]
    assert answer.choices[0].message.content == llm.chat(HELLO, **greedy).text
    memory = process["models"][0]["memory_bytes"]
    assert memory["gpu"] > 0 and memory["kv_cache"] == 0


@pytest.mark.parametrize(("auto_cast", "tolerance"), [("none", 1e-3), ("matmult", 0.1)])
def test_training_changes_the_model_as_on_the_cpu(auto_cast, tolerance):
    Path("rows.csv").write_text("text,label\nthe cat is good,yes\na dog,no\nit is bad,no\nit is good,yes\n")

    def trained(folder, learning_rate, *options):
        data = ["--data", "rows.csv", "--validation", "rows.csv", "--epochs", 3]
        optimizer = ["--optimizer", "sgd", "--learning-rate", learning_rate]
        commands.succeeds("train", miniatures.FOLDER / "bert", *data, *optimizer, "-o", folder, *options)
        weights = hf.AutoModelForSequenceClassification.from_pretrained(folder).parameters()
        return torch.nn.utils.parameters_to_vector(weights).detach().numpy()

    start = trained("start", 1e-20)
    on_cpu, on_card = trained("cpu", 0.05), trained("cuda", 0.05, "--device", "cuda", "--auto-cast", auto_cast)
    assert error(on_card - start, on_cpu - start) < tolerance
