"""Builds the benchmark suite: real models as ONNX files, with real inputs.

    python suite.py [CASE...] [--suite DIR]

Downloads the models from the Hugging Face hub and skips the cases that are already built.
Without names, builds the six core cases. To add a case, add a line to CORE or to breadth.RECIPES.
"""

import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy as np
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_image

import breadth
from cases import INPUTS_FILE, MODEL_FILE, Case, Inputs, add_suite_option
from command import new_parser
from exporting import export

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BERT = "google-bert/bert-base-uncased"


def sentences() -> list[str]:
    """English prose of natural, uneven length: the language reference that ships with Python.

    It changes between releases of Python; published figures use that of 3.11.
    """
    prose = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    return [s for s in re.split(r"(?<=\.) ", prose) if re.fullmatch(r"[A-Z][\w ,;'’“”\"().-]{30,400}", s)]


def tokens(repo: str, texts: list[str], **options: object) -> Inputs:
    encoded = hf.AutoTokenizer.from_pretrained(repo)(texts, padding=True, return_tensors="np", **options)
    return {name: np.asarray(array, np.int64) for name, array in encoded.items()}


def photo() -> Inputs:
    pixels = np.asarray(Image.fromarray(load_sample_image("flower.jpg")).resize((224, 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def minilm(texts: list[str], folder: Path) -> Inputs:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / MODEL_FILE)
    return tokens(MINILM, texts)


def classifier(repo: str, folder: Path) -> Inputs:
    return export(hf.AutoModelForImageClassification.from_pretrained(repo), photo(), "logits", folder)


def bert(folder: Path) -> Inputs:
    inputs = tokens(BERT, [" ".join(sentences()[:20])], truncation=True, max_length=128)
    return export(hf.AutoModel.from_pretrained(BERT), inputs, "last_hidden_state", folder)


def sentiment(folder: Path) -> Inputs:
    inputs = tokens(SST2, sentences()[100:116], return_token_type_ids=False)
    return export(hf.AutoModelForSequenceClassification.from_pretrained(SST2), inputs, "logits", folder)


# A recipe writes the model into the given folder and returns its inputs.
CORE: dict[str, Callable[[Path], Inputs]] = {
    "minilm-query": lambda folder: minilm(["How do I make a neural network run faster on a CPU?"], folder),
    "minilm-batch32": lambda folder: minilm(sentences()[:32], folder),
    "bert-128": bert,
    "distilbert-batch16": sentiment,
    "resnet50": lambda folder: classifier("microsoft/resnet-50", folder),
    "vit-base": lambda folder: classifier("google/vit-base-patch16-224", folder),
}
RECIPES = CORE | breadth.RECIPES


def build(case: Case) -> None:
    """The case's folder appears whole or not at all, so an interrupted build is never taken for a case."""
    suite = case.folder.parent
    suite.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=suite, prefix=".building-") as scratch:
        draft = Path(scratch, case.name)
        draft.mkdir()
        inputs = RECIPES[case.name](draft)
        np.savez(draft / INPUTS_FILE, allow_pickle=False, **inputs)
        if case.folder.exists():
            shutil.rmtree(case.folder)
        draft.rename(case.folder)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(RECIPES)}")
    add_suite_option(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in RECIPES]:
        parser.error(f"no case is named {unknown[0]}; choose from {', '.join(RECIPES)}")
    for name in options.cases or CORE:
        case = Case(options.suite / name)
        if not case.is_built():
            print(f"Building {name}", file=sys.stderr)
            build(case)


if __name__ == "__main__":
    main()
