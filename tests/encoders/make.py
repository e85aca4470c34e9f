"""Saves a seeded miniature of each family of encoders, and the answers that the real libraries give for inputs.json.

pip install pillow sentence-transformers torch torchvision
python make.py
"""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

HERE = Path(__file__).parent
INPUTS = json.loads((HERE / "inputs.json").read_text())
TEXTS, QUERY, PHOTOS = INPUTS["texts"], INPUTS["query"], ["wide.png", "tall.png"]

# The special tokens have the ids that RoBERTa and MPNet expect.
PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "the", "cat", "query", ":", ".", "?"]
PIECES += [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
TOKENS = {"vocab_size": len(PIECES), "pad_token_id": 1, "max_position_embeddings": 48}
BERT = {**LAYERS, **TOKENS}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}
VIT = {**LAYERS, "image_size": 16, "patch_size": 4}
MOODS = {"id2label": {0: "sad", 1: "calm", 2: "glad"}}
# As in ImageNet, two labels share a name.
THINGS = {"id2label": {0: "crane", 1: "cat", 2: "crane", 3: "cup"}}
RAW = {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}

MODELS = {
    "bert": (hf.BertModel, hf.BertConfig(**BERT)),
    "bert-dense": (hf.BertModel, hf.BertConfig(**BERT, hidden_act="gelu_new")),
    "bert-reranker": (hf.BertForSequenceClassification, hf.BertConfig(**BERT, **RAW)),
    "distilbert": (
        hf.DistilBertForSequenceClassification,
        hf.DistilBertConfig(**TOKENS, **MOODS, dim=16, n_layers=2, n_heads=2, hidden_dim=12),
    ),
    "roberta": (
        hf.RobertaForSequenceClassification,
        hf.RobertaConfig(**BERT, **MOODS, type_vocab_size=1, problem_type="multi_label_classification"),
    ),
    "xlm-roberta": (hf.XLMRobertaForMaskedLM, hf.XLMRobertaConfig(**BERT, type_vocab_size=1)),
    "mpnet": (hf.MPNetForMaskedLM, hf.MPNetConfig(**BERT)),
    "mpnet-reranker": (hf.MPNetForSequenceClassification, hf.MPNetConfig(**BERT, num_labels=1)),
    "vit": (hf.ViTForImageClassification, hf.ViTConfig(**VIT, **THINGS)),
    "vit-base": (hf.ViTModel, hf.ViTConfig(**VIT, qkv_bias=False)),
    "resnet": (hf.ResNetForImageClassification, hf.ResNetConfig(**RESNET, **THINGS)),
    "resnet-base": (
        hf.ResNetModel,
        hf.ResNetConfig(**RESNET, layer_type="basic", downsample_in_first_stage=True, hidden_act="silu"),
    ),
}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
# As the published checkpoints have them.
PROCESSORS = {
    "vit": {"do_normalize": True, "do_resize": True, "size": 16},
    "resnet": {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, "size": 28, **IMAGENET},
}


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def save_photos():
    """Noise over a gradient, which shows any fault in resizing."""
    for name, shape in zip(PHOTOS, [(41, 67, 3), (53, 35, 3)], strict=True):
        noise = np.random.default_rng(0).integers(0, 2, shape) * 127
        Image.fromarray((noise + np.linspace(0, 128, shape[1])[:, None]).astype(np.uint8)).save(HERE / name)


def save_model(folder, model_class, config):
    torch.manual_seed(0)
    model = model_class(config)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_positive = tensor.ndim == 1 and key.endswith(("weight", "running_var"))
            torch.nn.init.normal_(tensor, mean=float(is_positive), std=0.1 if tensor.ndim == 4 else 0.25)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)


def save_tokenizer(folder, family):
    """`tokenizer.json` keeps a limit and a padding that are not the model's."""
    tokenizer = hf.BertTokenizer(vocab={piece: id for id, piece in enumerate(PIECES)}).backend_tokenizer
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8, pad_id=1)
    if family == "distilbert":
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
        settings = {"do_lower_case": True, "model_input_names": ["input_ids", "attention_mask"], "model_max_length": 40}
        write(folder / "tokenizer_config.json", settings)
        return
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    settings = {"tokenizer_class": "BertTokenizer", "model_input_names": names, "model_max_length": 40}
    write(folder / "tokenizer_config.json", settings)


def save_older_modules(folder):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    write(folder / "modules.json", listed)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": False})
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    write(folder / "1_Pooling/config.json", pooling)


def save_newer_modules(folder):
    steps = [
        modules.Transformer(str(folder), max_seq_length=20),
        modules.Pooling(16, ("mean", "cls"), include_prompt=False),
        modules.Dense(32, 12),
        modules.Dense(12, 6, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=steps, prompts={"query": "query: "}, default_prompt_name="query")
    model.save(str(folder), create_model_card=False)


def scores(pipeline, inputs, count):
    """Best first."""
    return [[label["score"] for label in labels] for labels in pipeline(inputs, top_k=count)]


@torch.no_grad()
def text_answers(folder, model_class, config):
    tokens = hf.AutoTokenizer.from_pretrained(folder)(TEXTS[:3], padding=True, truncation=True, return_tensors="pt")
    classifies = "Classification" in model_class.__name__
    model = (model_class if classifies else hf.AutoModel).from_pretrained(folder)
    yield from ((f"input.{name}", tensor) for name, tensor in tokens.items())
    yield "output", model(**tokens)[0]
    if not classifies:
        yield "embed", SentenceTransformer(str(folder)).encode(TEXTS)
    elif config.num_labels == 1:
        yield "rerank", CrossEncoder(str(folder)).predict([(QUERY, text) for text in TEXTS])
    else:
        pipeline = hf.pipeline("text-classification", str(folder), truncation=True)
        yield "classify", scores(pipeline, TEXTS, config.num_labels)
        yield "pairs", scores(pipeline, [{"text": QUERY, "text_pair": text} for text in TEXTS], config.num_labels)


@torch.no_grad()
def image_answers(folder, model_class, config):
    photos = [Image.open(HERE / name) for name in PHOTOS]
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(photos, return_tensors="pt")["pixel_values"]
    outputs = model_class.from_pretrained(folder)(pixels)
    yield "input.pixel_values", pixels
    yield "output", outputs[0]
    if "Classification" in model_class.__name__:
        pipeline = hf.pipeline("image-classification", str(folder), image_processor=processor)
        yield "classify", scores(pipeline, photos, config.num_labels)
    else:
        yield "embed", outputs[0][:, 0] if config.model_type == "vit" else outputs.pooler_output.flatten(1)


def pooled_answers(folder):
    for mode in modules.Pooling.POOLING_MODES:
        steps = [modules.Transformer(str(folder), max_seq_length=16), modules.Pooling(16, mode)]
        yield f"pooling.{mode}", SentenceTransformer(modules=steps).encode(TEXTS, prompt="the cat ")


if __name__ == "__main__":
    save_photos()
    for name, (model_class, config) in MODELS.items():
        folder = HERE / name
        save_model(folder, model_class, config)
        if config.model_type in PROCESSORS:
            write(folder / "preprocessor_config.json", PROCESSORS[config.model_type])
        else:
            save_tokenizer(folder, config.model_type)
        if name == "bert":
            save_older_modules(folder)
        if name == "bert-dense":
            save_newer_modules(folder)
        answers = dict(
            (image_answers if config.model_type in PROCESSORS else text_answers)(folder, model_class, config)
        )
        answers |= dict(pooled_answers(folder)) if name == "bert" else {}
        np.savez_compressed(folder / "expected.npz", **{key: np.asarray(value) for key, value in answers.items()})
