"""Races `schwann.torch` against the same model from ONNX, eager PyTorch, and Inductor.

    python pytorch.py [CASE...] [--ways WAY...] [--threads 2] [--rounds 7] [--after-pytorch]

`live` and `frozen` are `torch.compile` on schwann without and with `freeze`; `inductor` and `inductor-frozen` are its own
back end without and with freezing.

With `--after-pytorch` each run follows a parallel operator of PyTorch's, whose threads then spin.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import cases
import engines
import host
import turns
from cases import Case
from command import new_parser, positive, table

MINILM = ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state")
# The class, the repository and the output that each case's ONNX file has.
SOURCES = {
    "minilm-query": MINILM,
    "minilm-batch32": MINILM,
    "bert-128": ("AutoModel", "google-bert/bert-base-uncased", "last_hidden_state"),
    "distilbert-batch16": (
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "logits",
    ),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "logits"),
    "vit-base": ("AutoModelForImageClassification", "google/vit-base-patch16-224", "logits"),
}
WAYS = ["traced", "frozen", "live", "onnx", "eager", "inductor", "inductor-frozen"]


def runner(way: str, case: Case, threads: int) -> Callable[[], Any]:
    import schwann.torch
    import torch
    import torch._inductor.config
    import transformers as hf

    from exporting import OneOutput

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    arrays = case.inputs()
    if way == "onnx":
        model = engines.import_schwann()(case.model, threads)
        return lambda: model(arrays)[0]
    kind, repository, output = SOURCES[case.name]
    module = OneOutput(getattr(hf, kind).from_pretrained(repository), list(arrays), output).eval()
    inputs = tuple(map(torch.from_numpy, arrays.values()))
    torch._inductor.config.freezing = way == "inductor-frozen"
    ways: dict[str, Callable[[], Any]] = {
        "traced": lambda: schwann.torch.trace(module, inputs),
        "frozen": lambda: torch.compile(module, backend="schwann", options={"freeze": True}),
        "live": lambda: torch.compile(module, backend="schwann"),
        "eager": lambda: module,
        "inductor": lambda: torch.compile(module),
        "inductor-frozen": lambda: torch.compile(module),
    }
    return partial(ways[way](), *inputs)


def prepare(way: str, case: Case, options: argparse.Namespace) -> turns.Work:
    import torch

    run, large = runner(way, case, options.threads), torch.zeros(1 << 17)

    def work() -> engines.Outputs:
        if options.after_pytorch:
            large.add_(1)
        return [np.asarray(run())]

    return work


def row(case: Case, options: argparse.Namespace) -> list[str]:
    print(f"Racing {case.name}", file=sys.stderr)
    results = turns.race({way: partial(prepare, way, case, options) for way in options.ways}, options.rounds)
    first, truth = results[options.ways[0]], results[options.ways[-1]].outputs[0]
    ratios = [f"{turns.median_ratio(results[way].seconds, first.seconds):.2f}x" for way in options.ways[1:]]
    error = max(np.linalg.norm(result.outputs[0] - truth) for result in results.values()) / np.linalg.norm(truth)
    return [case.name, f"{median(first.seconds) * 1e3:.1f}", *ratios, f"{error:.0e}"]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(SOURCES), help=f"any of {', '.join(SOURCES)}")
    cases.add_suite_option(parser)
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=WAYS, help="the others' times are relative to the first"
    )
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--rounds", type=positive, default=7, metavar="N")
    parser.add_argument("--after-pytorch", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.cases) - SOURCES.keys():
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(SOURCES)}")
    rows = [row(cases.find(options.suite, name), options) for name in options.cases]
    print(f"{host.cpu_name()}\n")
    print(table(["case", f"{options.ways[0]} ms", *options.ways[1:], "difference"], rows))


if __name__ == "__main__":
    main()
