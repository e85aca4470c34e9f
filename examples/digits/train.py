"""Trains a small CNN to read 8x8 handwritten digits, and writes model.onnx and inputs.npz beside this file.

    pip install torch onnx onnxscript onnxruntime scikit-learn
    python train.py

Input:   image          float32[batch, 1, 8, 8], from 0 (paper) to 1 (ink)
Outputs: digit          int64[batch]
         probabilities  float32[batch, 10]

inputs.npz holds ten held-out images that show 0 to 9 in order.

The data is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, as bundled with
scikit-learn.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

MODEL = Path(__file__).with_name("model.onnx")
INPUTS = Path(__file__).with_name("inputs.npz")
SEED = 0
EPOCHS = 20
BATCH_SIZE = 32
DIGITS = 10
FULL_INK = 16


def halving_block(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


class DigitReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Sequential(
            halving_block(1, 16), halving_block(16, 32), nn.Flatten(), nn.Linear(32 * 2 * 2, DIGITS)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.logits(image).softmax(dim=1)
        return probabilities.argmax(dim=1), probabilities


def train(images: Tensor, labels: Tensor) -> DigitReader:
    reader = DigitReader()
    optimizer = torch.optim.AdamW(reader.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).tensor_split(len(images) // BATCH_SIZE):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(reader.logits(images[batch]), labels[batch]))
            optimizer.step()
        schedule.step()
    return reader.eval()


def export(reader: DigitReader, example: Tensor) -> None:
    torch.onnx.export(
        reader,
        (example,),
        MODEL,
        input_names=["image"],
        output_names=["digit", "probabilities"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    model = onnx.load(MODEL)
    strip_notes(model)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, MODEL)


def strip_notes(model: onnx.ModelProto) -> None:
    """The exporter's notes hold stack traces, with this machine's paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # the order of sums, and so the weights, depend on the thread count

    data = load_digits()
    images = (data.images[:, None] / FULL_INK).astype(np.float32)
    train_images, held_images, train_labels, held_labels = train_test_split(
        images, data.target, test_size=0.2, stratify=data.target, random_state=SEED
    )
    samples = np.stack([held_images[held_labels == digit][0] for digit in range(DIGITS)])
    export(train(torch.from_numpy(train_images), torch.from_numpy(train_labels)), torch.from_numpy(samples))
    np.savez(INPUTS, image=samples)

    # The exported file is what ships, so it is what gets scored.
    session = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    [guesses] = session.run(["digit"], {"image": held_images})
    right = guesses == held_labels
    print(f"Held-out accuracy: {right.mean():.1%} ({right.sum()} of {right.size})")
    [guesses] = session.run(["digit"], {"image": samples})
    if guesses.tolist() != list(range(DIGITS)):
        sys.exit(f"{INPUTS.name} shows 0 to 9, but the model reads {guesses}")


if __name__ == "__main__":
    main()
