"""Compares `embed`, `classify` and `rerank` on published models with the libraries that they were published for.

    python benchmarks/agreement.py [PART OF A MODEL'S NAME...]

It prints each model's worst input in f32 and in narrower types, and fails if f32 is outside the limit.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import schwann
import skimage
import sklearn.datasets
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

Array = NDArray[np.floating[Any]]
Answer = Callable[[schwann.Model], Array]

VARIANTS: dict[str, dict[str, Any]] = {
    "f32": {},
    "auto-cast matmult": {"auto_cast": "matmult"},
    "weights int8": {"weights": "int8"},
}
QUERY = "How many people live in Berlin?"
SENTENCES = [
    "Berlin has about 3.7 million inhabitants within its city limits.",
    "A quiet, funny film that stays with you for days.",
    "The plot is a mess and the acting is worse.",
    "",
    "  Spaces,\ttabs\r\nand   line breaks ",
    "Die Straßenbahn fährt um 7:45 Uhr ab. Où est la gare ? Это стоит 5 €.",
    "東京は日本の首都です。 مرحبا بالعالم 🙂 ﬁne ＡＢＣ",
    "def f(x): return x['[SEP]'] + '</s>'  # https://example.com/a?b=c",
]
# Beyond every model's length limit.
TEXTS = [*SENTENCES, sklearn.datasets.load_diabetes().DESCR + sklearn.datasets.load_breast_cancer().DESCR * 3]
PHOTOS = [
    *map(str, sorted(Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg"))),
    *(str(Path(skimage.data_dir, name)) for name in ["chelsea.png", "coffee.png", "rocket.jpg", "camera.png"]),
]


@dataclass
class Measure:
    name: str
    # Of each row.
    distance: Callable[[Array, Array], Array]
    limit: float


def cosine_distance(actual: Array, expected: Array) -> Array:
    a, b = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (actual, expected))
    return np.asarray(np.sum((a - b) ** 2, axis=1) / 2)


COSINE = Measure("1 - cosine", cosine_distance, 1e-4)
LOGIT = Measure("difference of logits", lambda a, b: np.abs(a - b), 1e-3)
PROBABILITY = Measure("difference of probabilities", lambda a, b: np.abs(a - b), 1e-2)
RELATIVE = Measure(
    "relative L2 of hidden states", lambda a, b: np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1), 1e-4
)


def embedder(name: str) -> tuple[Array, Answer]:
    return SentenceTransformer(name, device="cpu").encode(TEXTS), lambda model: model.embed(TEXTS)


def exported_embedder(_: str) -> tuple[Array, Answer]:
    """The export has no files of sentence-transformers, so its limit is the tokenizer's."""
    original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    original.max_seq_length = 512
    return original.encode(TEXTS), lambda model: model.embed(TEXTS)


def reranker(name: str) -> tuple[Array, Answer]:
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in TEXTS])
    return expected, lambda model: model.rerank(QUERY, TEXTS)


def classifier(task: str, inputs: list[str], **options: bool) -> Callable[[str], tuple[Array, Answer]]:
    def by_label(labels: list[tuple[str, float]]) -> list[float]:
        return [score for _, score in sorted(labels)]

    def compare(name: str) -> tuple[Array, Answer]:
        pipeline = transformers.pipeline(task, name, device="cpu", **options)
        count = pipeline.model.config.num_labels
        rows = [[(label["label"], label["score"]) for label in row] for row in pipeline(inputs, top_k=count)]
        return np.array([*map(by_label, rows)]), lambda model: np.array([*map(by_label, model.classify(inputs, count))])

    return compare


def hidden_states(name: str) -> tuple[Array, Answer]:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state.flatten(1).numpy()
    arrays = {key: value.numpy() for key, value in tokens.items()}
    return expected, lambda model: model.run(arrays)["last_hidden_state"].reshape(expected.shape)


CASES = [
    ("sentence-transformers/all-MiniLM-L6-v2", embedder, COSINE),
    ("Xenova/all-MiniLM-L6-v2", exported_embedder, COSINE),
    ("sentence-transformers/all-mpnet-base-v2", embedder, COSINE),
    ("intfloat/e5-small-v2", embedder, COSINE),
    ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", embedder, COSINE),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", reranker, LOGIT),
    (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        classifier("text-classification", TEXTS, truncation=True),
        PROBABILITY,
    ),
    ("microsoft/resnet-50", classifier("image-classification", PHOTOS), PROBABILITY),
    ("google/vit-base-patch16-224", classifier("image-classification", PHOTOS), PROBABILITY),
    ("FacebookAI/roberta-base", hidden_states, RELATIVE),
    ("FacebookAI/roberta-base", embedder, COSINE),
    ("FacebookAI/xlm-roberta-base", hidden_states, RELATIVE),
    ("FacebookAI/xlm-roberta-base", embedder, COSINE),
]


def answers(name: str, answer: Answer) -> Iterator[Array]:
    """In each variant, by way of an artifact."""
    for options in VARIANTS.values():
        with tempfile.TemporaryDirectory() as folder:
            schwann.compile(name, **options).save(Path(folder, "model.schwann"))
            yield answer(schwann.load(Path(folder, "model.schwann"))).astype(np.float64)


def main(wanted: list[str]) -> int:
    print(f"| Model | Measure | {' | '.join(VARIANTS)} |\n|---|---|{'--:|' * len(VARIANTS)}")
    agrees = True
    for name, compare, measure in CASES:
        if not wanted or any(part in name for part in wanted):
            expected, answer = compare(name)
            worst = [measure.distance(actual, expected.astype(np.float64)).max() for actual in answers(name, answer)]
            print(f"| {name} | {measure.name} | {' | '.join(f'{error:.0e}' for error in worst)} |", flush=True)
            agrees &= bool(worst[0] <= measure.limit)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
