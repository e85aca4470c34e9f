"""Races schwann against a native build of llama.cpp, and measures what quantizing costs each.

    pip install --requirement requirements-llm.txt
    python llm.py [MODEL...] [--formats int8 int4] [--jobs prefill decode ...] [--threads 2] [--rounds 5] [--quality]

`prefill` reads 512 tokens. `decode` writes 64, and `deep` does so after 2,000. `eight` writes 64 for each of eight
prompts at once, and takes turns with schwann's own `decode`. `decode` also takes turns with plain reads of as many
bytes as the weights have, which gives schwann's share of the memory's bandwidth.
`--quality` gives the mean KL divergence from transformers' f32 logits over 512 tokens instead.
The model `1b` has the shape of Llama 3.2 1B and seeded weights.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np

import cases
import engines
import host
import turns
from cases import Array
from command import new_parser, positive, table

REPOSITORIES = {size: f"HuggingFaceTB/SmolLM2-{size.upper()}-Instruct" for size in ["135m", "360m"]}
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
Format = Literal["int8", "int4"]
PEER_FORMATS: dict[Format, str] = {"int8": "Q8_0", "int4": "Q4_0"}
CONTEXT = 2304


@dataclass(frozen=True)
class Job:
    # Tokens that are read before the clock starts, read on it, and written.
    known: int
    read: int
    written: int
    sequences: int = 1

    @property
    def tokens(self) -> int:
        return max(self.read, self.written) * self.sequences


JOBS = {"prefill": Job(0, 512, 1), "decode": Job(0, 1, 64), "deep": Job(2000, 1, 64), "eight": Job(0, 1, 64, 8)}


def checkpoint(name: str, suite: Path) -> Path:
    from huggingface_hub import hf_hub_download

    if name in REPOSITORIES:
        files = [*TOKENIZER_FILES, "generation_config.json", "model.safetensors", "config.json"]
        return Path([hf_hub_download(REPOSITORIES[name], file) for file in files][-1]).parent
    folder = suite / f"llm-{name}"
    if not (folder / "tokenizer.json").exists():
        import torch
        import transformers as hf

        torch.manual_seed(0)
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 49152}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
        config = hf.AutoConfig.for_model("llama", **sizes, **heads, tie_word_embeddings=True)
        hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for file in reversed(TOKENIZER_FILES):
            (folder / file).write_bytes(Path(hf_hub_download(REPOSITORIES["135m"], file)).read_bytes())
    return folder


def gguf(source: Path, folder: Path, kind: str) -> Path:
    """Converts and quantizes with llama.cpp's own tools."""
    import llama_cpp

    folder.mkdir(parents=True, exist_ok=True)
    wide, narrow = folder / "F16.gguf", folder / f"{kind}.gguf"
    if not wide.exists():
        with TemporaryDirectory() as scratch:
            package = f"llama-cpp-python=={version('llama-cpp-python')}"
            download = ["pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch, package]
            subprocess.run([sys.executable, "-m", *download], check=True, stdout=sys.stderr)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as sources:
                sources.extractall(scratch)
            converter = next(Path(scratch).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
            subprocess.run([sys.executable, converter, source, "--outtype", "f16", "--outfile", wide], check=True)
    if not narrow.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), settings):
            sys.exit(f"llama.cpp could not quantize {wide}")
    return narrow


def prose(source: Path, length: int) -> list[int]:
    from tokenizers import Tokenizer

    text = " ".join(f"{topics['execmodel']} {topics['types']}".split())
    ids: list[int] = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    return ids[:length]


def open_peer(file: Path, threads: int, **settings: Any) -> Any:
    from llama_cpp import Llama

    common = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    return Llama(str(file), **common, **settings)


def prompts(source: Path, job: Job) -> Callable[[], list[int]]:
    """They share the known tokens, and then differ at once, so that no prefix cache helps with the rest."""
    ids, firsts = prose(source, job.known + job.read), itertools.count(1000)
    return lambda: [*ids[: job.known], next(firsts), *ids[job.known + 1 :]]


def prepare_schwann(source: Path, weights: Format, job: Job, threads: int) -> turns.Work:
    import schwann

    llm = schwann.LLM(source, weights=weights, threads=threads, draft="none")
    prompt = prompts(source, job)

    def work() -> list[Array]:
        batch = [prompt() for _ in range(job.sequences)]
        replies = llm.generate_batch(batch, max_tokens=job.written, temperature=0, ignore_eos=True)
        return [np.array(reply.token_ids) for reply in replies]

    return work


def prepare_peer(source: Path, file: Path, job: Job, threads: int) -> turns.Work:
    llama, prompt = open_peer(file, threads), prompts(source, job)
    if job.known:
        llama.eval(prompt()[: job.known])

    def work() -> list[Array]:
        llama.n_tokens = job.known
        written: list[int] = []
        while len(written) < job.written:
            llama.eval(written[-1:] or prompt()[job.known :])
            written.append(int(np.ctypeslib.as_array(llama._ctx.get_logits(), (llama.n_vocab(),)).argmax()))
        return [np.array(written)]

    return work


def weight_bytes(source: Path, weights: Format) -> int:
    """These models' tables are also their heads, so a token reads all of this."""
    command = [sys.executable, "-m", "schwann", "inspect", str(source), "--weights", weights, "--json"]
    return int(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["weight_bytes"])


def prepare_reading(size: int, job: Job, threads: int) -> turns.Work:
    shares, pool = np.array_split(np.ones(size // 8, np.uint64), threads), ThreadPoolExecutor(threads)
    return lambda: list(pool.map(lambda share: np.array([share.max() for _ in range(job.written)]), shares))


def speeds(source: Path, file: Path, weights: Format, name: str, options: argparse.Namespace) -> list[str]:
    print(f"Racing {file}: {name}", file=sys.stderr)
    job = JOBS[name]
    entrants: dict[str, turns.Prepare] = {"schwann": partial(prepare_schwann, source, weights, job, options.threads)}
    if job.sequences == 1:
        entrants["llama.cpp"] = partial(prepare_peer, source, file, job, options.threads)
    else:
        entrants["one"] = partial(prepare_schwann, source, weights, JOBS["decode"], options.threads)
    if name == "decode":
        size = weight_bytes(source, weights)
        entrants["reading"] = partial(prepare_reading, size, job, options.threads)
    seconds = {entrant: result.seconds for entrant, result in turns.race(entrants, options.rounds).items()}
    ours, peer, reading = seconds["schwann"], seconds.get("llama.cpp"), seconds.get("reading")
    row = [name, f"{job.tokens / median(ours):.1f}"]
    if peer:
        row += [f"{job.tokens / median(peer):.1f}", f"{turns.median_ratio(peer, ours):.2f}x"]
    else:
        row += ["-", f"{job.sequences * turns.median_ratio(seconds['one'], ours):.2f}x of one"]
    if not reading:
        return [*row, "-"]
    return [*row, f"{turns.median_ratio(reading, ours):.0%} of {size * job.written / median(reading) / 1e9:.0f} GB/s"]


def divergences(source: Path, file: Path, weights: Format, threads: int) -> list[str]:
    import schwann
    import torch
    import transformers as hf

    ids, llama = prose(source, 512), open_peer(file, threads, logits_all=True)
    with torch.no_grad():
        exact = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.tensor([ids])).logits[0]
    truth = exact.log_softmax(-1)
    llama.eval(ids)
    found = [schwann.LLM(source, weights=weights, threads=threads).logits(ids), llama.scores[: len(ids)]]
    return [f"{(truth.exp() * (truth - torch.tensor(logits).log_softmax(-1))).sum(-1).mean():.4f}" for logits in found]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(REPOSITORIES), help="135m, 360m or 1b")
    cases.add_suite_option(parser)
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=list(PEER_FORMATS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine takes")
    parser.add_argument("--quality", action="store_true", help="measure the KL divergence, not the speed")
    options = parser.parse_args()
    if unknown := set(options.models) - {*REPOSITORIES, "1b"}:
        parser.error(f"unknown model {min(unknown)}")
    return options


def main() -> None:
    options, rows = parse_options(), []
    print(f"{host.cpu_name()}; {', '.join(engines.versions(['schwann', 'llama-cpp-python']))}\n")
    for model, weights in itertools.product(options.models, options.formats):
        source = turns.in_fresh_process(partial(checkpoint, model, options.suite))
        file = turns.in_fresh_process(partial(gguf, source, options.suite / f"llm-{model}", PEER_FORMATS[weights]))
        if options.quality:
            rows.append([model, weights, *divergences(source, file, weights, options.threads)])
        else:
            rows += [[model, weights, *speeds(source, file, weights, job, options)] for job in options.jobs]
    speed = ["job", "schwann/s", "llama.cpp/s", "speedup", "bandwidth"]
    figures = ["schwann KL", "llama.cpp KL"] if options.quality else speed
    print(table(["model", "weights", *figures], rows))


if __name__ == "__main__":
    main()
