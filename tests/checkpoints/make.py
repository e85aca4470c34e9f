"""Saves a seeded miniature of each family of language models, and the logits that transformers gives for tokens.json.

pip install torch transformers
python make.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers as hf

HERE = Path(__file__).parent
VOCABULARY = 24
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
LLAMA = {**TOKENS, **LAYERS, "intermediate_size": 12, "num_key_value_heads": 1}
GPT = {**TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 12, "n_positions": 64}
OPT = {**TOKENS, **LAYERS, "ffn_dim": 12, "max_position_embeddings": 64}
# A short reach, so that the tests meet every bucket.
T5 = {
    **TOKENS,
    "d_model": 12,
    "d_kv": 4,
    "d_ff": 8,
    "num_heads": 2,
    "num_layers": 2,
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 32,
}
# A short context of training, so that some frequencies are kept, some are slowed and some lie between.
SHORT = {"rope_theta": 100.0, "original_max_position_embeddings": 64}
LLAMA3 = {**SHORT, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {**SHORT, "rope_type": "yarn", "factor": 8.0, "beta_fast": 8.0}
LINEAR = {"rope_theta": 500.0, "rope_type": "linear", "factor": 4.0}

CONFIGS = {
    "llama2": hf.LlamaConfig(**LLAMA, rope_parameters=LINEAR, attention_bias=True, mlp_bias=True),
    "llama3": hf.LlamaConfig(
        **{**LLAMA, "num_attention_heads": 4, "num_key_value_heads": 2},
        head_dim=8,
        rope_parameters=LLAMA3,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ),
    "mistral": hf.MistralConfig(**LLAMA, sliding_window=7, dtype="bfloat16"),
    "qwen2": hf.Qwen2Config(**LLAMA, rope_parameters=YARN, dtype="float16"),
    "qwen3": hf.Qwen3Config(
        **{**LLAMA, "hidden_size": 32, "intermediate_size": 32}, head_dim=16, tie_word_embeddings=True, dtype="bfloat16"
    ),
    "qwen3-sliding": hf.Qwen3Config(
        **LLAMA, head_dim=4, use_sliding_window=True, sliding_window=5, max_window_layers=1, dtype="bfloat16"
    ),
    "gpt2": hf.GPT2Config(**GPT, scale_attn_by_inverse_layer_idx=True, dtype="float16"),
    "gptj": hf.GPTJConfig(**GPT, rotary_dim=6, dtype="float16"),
    "neox": hf.GPTNeoXConfig(**TOKENS, **LAYERS, intermediate_size=12, rotary_pct=0.5, dtype="float16"),
    "neox-serial": hf.GPTNeoXConfig(
        **TOKENS, **LAYERS, intermediate_size=12, rotary_pct=1.0, use_parallel_residual=False, dtype="float16"
    ),
    "opt": hf.OPTConfig(**OPT, dtype="float16"),
    "opt-post-norm": hf.OPTConfig(**OPT, do_layer_norm_before=False, word_embed_proj_dim=8, dtype="float16"),
    "bloom": hf.BloomConfig(**TOKENS, hidden_size=12, n_layer=2, n_head=6, dtype="bfloat16"),
    "t5": hf.T5Config(**T5, dtype="bfloat16"),
    "flan-t5": hf.T5Config(
        **T5, num_decoder_layers=3, feed_forward_proj="gated-gelu", tie_word_embeddings=False, dtype="bfloat16"
    ),
}


def model_class(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def load(name):
    return model_class(CONFIGS[name]).from_pretrained(HERE / name, dtype=torch.float32)


@torch.no_grad()
def logits(model):
    ids = {name: torch.tensor([row]) for name, row in json.loads((HERE / "tokens.json").read_text()).items()}
    if model.config.is_encoder_decoder:
        return model(input_ids=ids["source"], decoder_input_ids=ids["tokens"]).logits[0].numpy()
    return model(ids["tokens"]).logits[0].numpy()


def save(name, config):
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    if name == "flan-t5":
        # transformers ties the head of any fresh T5, but the published model has its own.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.3)
    shutil.rmtree(HERE / name, ignore_errors=True)
    model.save_pretrained(HERE / name, max_shard_size="5kB" if name == "llama3" else "1GB")
    (HERE / name / "generation_config.json").unlink()
    np.save(HERE / name / "logits.npy", logits(load(name)))


if __name__ == "__main__":
    tokens, source = np.random.default_rng(0).integers(VOCABULARY, size=(2, 40)).tolist()
    (HERE / "tokens.json").write_text(json.dumps({"tokens": tokens, "source": source[:37]}) + "\n")
    for name, config in CONFIGS.items():
        save(name, config)
