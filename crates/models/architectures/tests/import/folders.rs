//! The forms that a folder takes, and those that are refused.

use std::fs;

use schwann_checkpoint::{Error, is_checkpoint};
use schwann_ir::DType;
use serde_json::{Value, json};

use crate::driver::prefill;
use crate::fixtures::{Folder, assert_refused, floats, path, read_json, relative_error};

#[track_caller]
fn assert_same_logits(folder: Folder, name: &str) {
    let error = relative_error(
        &prefill(&folder.import().0),
        &floats(&format!("{name}/logits.npy")),
    );
    assert!(error < 1e-5, "{name}: {error}");
}

#[test]
fn older_configs_mean_the_same() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    let yarn = json!({"type": "yarn", "factor": 8.0, "beta_fast": 8, "original_max_position_embeddings": 64});
    let cases = [
        (
            "llama2",
            json!({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": null}),
        ),
        (
            "llama3",
            json!({"rope_theta": 100.0, "rope_scaling": llama3, "rope_interleaved": false, "a_note": 1}),
        ),
        (
            "qwen2",
            json!({"rope_theta": 100.0, "rope_scaling": yarn, "sliding_window": 3, "layer_types": null}),
        ),
        ("qwen3-sliding", json!({"layer_types": null})),
        ("neox", json!({"rotary_pct": 0.5, "rotary_emb_base": 10000})),
        (
            "bloom",
            json!({"hidden_size": null, "n_embed": 12, "n_head": null, "num_attention_heads": 6}),
        ),
        (
            "t5",
            json!({"scale_decoder_outputs": null, "dense_act_fn": null, "num_decoder_layers": null}),
        ),
        (
            "flan-t5",
            json!({"scale_decoder_outputs": null, "tie_word_embeddings": false, "dense_act_fn": null}),
        ),
    ];
    for (name, fields) in cases {
        assert_same_logits(
            Folder::of(name)
                .with(json!({"rope_parameters": null}))
                .with(fields),
            name,
        );
    }
}

#[test]
fn tied_embeddings_load_under_either_name_or_both() {
    const TABLE: &str = "model.embed_tokens.weight";
    for names in [vec!["lm_head.weight"], vec![TABLE, "lm_head.weight"]] {
        let folder = Folder::of("qwen3").with_names(|name| {
            if name == TABLE {
                names.clone()
            } else {
                vec![name]
            }
        });
        assert_eq!(
            folder.import().0.weights.len(),
            Folder::of("qwen3").import().0.weights.len()
        );
        assert_same_logits(folder, "qwen3");
    }
}

#[test]
fn an_untied_head_must_be_there() {
    let folder = Folder::of("qwen3").with(json!({"tie_word_embeddings": false}));
    assert_refused(folder.path(), &["`lm_head.weight`", "is missing"]);
}

#[test]
fn a_model_that_was_saved_without_its_head_loads() {
    assert_same_logits(
        Folder::of("gpt2").with_names(|name| vec![name.trim_start_matches("transformer.")]),
        "gpt2",
    );
}

#[test]
fn weights_keep_their_type() {
    let (module, _) = Folder::of("llama3").import();
    assert!(
        module
            .weights
            .values()
            .all(|weight| weight.dtype() == DType::BF16)
    );
}

#[test]
fn each_cache_is_updated_in_place() {
    for name in ["llama3", "t5"] {
        let state = Folder::of(name).import().0.graph.state();
        let names: Vec<&str> = state.iter().map(|state| &*state.name).collect();
        assert_eq!(
            names,
            [
                "cache.0.keys",
                "cache.0.values",
                "cache.1.keys",
                "cache.1.values"
            ]
        );
    }
}

#[test]
fn the_model_config_gathers_what_the_folder_says() {
    let settings = json!({
        "bos_token": {"content": "<s>"}, "eos_token": "</s>", "unk_token": null, "add_bos_token": true,
        "chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}],
    });
    let folder = Folder::of("llama2")
        .with_file(
            "generation_config.json",
            r#"{"eos_token_id": [9, 5, 50256], "min_length": 3}"#,
        )
        .with_file(
            "special_tokens_map.json",
            r#"{"eos_token": "older", "pad_token": "<pad>"}"#,
        )
        .with_file("tokenizer_config.json", format!("\u{feff}{settings}"))
        .with_file(
            "tokenizer.json",
            r#"{"model": {"type": "WordLevel", "vocab": {"older": 7}}}"#,
        );
    let model_config = folder.import().1;
    assert_eq!(
        (
            &*model_config.architecture,
            model_config.context_length,
            model_config.vocab_size
        ),
        ("llama", 512, 24)
    );
    assert_eq!(
        (model_config.end_tokens, model_config.generation.min_length),
        (vec![2, 5, 7, 9], Some(3))
    );
    assert_eq!(
        json!(model_config.special_tokens),
        json!({"bos_token": "<s>", "eos_token": "older", "pad_token": "<pad>"})
    );
    assert_eq!(
        (
            model_config.chat_template.as_deref(),
            model_config.tool_template.as_deref()
        ),
        (Some("plain"), Some("tools"))
    );
    let model_config = folder.with_file("chat_template.jinja", "newer").import().1;
    assert_eq!(
        (
            model_config.chat_template.as_deref(),
            model_config.tool_template
        ),
        (Some("newer"), None)
    );

    let (_, model_config) = Folder::of("t5").import();
    assert_eq!(
        (model_config.decoder_start, model_config.tokenizer),
        (Some(0), None)
    );
}

#[test]
fn each_family_has_its_own_default_context() {
    for (name, expected) in [
        ("llama2", 2048),
        ("mistral", 131_072),
        ("qwen2", 32_768),
        ("qwen3", 32_768),
    ] {
        let folder = Folder::of(name).with(json!({"max_position_embeddings": null}));
        assert_eq!(folder.import().1.context_length, expected, "{name}");
    }
}

#[test]
fn fields_that_are_not_understood_are_named() {
    let cases = [
        (
            "llama2",
            json!({"model_type": "mamba"}),
            "\"mamba\", but only these are supported: bloom, gemma3",
        ),
        ("llama2", json!({"model_type": null}), "is missing"),
        (
            "llama2",
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "LlamaForSequenceClassification",
        ),
        (
            "llama2",
            json!({"quantization_config": {"quant_method": "awq"}}),
            "unquantized",
        ),
        ("llama2", json!({"hidden_act": "mish"}), "\"mish\""),
        (
            "llama2",
            json!({"attn_logit_softcapping": 50.0}),
            "not supported",
        ),
        ("llama2", json!({"sliding_window": 8}), "not supported"),
        ("llama2", json!({"partial_rotary_factor": 0.5}), "must be 1"),
        (
            "llama2",
            json!({"rope_scaling": {"type": "dynamic"}}),
            "rope_scaling.type` in",
        ),
        (
            "llama2",
            json!({"rope_parameters": {"rope_type": "linear"}}),
            "rope_parameters.factor` in",
        ),
        (
            "llama2",
            json!({"rope_parameters": {"mrope_section": [2, 1, 1]}}),
            "rope_parameters.mrope_section` in",
        ),
        (
            "llama2",
            json!({"num_key_value_heads": 3}),
            "a divisor of the 2 heads",
        ),
        ("llama2", json!({"head_dim": 7}), "must make pairs"),
        ("llama2", json!({"rope_theta": 1}), "above 1"),
        ("llama2", json!({"rms_norm_eps": -1}), "a positive number"),
        ("llama2", json!({"eos_token_id": "</s>"}), "a whole number"),
        (
            "qwen2",
            json!({"layer_types": ["full_attention", "linear_attention"]}),
            "`linear_attention`",
        ),
        (
            "gpt2",
            json!({"add_cross_attention": true}),
            "not supported",
        ),
        (
            "gpt2",
            json!({"n_head": 3}),
            "a divisor of the hidden size, 16",
        ),
        ("gptj", json!({"rotary_dim": 64}), "64 of a head's 8"),
        (
            "t5",
            json!({"feed_forward_proj": "gated-mish"}),
            "gated-gelu",
        ),
        (
            "t5",
            json!({"decoder_start_token_id": 24}),
            "a token of the vocabulary",
        ),
    ];
    for (name, fields, cause) in cases {
        let field = format!("`{}", fields.as_object().unwrap().keys().next().unwrap());
        assert_refused(
            Folder::of(name).with(fields).path(),
            &[&field, "config.json", cause],
        );
    }
}

/// JSON pointers to the fields of a config, and to its rotary parameters.
fn pointers(config: &Value) -> Vec<String> {
    let within = |object: &'static str| {
        let fields = config
            .pointer(object)
            .and_then(Value::as_object)
            .into_iter()
            .flatten();
        fields.map(move |(key, _)| format!("{object}/{key}"))
    };
    within("").chain(within("/rope_parameters")).collect()
}

#[test]
fn any_field_may_be_absurd() {
    let values = json!([0, -1, 1, 3, 4096, 1 << 24, u64::MAX, 1e-300, 1e300, "", [], [[]], {"a": 1}, true, null]);
    for name in [
        "llama3", "mistral", "qwen2", "gpt2", "gptj", "neox", "opt", "bloom", "flan-t5",
    ] {
        let mut folder = Folder::of(name);
        let config = read_json(&path(name).join("config.json"));
        for pointer in pointers(&config) {
            for value in values.as_array().unwrap() {
                let mut changed = config.clone();
                *changed.pointer_mut(&pointer).unwrap() = value.clone();
                folder = folder.with_file("config.json", changed.to_string());
                match schwann_architectures::import(folder.path(), None) {
                    Ok((module, _)) => module.graph.verify().unwrap(),
                    Err(Error::Field { .. } | Error::Weight { .. }) => {}
                    Err(error) => panic!("{pointer} = {value} is not named: {error}"),
                }
            }
        }
    }
}

#[test]
fn weights_must_go_with_the_config() {
    let refused =
        |fields, words: &[&str]| assert_refused(Folder::of("llama2").with(fields).path(), words);
    refused(
        json!({"num_hidden_layers": 3}),
        &["model.layers.2.input_layernorm.weight", "is missing"],
    );
    refused(
        json!({"intermediate_size": 13}),
        &["gate_proj.weight", "[12, 16], not [13, 16]"],
    );
}

#[test]
fn damaged_files_are_named() {
    const WEIGHTS: &str = "model.safetensors";
    let whole = fs::read(path("gpt2").join(WEIGHTS)).unwrap();
    for len in [0, 7, 100, whole.len() - 1] {
        assert_refused(
            Folder::of("gpt2").with_file(WEIGHTS, &whole[..len]).path(),
            &[WEIGHTS, "is damaged"],
        );
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    assert_refused(
        Folder::of("gpt2").with_file(WEIGHTS, pointer).path(),
        &["git lfs pull"],
    );
    assert_refused(
        Folder::of("gpt2").without_file(WEIGHTS).path(),
        &[WEIGHTS, "save_pretrained"],
    );
    for name in [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
    ] {
        assert_refused(
            Folder::of("gpt2").with_file(name, "{\"a\": ").path(),
            &[name, "is damaged"],
        );
    }
}

#[test]
fn shards_must_be_in_the_folder() {
    let with_shard = |name: &str| {
        Folder::of("llama3").with_file(
            "model.safetensors.index.json",
            json!({"weight_map": {"w": name}}).to_string(),
        )
    };
    assert_refused(
        with_shard("lost.safetensors").path(),
        &["cannot read", "lost.safetensors"],
    );
    assert_refused(
        with_shard("../other.safetensors").path(),
        &["a file in the folder"],
    );
}

#[test]
fn the_cache_has_one_of_two_types() {
    let error = schwann_architectures::import(&path("gpt2"), Some(DType::I8))
        .map(drop)
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "the cache cannot hold int8; use float32 or bfloat16"
    );
}

#[test]
fn checkpoints_are_told_from_other_paths() {
    let folder = Folder::of("gpt2")
        .with_file("blob", "GGUF")
        .with_file("empty.gguf", "");
    assert!(
        ["", "blob", "empty.gguf"]
            .iter()
            .all(|name| is_checkpoint(&folder.path().join(name)))
    );
    assert!(
        !["model.safetensors", "lost.gguf"]
            .iter()
            .any(|name| is_checkpoint(&folder.path().join(name)))
    );
    assert!(!is_checkpoint(&path("gguf")));
}
