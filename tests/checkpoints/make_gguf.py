"""Writes GGUF files of the miniatures that make.py saved, and a sample of each quantized type.

pip install gguf torch transformers
python make_gguf.py
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from make import HERE, load, logits

FOLDER = HERE / "gguf"
# Where a block of each type has its 16-bit floats.
HALVES = {
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q8_0: [0],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_settings(writer, model):
    config, rope = model.config, model.config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if hasattr(config, "head_dim"):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())


def add_pieces(writer):
    """A SentencePiece vocabulary in which "abc" is cut differently by score than from the left."""
    pieces = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁ab", "▁c"]
    tokens = ["<unk>", "<s>", "</s>", "<|eot_id|>", "<0xC3>", "<0xA9>", *pieces]
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([kind.UNKNOWN, *[kind.CONTROL] * 3, *[kind.BYTE] * 2, *[kind.NORMAL] * len(pieces)])
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.add_unk_token_id(0)


def add_merges(writer, rule):
    """A byte-level vocabulary whose merges of digits apply only under some rules."""
    merges = ["a b", "Ġ ab", "1 2", "12 1", "b A"]
    tokens = [
        "<think>",
        "<s>",
        "</s>",
        "Ã",
        "©",
        "Ġ",
        "a",
        "b",
        "1",
        "2",
        "A",
        "ba",
        *(m.replace(" ", "") for m in merges),
    ]
    kind = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list(tokens)
    writer.add_token_types([kind.USER_DEFINED, *[kind.CONTROL] * 2, *[kind.NORMAL] * (len(tokens) - 3)])
    writer.add_token_merges(merges)


def convert(name, kinds, rule=None, **options):
    """The matrices take `kinds` in turn. The logits are those of the values that the file holds."""
    model = load(name)
    # GGUF files Mistral under Llama, and has no place for its window.
    family, model.config.sliding_window = model.config.model_type.replace("mistral", "llama"), None
    writer = gguf.GGUFWriter(FOLDER / f"{name}.gguf", family, **options)
    add_settings(writer, model)
    add_merges(writer, rule) if rule else add_pieces(writer)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")

    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[family]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for index, (key, parameter) in enumerate(model.named_parameters()):
        kind = kinds[index % len(kinds)] if parameter.ndim == 2 else Type.F32
        stored = gguf.quantize(parameter.detach().numpy(), kind).copy()
        parameter.data = torch.tensor(gguf.dequantize(stored, kind))
        if family == "llama" and ("q_proj" in key or "k_proj" in key):
            halves = np.arange(len(stored)).reshape(-1, 2, model.config.head_dim // 2)
            stored = stored[halves.swapaxes(1, 2).ravel()]
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), stored, raw_dtype=kind)
    finish(writer)
    np.save(FOLDER / f"{name}.npy", logits(model))


def samples():
    """Random blocks of each type beside their values. The second block has a scale of 0."""
    writer, rng = gguf.GGUFWriter(FOLDER / "types.gguf", "samples"), np.random.default_rng(0)
    for kind, places in HALVES.items():
        blocks = rng.integers(256, size=(4, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        for place in places:
            blocks[:, place : place + 2] = rng.normal(size=(4, 1)).astype(np.float16).view(np.uint8)
        blocks[1, places[0] : places[0] + 2] = 0
        rows = blocks.reshape(2, -1)
        writer.add_tensor(kind.name, rows, raw_dtype=kind)
        writer.add_tensor(f"{kind.name}.values", gguf.dequantize(rows, kind))
    finish(writer)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    convert("llama2", [Type.F16])
    convert("llama3", [Type.BF16], "llama-bpe")
    convert("mistral", [Type.BF16], "tekken")
    convert("qwen2", [Type.F32, Type.F16], "smollm", split_max_tensors=16)
    convert("qwen3", [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1], "qwen2")
    samples()
