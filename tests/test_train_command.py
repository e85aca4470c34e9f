"""`schwann train` on miniatures, against transformers."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import schwann
from commands import SCHWANN, TIMEOUT, capture, execute, fails, report, succeeds

ENCODERS, CHECKPOINTS = Path(__file__).parent / "encoders", Path(__file__).parent / "checkpoints"
CHAT = Path(__file__).parent / "generation/chat"
ROWS = [("the cat is good", "yes"), ("a dog", "no"), ("it is not bad, it is good", "yes"), ("the the dog is", "maybe")]
ONE_BATCH = ["--validation", 0, "--batch-size", 64, "--optimizer", "sgd", "--weight-decay", 0, "--max-grad-norm", 0]
ONE_BATCH += ["--schedule", "constant"]


@pytest.fixture
def table():
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Text", "Label"), *ROWS])
    return "rows.csv"


@pytest.fixture
def photos():
    noise = np.random.default_rng(0)
    for place in range(12):
        (folder := Path("photos", ["dark", "light"][place % 2])).mkdir(parents=True, exist_ok=True)
        pixels = noise.integers(100, size=(40, 30, 3), dtype=np.uint8) + 150 * (place % 2)
        Image.fromarray(pixels).save(folder / f"{place}.png")
    return "photos"


def without_dropout(source):
    folder = Path(shutil.copytree(source, "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: 0.0 if "drop" in k else v for k, v in config.items()}))
    return folder


def opened(kind, folder):
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def assert_trains_as_transformers(kind, model, arguments, batch, rate):
    """A run at a rate of 0 gives the weights that both start from."""
    for output, own_rate in [("start", 0), ("end", rate)]:
        succeeds("train", model, *arguments, *ONE_BATCH, "-o", output, "--epochs", 2, "--learning-rate", own_rate)
    start, theirs, ours = opened(kind, "start"), opened(kind, "start").train(), opened(kind, "end")
    optimizer = torch.optim.SGD(theirs.parameters(), rate, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        theirs(**batch).loss.backward()
        optimizer.step()
    before, expected, found = (torch.nn.utils.parameters_to_vector(own.parameters()) for own in [start, theirs, ours])
    assert (found - expected).norm() < 2e-3 * (expected - before).norm()
    return ours


@pytest.mark.parametrize("name", ["bert", "distilbert", "mpnet", "xlm-roberta"])
def test_a_text_classifier_trains_as_in_transformers(name, table):
    model, (texts, labels) = without_dropout(ENCODERS / name), zip(*ROWS, strict=True)
    batch = hf.AutoTokenizer.from_pretrained(model)(list(texts), padding=True, truncation=True, return_tensors="pt")
    classes = torch.tensor([sorted(set(labels)).index(label) for label in labels])
    kind = hf.AutoModelForSequenceClassification
    ours = assert_trains_as_transformers(kind, model, ["--data", table], {**batch, "labels": classes}, 0.02)
    likeliest = [own[0][0] for own in schwann.compile("end").classify(list(texts))]
    assert likeliest == [ours.config.id2label[int(best)] for best in ours(**batch).logits.argmax(1)]


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_an_image_classifier_trains_as_in_transformers(name, photos):
    model, files = without_dropout(ENCODERS / name), sorted(Path(photos).glob("*/*"))
    batch = AutoImageProcessor.from_pretrained(model, backend="pil")(list(map(Image.open, files)), return_tensors="pt")
    batch["labels"] = torch.tensor([file.parent.name == "light" for file in files]).long()
    ours = assert_trains_as_transformers(hf.AutoModelForImageClassification, model, ["--data", photos], batch, 0.002)
    assert ours.config.id2label == {0: "dark", 1: "light"}


@pytest.mark.parametrize("name", ["bloom", "gpt2", "gptj", "llama3", "neox", "opt", "qwen3-sliding"])
def test_a_language_model_trains_as_in_transformers(name):
    model = without_dropout(CHECKPOINTS / name)
    words = {"type": "WordLevel", "vocab": {str(id): id for id in range(24)}, "unk_token": "0"}
    (model / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "Whitespace"}}))
    ids = np.random.default_rng(0).integers(3, 24, 24).tolist()
    Path("text.txt").write_text(" ".join(map(str, ids)))
    ids += np.ravel(json.loads((model / "config.json").read_text()).get("eos_token_id") or []).tolist()[:1]
    blocks = [torch.tensor(ids[start : start + 11]) for start in range(0, len(ids) - 1, 10)]
    labels = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-100)
    batch = {"input_ids": labels.clamp(min=0), "labels": labels}
    assert_trains_as_transformers(
        hf.AutoModelForCausalLM, model, ["--data", "text.txt", "--max-length", 10], batch, 0.02
    )


def test_a_bare_config_learns_a_text():
    Path("text.txt").write_text("one two three four five. " * 200)
    shutil.copy(CHAT / "config.json", ".")
    arguments = ["train", "config.json", "--data", "text.txt", "-o", "out", "--learning-rate", 0.01, "--max-length", 32]
    assert "--preprocessor" in fails(*arguments)
    assert report(*arguments, "--preprocessor", CHAT, "--epochs", 8)["validation"]["loss"] < 0.5
    assert schwann.LLM("out").generate("one two three", max_tokens=8, temperature=0).text.startswith(" four")
    opened(hf.AutoModelForCausalLM, "out")


def test_the_head_stays_for_its_own_labels_and_frozen_layers_stay(photos):
    arguments = ["--data", photos, "--learning-rate", 0.01, "--batch-size", 4, "--validation", photos]
    assert report("train", ENCODERS / "vit", *arguments, "-o", "first")["validation"]["accuracy"] == 1
    second = execute("train", "first", *arguments, "-o", "second", "--freeze", "vit.", "--auto-cast", "matmult")
    assert second.returncode == 0
    assert "new head" not in second.stderr
    before, after = (opened(hf.AutoModelForImageClassification, own).state_dict() for own in ["first", "second"])
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "classifier.weight",
        "classifier.bias",
    }

    events = EventAccumulator("second/logs", {"histograms": 0, "scalars": 0}).Reload()
    rates = [event.value for event in events.Scalars("train/learning_rate")]
    assert rates == pytest.approx([0.01 * (1 - step / 9) for step in range(9)])
    assert {"train/loss", "train/throughput", "validation/accuracy"} <= set(events.Tags()["scalars"])
    last = events.Histograms("parameters/classifier.weight")[-1].histogram_value
    assert (last.max, sum(last.bucket)) == (float(after["classifier.weight"].max()), after["classifier.weight"].numel())
    assert "gradients/classifier.weight" in events.Tags()["histograms"]


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(table):
    arguments = ["train", ENCODERS / "bert", "--data", table, "--epochs", 60, "--batch-size", 1, "--accumulation", 2]
    arguments += ["--learning-rate", 1e-3, "--save-every", 1, "--auto-cast-type", "fp16", "--checkpointing", "--resume"]
    succeeds(*arguments, "-o", "unbroken")
    state, kills = Path("broken/training-state.safetensors"), 0
    for delay in [0, 0.001, 0.002, 0.004, 0.007, 0.01]:
        before = state.exists() and state.stat().st_mtime_ns
        with subprocess.Popen([*SCHWANN, *map(str, arguments), "-o", "broken"], stderr=subprocess.DEVNULL) as run:
            deadline = time.monotonic() + TIMEOUT
            while (state.exists() and state.stat().st_mtime_ns) == before and run.poll() is None:
                assert time.monotonic() < deadline
            time.sleep(delay)
            run.kill()
        kills += run.returncode == -signal.SIGKILL
    assert kills > 1
    succeeds(*arguments, "-o", "broken", "--threads", 1)
    assert Path("broken/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
    assert not list(Path("broken").glob(".*"))
    assert "another `seed`" in execute(*arguments, "-o", "broken", "--seed", 1).stderr
    Path(table).write_text(Path(table).read_text().replace("a dog", "the dog"))
    assert "another `data`" in execute(*arguments, "-o", "broken").stderr


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_checkpoint(table):
    result = execute("train", ENCODERS / "bert", "--data", table, "-o", "out", *ONE_BATCH, "--learning-rate", 1e30)
    assert result.returncode == 1
    assert re.search("stopped at update 2; `out` keeps the checkpoint of update 1: .* is not finite", result.stderr)
    assert all(own.isfinite().all() for own in opened(hf.AutoModelForSequenceClassification, "out").parameters())


def test_bad_rows_and_images_are_named(photos):
    Path("rows.jsonl").write_text('{"text": "a", "stars": 10}\n{"text": "b"}\n\n{oops\n{"text": "c", "stars": 9}\n')
    Path(photos, "dark/cut.png").write_bytes(Path(photos, "dark/0.png").read_bytes()[:100])
    for model, data, named in [
        ("bert", ["rows.jsonl", "--label-column", "stars"], ["rows.jsonl:2: there is no column", "rows.jsonl:4: "]),
        ("vit", [photos], ["photos/dark/cut.png: the image is damaged"]),
    ]:
        arguments = ["train", ENCODERS / model, "--data", *data, "-o", model, "--epochs", 1]
        for result, code in [(execute(*arguments), 1), (execute(*arguments, "--skip-bad"), 0)]:
            assert result.returncode == code
            assert all(own in result.stderr for own in named), result.stderr
    assert json.loads(Path("bert/config.json").read_text())["id2label"] == {"0": "9", "1": "10"}


def classes(found):
    return {own["label"]: (own["examples"], own["held_out"]) for own in found["classes"]}


def test_spellings_of_a_label_are_one_class_and_are_counted():
    Path("a.csv").write_text("Stars,\ntext,label\na,1\na,1.0\na,+1\na,02\na,2\na,10\n" + "a " * 99 + ",1e1\n")
    Path("b.jsonl").write_text('{"text": "a", "label": 2.0}\n{"text": "a", "label": " 01"}\n')
    arguments = ["train", ENCODERS / "bert", "--data", "a.csv", "--validation", "b.jsonl", "--epochs", 1, "--json"]
    result = execute(*arguments, "-o", "out")
    found = json.loads(result.stdout)
    assert list(classes(found).items()) == [("1", (3, 1)), ("2", (2, 1)), ("10", (2, 0))]
    assert re.search(r"^class +examples +held out\n1 +3 +1\n2 +2 +1\n10 +2 +0$", result.stderr, re.MULTILINE)
    assert (
        found["truncated"] == 1 and "truncated 1 of 9 texts to the length limit, the first at a.csv:9" in result.stderr
    )
    result = execute(*arguments, "-o", "whole", "--no-truncate")
    assert result.returncode == 1 and "a.csv:9: the text has more than the limit" in result.stderr


def test_the_head_stays_for_its_own_labels_in_another_case():
    own = list(json.loads((ENCODERS / "distilbert/config.json").read_text())["id2label"].values())
    Path("a.csv").write_text("text,label\n" + "".join(f"a cat,{label.swapcase()}\n" for label in own))
    result = execute("train", ENCODERS / "distilbert", "--data", "a.csv", "-o", "out", "--epochs", 1, "--json")
    assert list(classes(json.loads(result.stdout))) == own and "new head" not in result.stderr


def test_a_missing_label_is_a_bad_row_unless_it_is_kept():
    Path("a.csv").write_text("text,label\na,EU\na,eu \na,Asia\na,NA\na,#N/A\na,None\na,\n")
    arguments = ["train", ENCODERS / "bert", "--data", "a.csv", "--validation", 0, "--epochs", 1, "-o", "out"]
    result = execute(*arguments)
    assert result.returncode == 1 and sorted(re.findall(r"a\.csv:(\d)", result.stderr)) == ["5", "6", "7", "8"]
    assert "if it is a class, give `--keep-label 'NA'`" in result.stderr
    found = report(*arguments, "--skip-bad", "--keep-label", "NA")
    assert classes(found) == {"Asia": (1, 0), "EU": (2, 0), "NA": (1, 0)}


def test_folders_of_splits_are_no_classes(photos):
    for split, names in [("train", ["dark", "light"]), ("Valid", ["Dark"]), ("test", ["light"])]:
        for name in names:
            shutil.copytree(Path(photos, name.lower()), Path("set", split, name))
    arguments = ["train", ENCODERS / "vit", "--data", "set", "--epochs", 1]
    assert classes(report(*arguments, "-o", "a")) == {"dark": (6, 6), "light": (6, 0)}
    assert classes(report(*arguments, "-o", "b", "--validation", "set/test")) == {"dark": (6, 0), "light": (6, 6)}


def test_texts_for_testing_are_not_trained_on(table):
    for file in ["train/a.csv", "train/b.csv", "dev/a.csv", "test/a.csv"]:
        Path("set", file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(table, Path("set", file))
    found = report("train", ENCODERS / "bert", "--data", "set", "-o", "out", "--epochs", 1)
    assert (found["examples"], found["held_out"]) == (2 * len(ROWS), len(ROWS))


def test_chat_data_is_refused_unless_a_column_is_named():
    turns, rest = [{"role": "user", "content": "the cat"}], {"source": "the desk at the door", "label": 1}
    files = {
        "a.jsonl": (json.dumps({"messages": turns, "text": "a cat"}), "`messages`"),
        "b.jsonl": (json.dumps({"history": turns} | rest), "turns in `history`"),
        "c.jsonl": (json.dumps({"prompt": "is it a cat", "completion": "yes"}), "`prompt` and `completion`"),
        "d.csv": ("Instruction,Output,text\nsay a,a,say a: a", "`Instruction` and `Output`"),
        "e.csv": ("chosen,rejected\na fine cat,no", "`chosen` and `rejected`"),
        "f.txt": (json.dumps({"conversations": turns}), "`conversations`"),
        "g.jsonl": ('{"text": "a cat"}\n' * 30 + json.dumps({"text": "a", "messages": turns}), "`messages`"),
        "h.jsonl": (json.dumps({"id": "first", "body": {"messages": turns}}), "turns in `body`"),
        "i.jsonl": (json.dumps({"dialog": ["a cat", "a dog"]} | rest), "turns in `dialog`"),
        "j.jsonl": (json.dumps({"contents": [{"role": "user", "parts": ["a cat"]}]} | rest), "turns in `contents`"),
        "k.jsonl": (json.dumps({"log": json.dumps(turns)} | rest), "turns in `log`"),
        "l.csv": (f'id,log,source\n1,"{turns}",the desk at the door', "turns in `log`"),
    }
    Path("set").mkdir()
    for name, (contents, _) in files.items():
        Path("set", name).write_text(contents)
    result = execute("train", CHAT, "--data", "set", "-o", "out")
    assert result.returncode == 1
    assert re.findall(r"set/([\w.]+)[:\d]* the rows hold (.*), and training", result.stderr) == [
        (name, fields) for name, (_, fields) in files.items()
    ]
    assert "turns in `history`" in execute("train", ENCODERS / "bert", "--data", "set/b.jsonl", "-o", "out").stderr
    succeeds("train", CHAT, "--data", "set/a.jsonl", "--column", "text", "-o", "out", "--epochs", 1)


def test_a_large_text_takes_little_memory():
    """A child starts with its parent's peak, so a small process measures it. The unknown prefix ends the run after the reading."""
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss >> 10)"
    peaks = []
    for count in [10, 100_000]:
        Path("text.txt").write_text("the cat sat on a mat " * count)
        arguments = ["train", str(CHAT), "--data", "text.txt", "-o", "out", "--freeze", "nothing"]
        result = capture([sys.executable, "-c", measure, *SCHWANN, *arguments])
        assert "no weight begins with" in result.stderr
        peaks.append(int(result.stdout))
    assert peaks[1] - peaks[0] < 80


def test_what_cannot_be_trained_is_refused(table):
    bert = ["train", ENCODERS / "bert", "--data", table]
    assert "holds other files" in fails(*bert, "-o", ".", "--resume")
    succeeds(*bert, "-o", "out", "--epochs", 1)
    assert "--resume" in fails(*bert, "-o", "out")
    other = shutil.copytree(ENCODERS / "bert", Path("other")) / "config.json"
    other.write_text(json.dumps(json.loads(other.read_text()) | {"hidden_act": "relu"}))
    assert "another `model`" in execute("train", "other", *bert[2:], "-o", "out", "--epochs", 1, "--resume").stderr
    Path("out/training-state.safetensors").unlink()
    assert "is over" in fails(*bert, "-o", "out", "--resume")
    assert "`Text`, `Label`" in execute(*bert, "-o", "new", "--label-column", "stars").stderr
    assert "no weight begins with `nothing`" in execute(*bert, "-o", "new", "--freeze", "nothing").stderr
    assert "folder of images for each label" in fails("train", ENCODERS / "vit", "--data", table, "-o", "new")
    assert "schwann.torch.Trainer" in fails("train", CHECKPOINTS / "t5", "--data", table, "-o", "new")


def test_analyze_lists_what_has_no_gradient(perceptron):
    assert report("analyze", perceptron, "--train")["blockers"] == []
    lstm = torch.nn.LSTM(3, 4)
    torch.onnx.export(lstm, torch.ones(5, 1, 3), "lstm.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    result = execute("analyze", "lstm.onnx", "--train")
    assert result.returncode == 1
    assert len(re.findall("`loop` at `.*LSTM.*` has no gradient", result.stdout)) == 1
