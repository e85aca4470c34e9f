"""Races one AdamW step of `schwann.torch.Trainer` against eager PyTorch and `torch.compile`.

    python training.py [CASE...] [--threads 2] [--rounds 7] [--follow]

With `--follow` nothing is timed. It compares the losses of twenty steps with PyTorch's.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import host
import turns
from command import new_parser, positive, table

RACED = ["vit-base", "pythia-70m"]
# The learning rate for `--follow`.
RATES = {"mlp": 1e-2, "resnet-18": 1e-5, "vit-base": 3e-6, "bert-base": 1e-5, "pythia-70m": 1e-5}
WAYS = ["schwann", "schwann matmult", "eager", "inductor"]


def build(case: str) -> tuple[Any, tuple[Any, ...]]:
    """A module that returns its loss, and a batch for it. All but the MLP are pretrained."""
    import timm
    import torch
    import transformers as hf
    from torch import nn

    class Loss(nn.Module):
        def __init__(self, model: nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> Any:
            if isinstance(self.model, hf.PreTrainedModel):
                return self.model(inputs, labels=labels).loss
            return nn.functional.cross_entropy(self.model(inputs), labels)

    torch.manual_seed(0)
    images, ids = torch.randn(2, 3, 224, 224), torch.randint(30_000, (4, 128))
    model: Any
    if case == "mlp":
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        batch = torch.randn(256, 64), torch.randint(10, (256,))
    elif case == "resnet-18":
        model, batch = timm.create_model("resnet18.a1_in1k", pretrained=True), (images, torch.tensor([3, 7]))
    elif case == "vit-base":
        model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
        batch = images, torch.tensor([3, 7])
    elif case == "bert-base":
        plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = hf.AutoModelForSequenceClassification.from_pretrained("google-bert/bert-base-uncased", **plain)
        batch = ids[:, :32], torch.tensor([0, 1, 1, 0])
    else:
        model = hf.AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m", dtype=torch.float32, use_cache=False)
        batch = ids, ids.clone()
    return Loss(model).train(), batch


def stepper(way: str, case: str, rate: float, threads: int) -> Callable[[], float]:
    import schwann.torch
    import torch

    torch.set_num_threads(threads)
    module, batch = build(case)
    if way == "float64":
        module, batch = module.double(), tuple(own.double() if own.is_floating_point() else own for own in batch)
    optimizer = torch.optim.AdamW(module.parameters(), rate, fused=True)
    if way.startswith("schwann"):
        auto_cast = way.partition(" ")[2] or "none"
        trainer = schwann.torch.Trainer(module, batch, optimizer=optimizer, auto_cast=auto_cast)
        return lambda: float(trainer.step(*batch))
    forward = torch.compile(module) if way == "inductor" else module

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def prepare(way: str, case: str, threads: int) -> turns.Work:
    step = stepper(way, case, 1e-5, threads)
    return lambda: [np.array(step())]


def race(case: str, options: argparse.Namespace) -> list[list[str]]:
    results = turns.race({way: partial(prepare, way, case, options.threads) for way in options.ways}, options.rounds)
    peers = [result.seconds for way, result in results.items() if not way.startswith("schwann")]
    rows = []
    for way, result in results.items():
        speedup = min((turns.median_ratio(peer, result.seconds) for peer in peers), default=float("nan"))
        figures = [f"{median(result.seconds) * 1e3:.0f}", f"{speedup:.2f}x", f"{result.peak_mb:.0f}"]
        rows.append([f"{case}, {way}", *figures, f"{result.outputs[0]:.4f}"])
    return rows


def follow(case: str, options: argparse.Namespace) -> list[list[str]]:
    def losses(way: str) -> Any:
        step = stepper(way, case, RATES[case], options.threads)
        return np.array([step() for _ in range(20)])

    ours, theirs = losses("schwann"), losses("eager")
    gap = np.abs(ours / theirs - 1).max()
    own_gap = f"{np.abs(theirs / losses('float64') - 1).max():.1e}" if gap > 1e-3 else ""
    return [[case, f"{ours[0]:.3f}", f"{ours[-1]:.3f}", f"{gap:.1e}", own_gap]]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(RATES)}")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--rounds", type=positive, default=7, metavar="N")
    parser.add_argument("--follow", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.cases) - RATES.keys():
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(RATES)}")

    rows = []
    for case in options.cases or (RATES if options.follow else RACED):
        print(f"Training {case}", file=sys.stderr)
        rows += (follow if options.follow else race)(case, options)
    following = ["first loss", "last loss", "largest gap", "PyTorch's own, to float64"]
    print(f"{host.cpu_name()}\n")
    print(table(["case", *(following if options.follow else ["ms", "speedup", "peak MB", "second loss"])], rows))


if __name__ == "__main__":
    main()
