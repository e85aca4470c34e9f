"""Language models whose quantization is fitted to their activations, with and without samples."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers as hf

import chat_model
import schwann
from commands import execute

TOKENS = chat_model.tokens(100)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
T5_SIZES = {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}


def saved(model, has_tokenizer=True):
    model.save_pretrained("model")
    for file in chat_model.FOLDER.glob("tokenizer*.json") if has_tokenizer else []:
        shutil.copy(file, "model")
    return model.eval()


def seeded(kind, **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **{"vocab_size": 300} | settings)
    return (hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM).from_config(config)


def error(model, **options):
    source = {"source": TOKENS} if model.config.is_encoder_decoder else {}
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        expected = model(ids, **({"decoder_input_ids": ids} if source else {})).logits[0].numpy()
    found = schwann.LLM("model", **options).logits(TOKENS, **source)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", SIZES | {"tie_word_embeddings": True}),
        ("llama", SIZES | {"hidden_size": 80, "max_position_embeddings": 100}),
        ("gpt2", {"n_embd": 96, "n_layer": 2, "n_head": 3}),
        ("gpt_neox", SIZES),
        ("t5", T5_SIZES),
    ],
)
def test_any_layout_of_weights_keeps_its_logits(kind, settings):
    model = saved(seeded(kind, **settings))
    assert error(model, weights="int8") < 0.025
    assert error(model, weights="int4") < 0.13
    assert error(model, weights="int4", auto_cast="none") < 0.13


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_channels_with_large_activations_cost_no_accuracy(has_tokenizer):
    """The same function, but with some inputs of each matmul a hundred times as large."""
    model = seeded("llama", **SIZES)
    before = error(saved(model, has_tokenizer), weights="int8")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[::20] *= 100
            for linear in [layer.mlp.gate_proj, layer.mlp.up_proj]:
                linear.weight[:, ::20] /= 100
    assert error(saved(model, has_tokenizer), weights="int8") < 1.3 * before


def test_weights_that_are_zero_or_not_finite_compile():
    model = seeded("llama", **SIZES)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.zero_()
    assert error(saved(model), weights="int4", samples=[topics["for"]]) < 0.13
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    saved(model)
    assert np.isnan(schwann.LLM("model", weights="int4", samples=[topics["for"]]).logits(TOKENS)).all()


def divergence(expected, found):
    truth, own = (torch.as_tensor(logits).double().log_softmax(-1) for logits in [expected, found])
    return (truth.exp() * (truth - own)).sum(-1).mean().item()


def test_samples_lessen_the_divergence_and_report_it():
    model = saved(seeded("llama", **SIZES, initializer_range=0.1))
    texts = [topics["types"][start : start + 400] for start in range(0, 3200, 400)]
    schwann.compile("model", weights="int4", samples=texts).save("fitted.schwann")
    fitted, plain = schwann.LLM("fitted.schwann"), schwann.LLM("model", weights="int4")

    held_out = plain.tokenize(texts[1])
    with torch.no_grad():
        expected = model(torch.tensor([held_out])).logits[0]
    logits = fitted.logits(held_out)
    accuracy = schwann.load("fitted.schwann").precision["accuracy"]
    assert accuracy["kl_divergence"] == pytest.approx(divergence(expected, logits), rel=1e-2)
    assert accuracy["top1_agreement"] == pytest.approx(np.mean(logits.argmax(1) == expected.argmax(1).numpy()))
    assert accuracy["kl_divergence"] < 0.85 * divergence(expected, plain.logits(held_out))


def test_the_command_reports_on_a_text_file():
    saved(seeded("llama", **SIZES))
    Path("notes.txt").write_text(topics["for"], encoding="utf-8")
    report = execute("compile", "model", "--weights", "int4", "--samples", "notes.txt", "-o", "fitted.schwann").stderr
    assert "KL" in report and "agree with f32" in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": [{"tokens": np.zeros(3, np.int64)}]}, "samples of a language model are texts"),
        ({"samples": ["Hello"], "max_error": 0.1}, "takes no error budget"),
        ({"samples": []}, "no samples"),
    ],
)
def test_unusable_samples_are_refused(options, message):
    saved(seeded("llama", **SIZES))
    with pytest.raises(schwann.Error, match=message):
        schwann.compile("model", weights="int4", **options)
