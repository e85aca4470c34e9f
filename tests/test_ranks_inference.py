"""Models that are split among ranks, against the same on one."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import transformers as hf

import chat_model
import miniatures
import schwann
from commands import SCHWANN, TIMEOUT, execute, report
from jobs import MPIEXEC, TRANSPORTS, job_succeeds, launch, process_of, schwann_job
from server import HELLO, HOST
from test_families import CHECKPOINTS, FAMILIES, IDS, error, source_of

GREEDY = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}


def assert_alike(path, degree, source=None, **options):
    whole, split = (schwann.LLM(path, tp_degree=own, threads=1, **options) for own in [1, degree])
    tolerance = 2e-2 if options else 1e-4
    assert error(*(llm.logits(IDS["tokens"], **source or {}) for llm in [split, whole])) < tolerance
    if not options:
        assert split.generate(IDS["source"], **GREEDY).token_ids == whole.generate(IDS["source"], **GREEDY).token_ids


def seeded_llama(heads, kv_heads, head_size=16):
    hf.set_seed(0)
    width = heads * head_size
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "vocab_size": 200}
    config = hf.LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=kv_heads, tie_word_embeddings=True)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("llama")
    return Path("llama")


def share_of_first_rank(config, degree, weights="f32"):
    def row(ranks):
        machine = ["--bandwidth", 1, "--gflops", 1, "--weights", weights]
        return report("calc", config, *machine, "--tp-degree", ranks)["rows"][0]

    split, whole = row(degree), row(1)
    return [split[name] / whole[name] for name in ["weight_bytes", "cache_bytes"]]


@pytest.mark.parametrize("degree", [2, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name, degree):
    assert_alike(CHECKPOINTS / name, degree, source_of(name))


@pytest.mark.parametrize("degree", [2, 3, 16])
def test_eight_kv_heads(degree):
    assert_alike(seeded_llama(16, 8), degree)
    weights, cache = share_of_first_rank("llama", degree)
    assert weights < 1 / degree + 0.09 and cache == -(-8 // degree) / 8


def test_one_kv_head_is_on_every_rank_and_its_queries_are_divided():
    assert_alike(seeded_llama(8, 1), 2)
    weights, cache = share_of_first_rank("llama", 2)
    assert weights < 0.55 and cache == 1


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_narrow_weights_stay_narrow_and_an_artifact_takes_any_degree(weights):
    schwann.LLM(seeded_llama(4, 2, head_size=64), weights=weights).save("llama.schwann")
    for path, degree in [("llama", 2), ("llama.schwann", 2), ("llama.schwann", 3)]:
        assert_alike(path, degree, weights=weights)
    assert share_of_first_rank("llama", 2, weights)[0] < 0.6


def test_a_quantized_file_whose_blocks_span_heads():
    assert_alike(CHECKPOINTS / "gguf/qwen3.gguf", 2, cache=False)


def test_beams_copy_pages_on_all_ranks():
    whole, split = (schwann.LLM(CHECKPOINTS / "llama3", tp_degree=own) for own in [1, 2])
    answers = [llm.generate(IDS["tokens"][:5], beams=4, max_tokens=40, ignore_eos=True) for llm in [whole, split]]
    assert answers[0].token_ids == answers[1].token_ids


@pytest.mark.parametrize("degree", [2, 4])
@pytest.mark.parametrize("name", [name for name in miniatures.NAMES if "resnet" not in name])
def test_every_encoder(name, degree):
    whole, split = (schwann.compile(miniatures.FOLDER / name, tp_degree=own) for own in [1, degree])
    for found, expected in zip(*(own.run(miniatures.arrays(name)).values() for own in [split, whole]), strict=True):
        miniatures.assert_close(found, expected)


def test_an_encoder_embeds_and_outlives_a_bad_input():
    whole, split = (schwann.compile(miniatures.FOLDER / "bert", tp_degree=own) for own in [1, 2])
    inputs = miniatures.arrays("bert")
    with pytest.raises(schwann.Error, match="index 100000 is out of range"):
        split.run(inputs | {"input_ids": np.full_like(inputs["input_ids"], 100_000)})
    miniatures.assert_close(split.embed(miniatures.TEXTS), whole.embed(miniatures.TEXTS))
    assert report("bench", miniatures.FOLDER / "bert", "--tp-degree", 2, "--runs", 2)
    alone, shared = (report("inspect", miniatures.FOLDER / "bert", "--tp-degree", own) for own in [1, 2])
    assert (shared["parameters"], shared["tp_degree"]) == (alone["parameters"], 2)
    assert shared["kernels"]["all_reduce"] > 0


def test_an_artifact_is_split_as_it_is_loaded():
    schwann.compile(miniatures.FOLDER / "bert").save("model.schwann")
    whole, split = (schwann.load("model.schwann", tp_degree=own) for own in [1, 2])
    miniatures.assert_close(split.embed(miniatures.TEXTS), whole.embed(miniatures.TEXTS))
    with pytest.raises(schwann.Error, match="saving is for a model on one rank"):
        split.save("again.schwann")


def test_ranks_with_different_weights_refuse():
    shutil.copytree(seeded_llama(2, 2), "0")
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained("llama"))
    model.save_pretrained("1")
    result = launch(2, "sh", "-c", f"{shlex.join(SCHWANN)} generate $PMI_RANK --token-ids 1 --tp-degree 2")
    assert result.returncode != 0 and "rank 1 has other weights" in result.stderr


def test_what_does_not_go_with_ranks():
    with pytest.raises(schwann.Error, match="no linear layer or table"):
        schwann.compile(miniatures.FOLDER / "resnet-base", tp_degree=2)
    with pytest.raises(schwann.Error, match="saving is for a model on one rank"):
        schwann.LLM(chat_model.FOLDER, tp_degree=2).save("model.schwann")
    assert "cannot use 0 ranks" in execute("generate", chat_model.FOLDER, "--prompt", "a", "--tp-degree", 0).stderr
    result = launch(3, *SCHWANN, "generate", chat_model.FOLDER, "--prompt", "a", "--tp-degree", 2)
    assert result.returncode != 0 and "the job has 3 processes" in result.stderr


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("name", "degree"), [("neox", 2), ("llama3", 4), ("t5", 2)])
def test_mpi_processes_give_the_same_logits_and_tokens(name, degree, transport):
    script = f"""
import json, schwann
llm = schwann.LLM({str(CHECKPOINTS / name)!r}, tp_degree={degree})
logits, answer = llm.logits({IDS["tokens"]}, **{source_of(name)}), llm.generate({IDS["source"]}, **{GREEDY})
print(json.dumps([logits.tolist(), list(answer.token_ids)]))
"""
    logits, tokens = json.loads(job_succeeds(degree, sys.executable, "-c", script, transport=transport))
    assert error(np.array(logits), np.load(CHECKPOINTS / name / "logits.npy")) < 1e-4
    assert tokens == list(schwann.LLM(CHECKPOINTS / name).generate(IDS["source"], **GREEDY).token_ids)


def test_generate_and_embed_as_jobs():
    arguments = ["generate", chat_model.FOLDER, "--prompt", "the cat", "--temperature", 0, "--max-tokens", 12]
    assert (
        json.loads(schwann_job(2, *arguments, "--tp-degree", 2, "--json"))["outputs"] == report(*arguments)["outputs"]
    )
    Path("texts.txt").write_text("the cat\na good dog\n")
    schwann_job(2, "embed", miniatures.FOLDER / "bert", "texts.txt", "-o", "vectors.npy", "--tp-degree", 2)
    expected = schwann.compile(miniatures.FOLDER / "bert").embed(["the cat", "a good dog"])
    miniatures.assert_close(np.load("vectors.npy"), expected)


def test_a_job_serves_from_its_first_rank_and_ends_when_another_hangs(llm):
    command = [*MPIEXEC, "-n", "2", *SCHWANN, "serve", f"chat={chat_model.FOLDER}", "--port", "0", "--tp-degree", "2"]
    pipes, environment = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}, {"SCHWANN_RANK_TIMEOUT": "5"}
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as job:
        try:
            port = int(job.stdout.readline().removeprefix(f"Listening on http://{HOST}:"))
            assert job.stdout.readline().startswith("Serving chat")
            client = openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="none", max_retries=0)
            answer = client.chat.completions.create(model="chat", messages=HELLO, temperature=0, max_tokens=10)
            assert answer.choices[0].message.content == llm.generate(HELLO, temperature=0, max_tokens=10).text
            os.kill(process_of(job, 1), signal.SIGSTOP)
            with pytest.raises(openai.APIError):
                client.chat.completions.create(model="chat", messages=HELLO)
            assert "rank 1 sent nothing" in job.communicate(timeout=TIMEOUT)[1] and job.returncode != 0
        finally:
            job.terminate()


def test_calc_finds_the_ranks_that_a_model_needs():
    config = hf.GPTNeoXConfig(hidden_size=4096, intermediate_size=16384, num_hidden_layers=4, num_attention_heads=32)
    config.save_pretrained("neox")
    arguments = [
        "calc",
        "neox",
        "--weights",
        "bf16",
        "--batch-size",
        1,
        "--length",
        128,
        "--bandwidth",
        1,
        "--gflops",
        1,
    ]
    [row] = report(*arguments, "--memory", "800MB")["rows"]
    assert (row["fits"], row["ranks_needed"], row["sent_bytes"]) == (False, 4, 0)
    [row] = report(*arguments, "--memory", "800MB", "--tp-degree", 4)["rows"]
    # An all-reduce for the embedding and two for each layer, and its part of the logits, each to three others.
    assert row["fits"] and row["sent_bytes"] == 3 * 4 * (9 * 4096 + config.vocab_size // 4)
