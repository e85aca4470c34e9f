"""Seeded miniatures of the families that vary Llama, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import commands
import schwann

TOKENS = np.random.default_rng(0).integers(3, 90, 300).tolist()
SIZES = {
    "vocab_size": 90,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [4.0] * 6}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 64}
MINISTRAL = {
    "head_dim": 8,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 16,
}
SETTINGS = {
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "mixtral": EXPERTS | {"sliding_window": 11},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 40, "mlp_only_layers": [1], "head_dim": 8},
    "phi3": {
        "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": 400,
        "sliding_window": 50,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 13},
    "ministral3": MINISTRAL,
    "gemma3_text": GEMMA,
}
MULTIMODAL = {"gemma3": ("gemma3_text", "siglip_vision_model"), "mistral3": ("ministral3", "pixtral")}


def saved(kind):
    """Saves the miniature in the folder `model`, and returns it."""
    torch.manual_seed(0)
    if kind in MULTIMODAL:
        text, vision = MULTIMODAL[kind]
        parts = {
            "text_config": {"model_type": text} | SIZES | SETTINGS[text],
            "vision_config": {"model_type": vision} | VISION,
        }
        config = hf.AutoConfig.for_model(
            kind, **json.loads(json.dumps(parts)), **({"mm_tokens_per_image": 4} if kind == "gemma3" else {})
        )
        model = hf.AutoModelForImageTextToText.from_config(config)
    else:
        config = hf.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | SETTINGS[kind])))
        model = hf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("model")
    return model.eval()


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].numpy()


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", [*SETTINGS, *MULTIMODAL])
def test_logits_and_greedy_tokens_alone_in_a_batch_and_after_a_prefix_hit(kind):
    model, llm = saved(kind), schwann.LLM("model")
    assert error(llm.logits(TOKENS), logits_of(model)) < 1e-5
    greedy = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    written = list(llm.generate(TOKENS, **greedy).token_ids)
    assert logits_of(model, TOKENS + written[:-1])[-20:].argmax(1).tolist() == written
    assert list(llm.generate_batch([TOKENS[:7], TOKENS, TOKENS[40:]], **greedy)[1].token_ids) == written


@pytest.mark.parametrize("kind", ["granitemoe", "mixtral", "phi3", "gemma3_text"])
def test_quantized_stored_and_on_two_ranks(kind):
    expected = logits_of(saved(kind))
    assert error(schwann.LLM("model", tp_degree=2).logits(TOKENS), expected) < 1e-5
    for weights, tolerance in [("int8", 0.04), ("int4", 0.25)]:
        schwann.LLM("model", weights=weights).save("small.schwann")
        # A token whose experts are nearly tied may get another one.
        errors = [error(*rows) for rows in zip(schwann.LLM("small.schwann").logits(TOKENS), expected, strict=True)]
        assert np.median(errors) < tolerance


def test_a_gemma_config_as_it_is_published():
    expected = logits_of(saved("gemma3_text"))
    config = json.loads(Path("model/config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    scaling = {"rope_type": "linear", "factor": 8.0}
    config |= {"rope_theta": 1e5, "rope_local_base_freq": 100.0, "rope_scaling": scaling, "sliding_window_pattern": 2}
    Path("model/config.json").write_text(json.dumps(config))
    assert error(schwann.LLM("model").logits(TOKENS), expected) < 1e-5


def test_long_rope_ends_with_its_original_context():
    saved("phi3")
    with pytest.raises(schwann.Error, match="400"):
        schwann.LLM("model").logits(TOKENS * 2)


def test_calc_reads_only_the_experts_that_are_used():
    def speed(per_token):
        sizes = {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_local_experts": 8,
            "num_experts_per_tok": per_token,
        }
        Path("config.json").write_text(json.dumps({"model_type": "mixtral"} | SIZES | sizes))
        options = ["--weights", "int8", "--batch-size", 1, "--length", 16, "--bandwidth", 10, "--gflops", 4000]
        return commands.report("calc", ".", *options)["rows"][0]["tokens_per_second"]

    assert 3 < speed(2) / speed(8) < 4
