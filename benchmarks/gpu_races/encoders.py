"""Inference and training of encoders for text and images, with the shapes of published models and seeded weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cases import MODEL_FILE, Array, Inputs
from gpu_races.case import (
    CAST,
    COMPILED,
    EAGER,
    FLOAT32,
    OURS,
    RESIDENT,
    THEIRS,
    TRUTH_FILE,
    Setup,
    Way,
    Ways,
    relative_error,
    warmed_up,
)

CLASSES = 1000
MINIATURE_BATCH, MINIATURE_IMAGE, MINIATURE_VOCABULARY = 3, 32, 256
VOCABULARY = 30522


def transformer_sizes(setup: Setup, width: int, layers: int) -> dict[str, int]:
    width, heads = (32, 2) if setup.is_miniature else (width, 12)
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": setup.layers(layers),
    }


def vocabulary(setup: Setup) -> int:
    return MINIATURE_VOCABULARY if setup.is_miniature else VOCABULARY


def image_size(setup: Setup) -> int:
    return MINIATURE_IMAGE if setup.is_miniature else 224


def bert(setup: Setup, width: int = 768, layers: int = 12) -> Any:
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=vocabulary(setup), **transformer_sizes(setup, width, layers))
    return BertModel(config, add_pooling_layer=False)


def minilm(setup: Setup) -> Any:
    return bert(setup, width=384, layers=6)


def distilbert(setup: Setup) -> Any:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = transformer_sizes(setup, 768, 6)
    config = DistilBertConfig(vocab_size=vocabulary(setup), hidden_dim=sizes.pop("intermediate_size"), **sizes)
    return DistilBertForSequenceClassification(config)


def vit(setup: Setup) -> Any:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=image_size(setup), num_labels=CLASSES, **transformer_sizes(setup, 768, 12))
    return ViTForImageClassification(config)


def resnet50(setup: Setup) -> Any:
    from transformers import ResNetConfig, ResNetForImageClassification

    stem = 8 if setup.is_miniature else 64
    config = ResNetConfig(
        embedding_size=stem,
        hidden_sizes=[stem * factor for factor in [4, 8, 16, 32]],
        depths=[setup.layers(depth) for depth in [3, 4, 6, 3]],
        num_labels=CLASSES,
    )
    return ResNetForImageClassification(config)


def seeded(architecture: Callable[[Setup], Any], setup: Setup) -> Any:
    """Builds a model on PyTorch's device. No bias is zero and no norm is the identity, so none can be left out."""
    torch = setup.torch()
    with torch.device(setup.torch_device):
        model = architecture(setup).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            fan_in, gain = (tensor[0].numel(), 2.0) if tensor.ndim == 4 else (tensor.shape[-1], 0.5)
            tensor.normal_(0, (gain / fan_in) ** 0.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif name.endswith("layer.2.normalization.weight"):
            # This scales a residual branch of ResNet. Near 1, the variance would double in each block.
            tensor.uniform_(0.1, 0.4)
        else:
            tensor.uniform_(0.7, 1.3)
    return model


def text(lengths: list[int], names: list[str], setup: Setup) -> Inputs:
    lengths = lengths[:MINIATURE_BATCH] if setup.is_miniature else lengths
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1, vocabulary(setup), mask.shape)
    inputs = {"input_ids": ids * mask, "token_type_ids": np.zeros_like(mask), "attention_mask": mask}
    return {name: inputs[name] for name in names}


def images(batch: int, setup: Setup) -> Inputs:
    batch = min(batch, MINIATURE_BATCH) if setup.is_miniature else batch
    shape = (batch, 3, image_size(setup), image_size(setup))
    return {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


@dataclass(frozen=True)
class Inference:
    """schwann reads the model from an ONNX file, as in the suite."""

    name: str
    architecture: Callable[[Setup], Any]
    inputs: Callable[[Setup], Inputs]
    output: str
    gigabytes: float
    sides = (OURS, THEIRS)

    def ways(self, side: str, setup: Setup) -> Ways:
        return self.ours(setup) if side == OURS else self.theirs(setup)

    def module_and_truth(self, setup: Setup) -> tuple[Any, Array]:
        from exporting import OneOutput

        torch, inputs = setup.torch(), self.inputs(setup)
        module = OneOutput(seeded(self.architecture, setup), list(inputs), self.output).eval()
        with torch.no_grad():
            truth = module(*(torch.from_numpy(x).to(setup.torch_device) for x in inputs.values())).cpu().numpy()
        setup.release_memory()
        return module, truth

    def write(self, setup: Setup, folder: Path) -> None:
        from exporting import export

        module, truth = self.module_and_truth(setup)
        np.save(folder / TRUTH_FILE, truth)
        export(module.model.cpu(), self.inputs(setup), self.output, folder)

    def ours(self, setup: Setup) -> Ways:
        import schwann

        folder, inputs = setup.model_folder(self.name, partial(self.write, setup)), self.inputs(setup)

        def way(auto_cast: Any) -> Way:
            model = schwann.compile(folder / MODEL_FILE, device=setup.device, auto_cast=auto_cast, cache=False)

            def work() -> Any:
                return model.run(inputs)[self.output]

            return Way(work, {"error": relative_error(warmed_up(work), np.load(folder / TRUTH_FILE))})

        return {CAST: partial(way, "matmult"), FLOAT32: partial(way, "none")}

    def theirs(self, setup: Setup) -> Ways:
        import torch._inductor.config

        module, truth = self.module_and_truth(setup)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        # This folds batch norms into convolutions, as schwann does.
        torch._inductor.config.freezing = True
        module = module.to(torch.bfloat16, memory_format=torch.channels_last)
        compiled = torch.compile(module, mode="reduce-overhead")
        inputs = [torch.from_numpy(x) for x in self.inputs(setup).values()]

        def upload(tensor: Any) -> Any:
            # Converting on the GPU is faster than on the host.
            tensor = tensor.to(setup.torch_device, non_blocking=True)
            return tensor.to(torch.bfloat16, memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

        def way(run: Any) -> Way:
            def work() -> Any:
                return run(*map(upload, inputs)).float().cpu().numpy()

            error = relative_error(warmed_up(work), truth)
            setup.release_memory()
            return Way(work, {"error": error})

        def resident() -> Way:
            uploaded = list(map(upload, inputs))

            def work() -> None:
                compiled(*uploaded)
                setup.synchronize()

            work()
            return Way(work, {})

        return {EAGER: partial(way, module), COMPILED: partial(way, compiled), RESIDENT: resident}


@dataclass(frozen=True)
class Training:
    """An AdamW step of an image classifier, with weights in float32. The error is that of the first three losses."""

    architecture: Callable[[Setup], Any]
    batch: int
    gigabytes: float
    sides = (OURS, THEIRS)

    def ways(self, side: str, setup: Setup) -> Ways:
        torch = setup.torch()

        class Loss(torch.nn.Module):  # type: ignore[name-defined]
            def __init__(self, model: Any) -> None:
                super().__init__()
                self.model = model

            def forward(self, pixels: Any, labels: Any) -> Any:
                return torch.nn.functional.cross_entropy(self.model(pixels).logits, labels)

        initial = Loss(seeded(self.architecture, setup)).train()
        pixels = torch.from_numpy(images(self.batch, setup)["pixel_values"])
        batch = pixels, torch.randint(CLASSES, [len(pixels)])

        def new_optimizer(module: Any) -> Any:
            return torch.optim.AdamW(module.parameters(), 1e-5, fused=True)

        def our_step() -> Callable[[], float]:
            import schwann.torch

            module = initial.cpu()
            setup.release_memory()
            optimizer = new_optimizer(module)
            trainer = schwann.torch.Trainer(
                module, batch, optimizer=optimizer, auto_cast="matmult", device=setup.device
            )
            return lambda: float(trainer.step(*batch))

        def their_step(is_mixed: bool, is_compiled: bool) -> Callable[[], float]:
            module = copy.deepcopy(initial)
            optimizer = new_optimizer(module)
            forward = torch.compile(module, mode="reduce-overhead") if is_compiled else module

            def step() -> float:
                optimizer.zero_grad()
                with torch.autocast(setup.torch_device, torch.bfloat16, enabled=is_mixed):
                    loss = forward(*(x.to(setup.torch_device, non_blocking=True) for x in batch))
                loss.backward()
                optimizer.step()
                return float(loss.detach())

            return step

        def losses(step: Callable[[], float]) -> Array:
            return np.array([step() for _ in range(3)])

        def way(new_step: Callable[[], Callable[[], float]]) -> Way:
            step = new_step()
            error = relative_error(losses(step), truth)
            setup.release_memory()
            return Way(step, {"error": error})

        truth = losses(their_step(is_mixed=False, is_compiled=False))
        setup.release_memory()
        if side == OURS:
            return {CAST: partial(way, our_step)}
        return {
            EAGER: partial(way, partial(their_step, is_mixed=True, is_compiled=False)),
            COMPILED: partial(way, partial(their_step, is_mixed=True, is_compiled=True)),
        }


# The numbers of tokens in the sentences that suite.py gives these cases.
MINILM_LENGTHS = [46, 23, 33, 16, 17, 19, 48, 30, 28, 26, 20, 28, 18, 12, 43, 27]
MINILM_LENGTHS += [40, 26, 28, 11, 26, 17, 37, 34, 27, 17, 15, 31, 9, 18, 20, 21]
DISTILBERT_LENGTHS = [51, 19, 14, 19, 18, 14, 13, 19, 13, 15, 45, 19, 13, 15, 40, 39]
BERT_INPUTS, DISTILBERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"], ["input_ids", "attention_mask"]
STATES, LOGITS = "last_hidden_state", "logits"

SUITE = [
    Inference("minilm-query", minilm, partial(text, [15], BERT_INPUTS), STATES, 1),
    Inference("minilm-batch32", minilm, partial(text, MINILM_LENGTHS, BERT_INPUTS), STATES, 1),
    Inference("bert-128", bert, partial(text, [128], BERT_INPUTS), STATES, 1.5),
    Inference("distilbert-batch16", distilbert, partial(text, DISTILBERT_LENGTHS, DISTILBERT_INPUTS), LOGITS, 1.5),
    Inference("resnet50", resnet50, partial(images, 1), LOGITS, 1.5),
    Inference("vit-base", vit, partial(images, 1), LOGITS, 1.5),
]
LARGE_BATCHES = [
    # Without a mask, PyTorch can use flash attention.
    Inference("bert-batch128", bert, partial(text, [128] * 128, ["input_ids"]), STATES, 2.5),
    Inference("vit-batch128", vit, partial(images, 128), LOGITS, 3),
    Inference("resnet50-batch128", resnet50, partial(images, 128), LOGITS, 5),
]
