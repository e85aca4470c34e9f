"""Fine-tunes a pretrained ViT on scikit-learn's digits, with `schwann train` and with the same recipe in PyTorch.

    python finetune.py [--model google/vit-base-patch16-224] [--images 500] [--held-out 300]

Each draws its own new head and its own order of the images.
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


def with_pytorch(folder: Path, name: str) -> float:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    model = hf.AutoModelForImageClassification.from_pretrained(name, num_labels=10, ignore_mismatched_sizes=True)
    processor = hf.AutoImageProcessor.from_pretrained(name)

    def batches(part: str) -> Any:
        files = sorted((folder / part).glob("*/*.png"))
        for places in torch.randperm(len(files)).split(BATCH):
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
