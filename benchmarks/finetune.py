"""Fine-tunes a pretrained ViT on scikit-learn's digits, with `schwann train` and with the same recipe in PyTorch.

    python finetune.py [--model google/vit-base-patch16-224] [--images 500] [--held-out 300]

PyTorch gets the new head and the order of the images that schwann draws from its seed, since those alone move the accuracy by
several points.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import host
from command import new_parser, positive, table

BATCH, RATE, WARMUP = 8, 2e-4, 6
WAYS = ["none", "matmult", "pytorch"]


def write_digits(folder: Path, options: argparse.Namespace) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))[: options.images + options.held_out]
    for turn, place in enumerate(order):
        own = folder / ("train" if turn < options.images else "test") / str(digits.target[place])
        own.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[place] * 255 / 16).astype(np.uint8)).save(own / f"{place}.png")


def with_schwann(folder: Path, model: str, auto_cast: str) -> float:
    settings = {"data": folder / "train", "validation": folder / "test", "output": folder / auto_cast, "epochs": 1}
    settings |= {"batch-size": BATCH, "learning-rate": RATE, "warmup": WARMUP, "auto-cast": auto_cast}
    command = [sys.executable, "-m", "schwann", "train", model, "--json"]
    report = json.loads(subprocess.check_output([*command, *(f"--{name}={own}" for name, own in settings.items())]))
    return float(report["validation"]["accuracy"])


def split_mix(state: int, *indices: int) -> int:
    """For each index in turn, that output of the SplitMix64 generator which starts at the last."""
    for index in indices:
        state = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            state = (state ^ state >> shift) * factor % 2**64
    return state


def new_weights(name: str, count: int) -> Any:
    """Standard normal, as schwann draws them for seed 0."""
    stream = split_mix(0, 0, 0)
    for byte in name.encode():
        stream = split_mix(0, stream, byte)
    radii, angles = np.array([split_mix(stream, place) >> 40 for place in range(2 * count)]).reshape(-1, 2).T / 2**24
    return np.sqrt(-2 * np.log(1 - radii)) * np.cos(2 * np.pi * angles)


def with_pytorch(folder: Path, name: str) -> float:
    import torch
    import transformers as hf

    model = hf.AutoModelForImageClassification.from_pretrained(name, num_labels=10, ignore_mismatched_sizes=True)
    head = torch.tensor(new_weights("classifier.weight", model.classifier.weight.numel())).float().view(10, -1)
    model.classifier.load_state_dict({"weight": head * model.config.initializer_range, "bias": torch.zeros(10)})
    processor = hf.AutoImageProcessor.from_pretrained(name)

    def batches(part: str) -> Any:
        files = sorted((folder / part).glob("*/*.png"))
        order = sorted(range(len(files)), key=lambda place: split_mix(0, split_mix(0, -1, 0), place) ^ 2**63)
        for places in torch.tensor(order).split(BATCH):
            pixels = processor([Image.open(files[place]).convert("RGB") for place in places], return_tensors="pt")
            yield {**pixels, "labels": torch.tensor([int(files[place].parent.name) for place in places])}

    groups = [[own for own in model.parameters() if (own.ndim > 1) == decays] for decays in [True, False]]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], RATE, fused=True)
    steps = -(-len(list(folder.glob("train/*/*.png"))) // BATCH)
    for step, batch in enumerate(batches("train")):
        for group in optimizer.param_groups:
            group["lr"] = RATE * ((step + 1) / WARMUP if step < WARMUP else 1 - (step - WARMUP) / (steps - WARMUP))
        optimizer.zero_grad()
        model.train()(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    with torch.no_grad():
        hits = [model.eval()(**batch).logits.argmax(1) == batch["labels"] for batch in batches("test")]
    return float(torch.cat(hits).float().mean())


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--images", type=positive, default=500, metavar="N")
    parser.add_argument("--held-out", type=positive, default=300, metavar="N")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="values of --auto-cast, or PyTorch")
    options = parser.parse_args()

    rows = []
    with TemporaryDirectory() as name:
        write_digits(folder := Path(name), options)
        for way in options.ways:
            start = time.perf_counter()
            accuracy = (
                with_pytorch(folder, options.model) if way == "pytorch" else with_schwann(folder, options.model, way)
            )
            rows.append([way, f"{accuracy:.1%}", f"{time.perf_counter() - start:.0f}"])
            print(*rows[-1], file=sys.stderr)
    print(f"{host.cpu_name()}\n")
    print(table(["way", "held-out accuracy", "seconds"], rows))


if __name__ == "__main__":
    main()
