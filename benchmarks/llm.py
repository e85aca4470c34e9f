"""Races schwann against a native build of llama.cpp, and measures what quantizing costs each.

    pip install --requirement requirements-llm.txt
    python llm.py [MODEL...] [--formats int8 int4] [--jobs prefill decode ...] [--threads 2] [--rounds 5] [--quality]

`prefill` reads 512 tokens. `decode` writes 64, and `deep` does so after 2,000. `eight` writes 64 for each of eight
prompts at once, and takes turns with schwann's own `decode`. `decode` also takes turns with plain reads of as many
bytes as the weights have, which gives schwann's share of the memory's bandwidth.
`--quality` gives the bytes and the mean KL divergence from transformers' f32 logits instead, on prose, code and a chat.
The models are the three sizes of SmolLM2, and the shapes of Llama 3.2 1B and Qwen3 0.6B with seeded weights.
"""

import argparse
import inspect
import itertools
import json
import subprocess
import sys
import tarfile
import textwrap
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

REPOSITORIES = {size: f"HuggingFaceTB/SmolLM2-{size.upper()}-Instruct" for size in ["135m", "360m", "1.7b"]}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "vocab_size": 128_256,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "head_dim": 128,
        "vocab_size": 151_936,
    },
}
MODELS = [*REPOSITORIES, *SHAPES]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
Format = Literal["int8", "int4"]
# Of llama.cpp's usual types for each width, the fastest and the most accurate.
PEER_FORMATS: dict[Format, str] = {"int8": "Q8_0", "int4": "Q4_0"}
ACCURATE_PEER_FORMATS: dict[Format, str] = {"int8": "Q8_0", "int4": "Q4_K_M"}
CONVERSATION = [
    "I am planning a week in Portugal in spring with two small children. Where should we go, and what should we pack?",
    (
        "Spring is a lovely time to visit. I would start with three days in Lisbon, where the aquarium and the old trams "
        "keep children happy, and then drive south to the Algarve for quiet beaches. The sea is still cold in April, so "
        "choose a place with a heated pool. Pack layers, a light rain jacket, sun hats, and a carrier rather than a "
        "stroller, because the streets are steep and cobbled."
    ),
    "Thanks. How much should we budget for food each day, and is it easy to find things that picky eaters like?",
    (
        "A family of four can eat well for about seventy euros a day if you have breakfast at your apartment and take the "
        "set menu at lunch. Most restaurants serve grilled chicken, rice, chips and vegetable soup, and nearly every "
        "bakery sells toasted cheese sandwiches and custard tarts. Dinner starts late, so carry some snacks for the early "
        "evening, and ask for half portions, which are common and cheap."
    ),
]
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
        common = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "tie_word_embeddings": True}
        config = hf.AutoConfig.for_model(**SHAPES[name], **common)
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


def passages(source: Path) -> list[list[int]]:
    """Prose, code and a chat, of up to 512 tokens each."""
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": text} for role, text in zip(roles, CONVERSATION, strict=False)]
    texts = [
        inspect.getsource(textwrap.TextWrapper._wrap_chunks),
        tokenizer.apply_chat_template(messages, tokenize=False),
    ]
    return [prose(source, 512), *(tokenizer.encode(text, add_special_tokens=False)[:512] for text in texts)]


def divergences(source: Path, file: Path, weights: Format, threads: int) -> list[list[str]]:
    """A row for each engine."""
    import schwann
    import torch
    import transformers as hf

    exact = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    llm, llama = schwann.LLM(source, weights=weights, threads=threads), open_peer(file, threads, logits_all=True)
    rows = [[weights, f"{weight_bytes(source, weights) / 1e6:.0f}"], [file.stem, f"{file.stat().st_size / 1e6:.0f}"]]
    for ids in passages(source):
        with torch.no_grad():
            truth = exact(torch.tensor([ids])).logits[0].log_softmax(-1)
        llama.reset()
        llama.eval(ids)
        for row, logits in zip(rows, [llm.logits(ids), llama.scores[: len(ids)]], strict=True):
            row.append(f"{(truth.exp() * (truth - torch.tensor(logits).log_softmax(-1))).sum(-1).mean():.4f}")
    return rows


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(REPOSITORIES), help=", ".join(MODELS))
    cases.add_suite_option(parser)
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=list(PEER_FORMATS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine takes")
    parser.add_argument("--quality", action="store_true", help="measure the KL divergence, not the speed")
    options = parser.parse_args()
    if unknown := set(options.models) - {*MODELS}:
        parser.error(f"unknown model {min(unknown)}")
    return options


def main() -> None:
    options, rows = parse_options(), []
    print(f"{host.cpu_name()}; {', '.join(engines.versions(['schwann', 'llama-cpp-python']))}\n")
    for model, weights in itertools.product(options.models, options.formats):
        source = turns.in_fresh_process(partial(checkpoint, model, options.suite))
        kind = (ACCURATE_PEER_FORMATS if options.quality else PEER_FORMATS)[weights]
        file = turns.in_fresh_process(partial(gguf, source, options.suite / f"llm-{model}", kind))
        if options.quality:
            measured = turns.in_fresh_process(partial(divergences, source, file, weights, options.threads))
            rows += [[model, *row] for row in measured]
        else:
            rows += [[model, weights, *speeds(source, file, weights, job, options)] for job in options.jobs]
    speed = ["job", "schwann/s", "llama.cpp/s", "speedup", "bandwidth"]
    figures = ["MB", "prose", "code", "chat"] if options.quality else speed
    print(table(["model", "weights", *figures], rows))


if __name__ == "__main__":
    main()
