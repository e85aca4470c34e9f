"""Races schwann at embedding sentences with all-MiniLM-L6-v2: texts in, vectors out.

    python embed.py [--sentences 2000] [--threads 1 2] [--batch-sizes 8 16 32 64] [--rounds 5]

The sentences are from Python's own reference manual. The peers are sentence-transformers, and ONNX Runtime behind
`tokenizers`. Both sort by length, and each runs at the batch size that is its fastest in a trial. The speedup is over
the faster peer. The cosine is that of the worst sentence, against sentence-transformers; if one is 0.9999 or less,
this exits with 1.
"""

import argparse
import os
import random
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Literal

import numpy as np

import engines
import host
import turns
from cases import Array
from command import new_parser, positive, table

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
REFERENCE = "sentence-transformers"
LEAST_COSINE = 0.9999
TRIAL_ROUNDS = 2


def all_sentences() -> list[str]:
    """Each once, in a seeded order. Code, grammar and tables are left out."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    found = {sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.:?]) (?=[A-Z(])", paragraph)}
    prose = sorted(text for text in found if text.count(" ") >= 2 and not re.search(r">>>|::=|---|===|\*\*\*", text))
    random.Random(0).shuffle(prose)
    return prose


def prepare_schwann(auto_cast: Literal["none", "matmult"], texts: list[str], threads: int) -> turns.Work:
    import schwann

    model = schwann.compile(CHECKPOINT, auto_cast=auto_cast, threads=threads)
    return lambda: [model.embed(texts)]


def prepare_sentence_transformers(texts: list[str], threads: int, batch_size: int) -> turns.Work:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(CHECKPOINT, device="cpu")
    return lambda: [model.encode(texts, batch_size=batch_size, show_progress_bar=False)]


def prepare_onnxruntime(texts: list[str], threads: int, batch_size: int) -> turns.Work:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model = engines.load("onnxruntime", Path(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx")), threads)
    tokenizer = Tokenizer.from_file(hf_hub_download(CHECKPOINT, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def embed(batch: list[list[int]]) -> Array:
        lengths = np.array([len(tokens) for tokens in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(batch)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ model(inputs)[0])[:, 0]
        vectors: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    def work() -> list[Array]:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(ids) for ids in tokens])
        batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
        vectors = np.concatenate([embed([tokens[place] for place in batch]) for batch in batches])
        return [vectors[np.argsort(order)]]

    return work


PEERS: dict[str, Callable[[list[str], int, int], turns.Work]] = {
    REFERENCE: prepare_sentence_transformers,
    "onnxruntime": prepare_onnxruntime,
}


def best_batch_size(peer: str, texts: list[str], threads: int, sizes: list[int]) -> int:
    if len(sizes) == 1:
        return sizes[0]
    print(f"Trying batch sizes for {peer}, threads: {threads}", file=sys.stderr)
    results = turns.race({str(size): partial(PEERS[peer], texts, threads, size) for size in sizes}, TRIAL_ROUNDS)
    return min(sizes, key=lambda size: min(results[str(size)].seconds))


def run_heat(texts: list[str], threads: int, options: argparse.Namespace) -> tuple[list[list[str]], float]:
    """Gives the rows of the report, and the worst cosine."""
    # The engines' processes inherit these. Left alone, the peers would tokenize and pool on all cores.
    os.environ.update(RAYON_NUM_THREADS=str(threads), OMP_NUM_THREADS=str(threads))
    sizes = {peer: best_batch_size(peer, texts, threads, options.batch_sizes) for peer in PEERS}
    entrants: dict[str, turns.Prepare] = {
        "schwann": partial(prepare_schwann, "none", texts, threads),
        "schwann, auto-cast matmult": partial(prepare_schwann, "matmult", texts, threads),
        **{peer: partial(PEERS[peer], texts, threads, size) for peer, size in sizes.items()},
    }
    print(f"Racing, threads: {threads}", file=sys.stderr)
    results = turns.race(entrants, options.rounds)
    cosines = {name: least_cosine(result.outputs[0], results[REFERENCE].outputs[0]) for name, result in results.items()}
    rows = [
        [
            name,
            str(threads),
            str(sizes.get(name, "-")),
            f"{len(texts) / median(result.seconds):.0f}",
            f"{min(turns.median_ratio(results[peer].seconds, result.seconds) for peer in PEERS):.2f}x",
            f"{result.peak_mb:.0f}",
            f"{cosines[name]:.7f}",
        ]
        for name, result in results.items()
    ]
    return rows, float(np.min(list(cosines.values())))


def least_cosine(found: Array, reference: Array) -> float:
    ours, theirs = found.astype(np.float64), reference.astype(np.float64)
    return float(((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min())


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--sentences", type=positive, default=2000, metavar="N")
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N")
    parser.add_argument("--batch-sizes", nargs="+", type=positive, default=[8, 16, 32, 64], metavar="N")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine takes")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    versions = engines.versions(["schwann", *PEERS])
    texts = all_sentences()[: options.sentences]
    if len(texts) < options.sentences:
        sys.exit(f"this Python's manual has only {len(texts)} sentences; ask for fewer with --sentences")
    heats = [run_heat(texts, threads, options) for threads in options.threads]

    words = [len(text.split()) for text in texts]
    print(f"{host.cpu_name()}; {', '.join(versions)}")
    print(f"{len(texts)} sentences of {min(words)} to {max(words)} words, {np.mean(words):.1f} on average\n")
    header = ["engine", "threads", "batch size", "sentences/s", "speedup", "MB", "cosine"]
    print(table(header, [row for rows, _ in heats for row in rows]))
    if not all(cosine > LEAST_COSINE for _, cosine in heats):
        sys.exit(f"the vectors disagree: every cosine must be over {LEAST_COSINE}")


if __name__ == "__main__":
    main()
