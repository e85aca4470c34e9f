"""Recipes for cases beyond the core suite: speech, detection, small CNNs and a recurrent network."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers as hf
from torch import nn

from cases import MODEL_FILE, Inputs

WHISPER = "openai/whisper-tiny"
Forward = Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]


class Wrapped(nn.Module):
    def __init__(self, model: nn.Module, call: Forward) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        return self.call(self.model, *args)


def noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))


def export(folder: Path, model: nn.Module, call: Forward, dynamo: bool = False, **inputs: torch.Tensor) -> Inputs:
    """Most published models come from the tracing exporter, so that is the default."""
    module, examples = Wrapped(model, call).eval(), tuple(inputs.values())
    torch.onnx.export(
        module,
        examples,
        folder / MODEL_FILE,
        input_names=list(inputs),
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def seeded(make: Callable[[], nn.Module], image: torch.Tensor) -> nn.Module:
    """A model with random weights, whose batch norms have seen one batch so that its activations keep their scale."""
    torch.manual_seed(0)
    model = make().eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(torch.cat([image, -image]))
    return model


def image_model(make: Callable[[], nn.Module], side: int, folder: Path) -> Inputs:
    image = noise(1, 3, side, side)
    return export(folder, seeded(make, image), lambda model, x: model(x), image=image)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first, self.last = self.block(3, widths[0]), nn.Conv2d(widths[0], 2, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), self.block(a, b)) for a, b in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in reversed(steps))
        self.merge = nn.ModuleList(self.block(2 * a, a) for a, _ in reversed(steps))

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        halves = ([nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()] for n in (inputs, outputs))
        return nn.Sequential(*(layer for half in halves for layer in half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.first(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.last(x)


class Detector(nn.Module):
    """One box for each cell of a feature map, a threshold on the scores, and non-maximum suppression."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = torchvision.models.mobilenet_v2().features[:14], nn.Conv2d(96, 5, 3, padding=1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cells = self.head(self.backbone(x))[0].flatten(1).T
        centers, sizes, scores = cells[:, :2] * 50, cells[:, 2:4].exp() * 10, cells[:, 4].sigmoid()
        likely = scores > 0.5
        boxes, scores = torch.cat([centers - sizes, centers + sizes], 1)[likely], scores[likely]
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept]


def lstm(folder: Path) -> Inputs:
    torch.manual_seed(0)
    return export(folder, nn.LSTM(128, 256, 2, batch_first=True), lambda model, x: model(x)[0], x=noise(1, 100, 128))


def whisper_encoder(folder: Path) -> Inputs:
    encoder = hf.WhisperModel.from_pretrained(WHISPER).encoder
    return export(folder, encoder, lambda model, x: model(x)[0], dynamo=True, features=noise(1, 80, 3000))


def whisper_decoder(folder: Path) -> Inputs:
    def logits(model: nn.Module, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return model(decoder_input_ids=tokens, encoder_outputs=(states,), use_cache=False).logits

    whisper, tokens = hf.WhisperForConditionalGeneration.from_pretrained(WHISPER), torch.arange(1000, 1016)[None]
    return export(folder, whisper, logits, dynamo=True, tokens=tokens, states=noise(1, 1500, 384))


def wav2vec2(folder: Path) -> Inputs:
    speech = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return export(folder, speech, lambda model, x: model(x).logits, audio=noise(1, 32000))


def detr(folder: Path) -> Inputs:
    detector = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return export(folder, detector, lambda model, x: model(x)[:2], dynamo=True, image=noise(1, 3, 480, 640))


RECIPES: dict[str, Callable[[Path], Inputs]] = {
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "wav2vec2": wav2vec2,
    "detr": detr,
    "mobilenet-v3": lambda folder: image_model(torchvision.models.mobilenet_v3_large, 224, folder),
    "efficientnet-b0": lambda folder: image_model(torchvision.models.efficientnet_b0, 224, folder),
    "detector": lambda folder: image_model(Detector, 320, folder),
    "unet": lambda folder: image_model(UNet, 256, folder),
    "lstm": lstm,
}
