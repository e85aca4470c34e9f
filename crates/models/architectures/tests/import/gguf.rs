//! GGUF files: their model configs and tokenizers, and damage to them.

use std::fs;

use schwann_checkpoint::ModelConfig;
use schwann_ir::DType;
use tempfile::NamedTempFile;
use tokenizers::Tokenizer;

use crate::fixtures::{Folder, assert_refused, path};

fn stored(name: &str) -> Vec<u8> {
    fs::read(path(&format!("gguf/{name}.gguf"))).unwrap()
}

fn model_config(name: &str) -> ModelConfig {
    schwann_architectures::import(&path(&format!("gguf/{name}.gguf")), None)
        .unwrap()
        .1
}

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// The file with `new` written from `offset` bytes after the start of the first `marker`.
fn patched(name: &str, marker: &str, offset: usize, new: &[u8]) -> NamedTempFile {
    let mut bytes = stored(name);
    let at = bytes
        .windows(marker.len())
        .position(|window| window == marker.as_bytes())
        .unwrap()
        + offset;
    bytes[at..][..new.len()].copy_from_slice(new);
    file_of(&bytes)
}

#[test]
fn the_model_config_comes_from_the_metadata() {
    let model_config = model_config("llama2");
    assert_eq!(
        (
            &*model_config.architecture,
            model_config.context_length,
            model_config.vocab_size
        ),
        ("llama", 512, 24)
    );
    assert_eq!(model_config.end_tokens, [2, 3]);
    assert_eq!(
        model_config.chat_template.unwrap(),
        "{{ bos_token }}{{ messages[0].content }}"
    );
    assert_eq!(
        Vec::from_iter(model_config.special_tokens.values()),
        ["<s>", "</s>", "<unk>"]
    );
}

#[test]
fn an_end_token_is_known_by_its_text_whatever_its_kind() {
    const KINDS: &str = "tokenizer.ggml.token_type";
    // After the name come two types and a count. `<|eot_id|>` is the fourth token.
    let place = KINDS.len() + 16 + 3 * 4;
    for kind in [1, 4] {
        let model_config =
            schwann_architectures::import(patched("llama2", KINDS, place, &[kind]).path(), None)
                .unwrap()
                .1;
        assert_eq!(model_config.end_tokens, [2, 3]);
        let tokenizer: Tokenizer = model_config.tokenizer.unwrap().parse().unwrap();
        assert!(
            tokenizer
                .get_added_vocabulary()
                .is_special_token("<|eot_id|>")
        );
    }
}

#[test]
fn sampling_defaults_and_the_template_for_tools_are_read() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |name: &str, kind: u32, value: &[u8]| {
        [&text(name), &kind.to_le_bytes()[..], value].concat()
    };
    let mut entries = [
        entry("general.sampling.temp", 6, &0.5_f32.to_le_bytes()),
        entry("general.sampling.top_k", 5, &[7, 0, 0, 0]),
    ]
    .concat();
    const TEMPLATE: &str = "tokenizer.chat_template.tool_use";
    // The template's length keeps the tensors aligned.
    let template = "t".repeat(256 - entries.len() - entry(TEMPLATE, 8, &text("")).len());
    entries.extend(entry(TEMPLATE, 8, &text(&template)));
    let mut bytes = stored("llama2");
    bytes[16] += 3;
    bytes.splice(24..24, entries);
    let model_config = schwann_architectures::import(file_of(&bytes).path(), None)
        .unwrap()
        .1;
    let generation = model_config.generation;
    assert_eq!(
        (
            generation.do_sample,
            generation.temperature,
            generation.top_k
        ),
        (Some(true), Some(0.5), Some(7))
    );
    assert_eq!(model_config.tool_template, Some(template));
}

/// The tokens of `text`, joined by bars. They must decode to it again.
fn cut(model_config: &ModelConfig, text: &str) -> String {
    let tokenizer: Tokenizer = model_config.tokenizer.as_ref().unwrap().parse().unwrap();
    let encoding = tokenizer.encode(text, true).unwrap();
    assert_eq!(tokenizer.decode(encoding.get_ids(), true).unwrap(), text);
    encoding.get_tokens().join("|")
}

#[test]
fn pieces_are_joined_by_their_scores() {
    assert_eq!(
        cut(&model_config("llama2"), "abc ab cé"),
        "<s>|▁a|bc|▁ab|▁c|<0xC3>|<0xA9>"
    );
}

#[test]
fn each_pre_tokenizer_splits_in_its_own_way() {
    let renamed = |name, old, new: &str| {
        schwann_architectures::import(patched(name, old, 0, new.as_bytes()).path(), None)
            .unwrap()
            .1
    };
    let cases = [
        (
            renamed("qwen3", "qwen2", "gpt-2"),
            "b|a|<think>|bA|Ġab|12|12|Ã|©",
        ),
        (model_config("llama3"), "<s>|ba|<think>|bA|Ġab|121|2|Ã|©"),
        (model_config("qwen3"), "b|a|<think>|bA|Ġab|1|2|1|2|Ã|©"),
        (
            model_config("qwen2-00001-of-00002"),
            "b|a|<think>|bA|Ġab|1|2|1|2|Ã|©",
        ),
        (
            model_config("mistral"),
            "<s>|ba|<think>|b|A|Ġab|1|2|1|2|Ã|©",
        ),
    ];
    for (model_config, expected) in cases {
        assert_eq!(cut(&model_config, "ba<think>bA ab1212é"), expected);
    }
}

#[test]
fn a_split_model_needs_all_its_parts() {
    let [first, second] = ["qwen2-00001-of-00002.gguf", "qwen2-00002-of-00002.gguf"];
    let folder = Folder::of("gguf");
    assert_refused(
        &folder.path().join(second),
        &["one of 2 parts; give the first"],
    );
    assert_refused(
        &folder.without_file(second).path().join(first),
        &["cannot read", second],
    );
}

#[test]
fn only_quantized_files_get_a_bf16_cache() {
    for (name, dtype) in [("llama3", DType::F32), ("qwen3", DType::BF16)] {
        let graph = schwann_architectures::import(&path(&format!("gguf/{name}.gguf")), None)
            .unwrap()
            .0
            .graph;
        assert_eq!(graph.ty(graph.outputs()[1].value).dtype, dtype);
    }
}

#[test]
fn what_is_not_understood_is_named() {
    const TABLE: &str = "token_embd.weight";
    // After a tensor's name come its rank, its two sizes, its type and its offset.
    let sizes = TABLE.len() + 4;
    let kind = TABLE.len() + 20;
    let offset = TABLE.len() + 24;
    let cases: [(_, _, _, &[u8], _); 13] = [
        ("qwen3", "GGUF", 0, b"GGML", "does not start as a GGUF file"),
        ("qwen3", "GGUF", 4, &[1], "version 1"),
        ("qwen3", "GGUF", 4, &[0, 0, 0, 3], "big-endian"),
        ("qwen3", "GGUF", 8, &[255; 8], "more than 4194304 items"),
        ("qwen3", "qwen3", 0, b"mamba", "`general.architecture` in"),
        (
            "qwen3",
            "rope.freq_base",
            5,
            b"twist",
            "`qwen3.rope.twistbase` in",
        ),
        (
            "llama2",
            "linear",
            0,
            b"curved",
            "\"curved\", but only these are supported: none, linear, yarn",
        ),
        ("qwen3", "qwen2", 0, b"other", "`tokenizer.ggml.pre` in"),
        (
            "qwen3",
            "output.weight",
            0,
            b"pooler",
            "`blk.0.attn_output.weight` of",
        ),
        (
            "llama3",
            "rope_freqs",
            0,
            b"more",
            "has no place in this architecture",
        ),
        ("qwen3", TABLE, kind, &[16], "has the type IQ2_XXS"),
        ("qwen3", TABLE, sizes, &[33], "not whole blocks"),
        (
            "qwen3",
            TABLE,
            offset,
            &[255; 8],
            "beyond the end of the file",
        ),
    ];
    for (name, marker, offset, new, cause) in cases {
        assert_refused(patched(name, marker, offset, new).path(), &[cause]);
    }
}

#[test]
fn a_file_that_is_cut_short_is_damaged() {
    let whole = stored("llama3");
    for len in (0..whole.len() - 32).step_by(37) {
        assert_refused(file_of(&whole[..len]).path(), &["is damaged"]);
    }
}

#[test]
fn any_byte_of_the_header_may_be_wrong() {
    const HEADER: usize = 2600;
    let mut bytes = stored("qwen3");
    let file = NamedTempFile::new().unwrap();
    for at in 0..HEADER {
        bytes[at] ^= 0x81;
        fs::write(&file, &bytes).unwrap();
        match schwann_architectures::import(file.path(), None) {
            Ok((module, _)) => module.graph.verify().unwrap(),
            Err(error) => assert!(
                error.to_string().contains(file.path().to_str().unwrap()),
                "{error}"
            ),
        }
        bytes[at] ^= 0x81;
    }
}
