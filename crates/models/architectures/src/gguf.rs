//! Language models from GGUF files: the Llama and Qwen families.

use std::path::Path;

use schwann_checkpoint::gguf::{self, ARCHITECTURE};
use schwann_checkpoint::{Config, Encoding, ModelConfig, Result, Tensors};
use schwann_ir::{DType, Module, Tensor};

use crate::blocks::{Activation, Heads, Network, Rope, RopeStyle, Theta, Yarn};
use crate::decoders::{Biases, Llama, layer_count};

pub fn import(path: &Path, cache_dtype: Option<DType>) -> Result<(Module, ModelConfig)> {
    let (metadata, mut tensors) = gguf::read(path)?;
    let llama = read_llama(&metadata, &mut tensors)?;
    let network = Network::new(&tensors, cache_dtype);
    let mut model = llama.build(&network)?;
    let module = network.finish()?;

    // In GGUF the tensors, not the metadata, say which optional parts a model has.
    for name in tensors.stored.keys() {
        if !module.weights.contains_key(name.as_str()) {
            let problem = "has no place in this architecture; such a model is not supported";
            return Err(tensors.error(name, problem));
        }
    }
    gguf::fill_model_config(&metadata, &mut model)?;
    Ok((module, model))
}

/// The hyperparameters, from the metadata and from which tensors exist. Removes the tensor of RoPE
/// factors from `tensors`, since it is no weight.
fn read_llama(metadata: &Config, tensors: &mut Tensors) -> Result<Llama> {
    // Such files hold Hadamard-rotated weights under the usual names.
    metadata.section("prism.hadamard").refuse_unread(&[])?;
    // The converter reorders Llama's queries and keys for interleaved RoPE.
    let families = [
        ("llama", RopeStyle::Interleaved),
        ("qwen2", RopeStyle::NeoX),
        ("qwen3", RopeStyle::NeoX),
    ];
    let style = metadata.choice(ARCHITECTURE, "", &families)?;
    let config = metadata.section(metadata.required(ARCHITECTURE)?);

    let hidden_size = config.required("embedding_length")?;
    let context_length = config.required("context_length")?;
    let heads = match config.optional("attention.key_length")? {
        Some(head_dim) => Heads::with_head_dim(
            &config,
            "attention.head_count",
            "attention.key_length",
            head_dim,
        )?,
        None => Heads::from_hidden_size(&config, "attention.head_count", hidden_size)?,
    };
    if config.or("attention.value_length", heads.head_dim)? != heads.head_dim {
        return Err(config.invalid(
            "attention.value_length",
            format!("{}, as for the keys", heads.head_dim),
        ));
    }
    if !config.or("attention.causal", true)? {
        return Err(config.invalid("attention.causal", "true for a model that writes text"));
    }
    let mut rope = read_rope(&config, heads, style, context_length)?;
    rope.divide_frequencies(take_rope_factors(tensors, rope.pair_count())?);

    let has = |name: &str| tensors.stored.contains_key(name);
    let table_rows = tensors
        .stored
        .get("token_embd.weight")
        .and_then(|table| table.shape.first());
    let model = Llama {
        // Any size will do for a table that is missing or empty: it is reported when the graph asks
        // for it.
        vocab_size: table_rows.map_or(1, |&rows| rows.clamp(1, u32::MAX as usize)),
        context_length,
        hidden_size,
        intermediate_size: config.required("feed_forward_length")?,
        heads: heads.with_kv_heads(&config, "attention.head_count_kv")?,
        windows: vec![None; layer_count(&config, "block_count")?],
        rope,
        activation: Activation::Swish,
        eps: config.required("attention.layer_norm_rms_epsilon")?,
        biases: Biases {
            qkv: has("blk.0.attn_q.bias"),
            output: has("blk.0.attn_output.bias"),
            feed_forward: has("blk.0.ffn_up.bias"),
        },
        qk_norm: metadata.required::<&str>(ARCHITECTURE)? == "qwen3",
        tied: !has("output.weight"),
        variations: Default::default(),
    };
    config.refuse_unread(&["rope.scaling.finetuned", "tensor_data_layout", "vocab_size"])?;
    Ok(model)
}

fn read_rope(
    config: &Config,
    heads: Heads,
    style: RopeStyle,
    context_length: usize,
) -> Result<Rope> {
    const ROTARY_DIM: &str = "rope.dimension_count";
    const KIND: &str = "rope.scaling.type";
    let rotary_dim = Rope::checked_rotary_dim(
        config,
        ROTARY_DIM,
        config.or(ROTARY_DIM, heads.head_dim)?,
        heads.head_dim,
    )?;
    let mut rope = Rope::new(
        rotary_dim,
        config.or("rope.freq_base", Theta::DEFAULT)?,
        style,
    );

    let factor = config.either("rope.scale_linear", "rope.scaling.factor");
    let factor = if config.is_set(factor) {
        config.required(factor)?
    } else {
        1.0
    };
    let original_context = config.or("rope.scaling.original_context_length", context_length)?;
    match config.or(KIND, "linear")? {
        "none" => {}
        "linear" => rope.divide_frequencies(std::iter::repeat(factor)),
        "yarn" => rope.scale_as_yarn(&Yarn {
            factor,
            original_context,
            beta_fast: config.or("rope.scaling.yarn_beta_fast", 32.0)?,
            beta_slow: config.or("rope.scaling.yarn_beta_slow", 1.0)?,
            truncate: config.or("rope.scaling.yarn_truncate", true)?,
        }),
        _ => return Err(config.not_among(KIND, ["none", "linear", "yarn"])),
    }
    Ok(rope)
}

/// Removes the tensor in which GGUF stores Llama 3's RoPE scaling: a divisor for each of `count`
/// frequencies.
fn take_rope_factors(tensors: &mut Tensors, count: usize) -> Result<Vec<f64>> {
    const NAME: &str = "rope_freqs.weight";
    let Some(stored) = tensors.stored.remove(NAME) else {
        return Ok(Vec::new());
    };
    let factors = match stored.encoding {
        Encoding::Float(dtype) => Tensor::from_bytes(dtype, &[count], stored.data)
            .ok()
            .map(|tensor| tensor.floats()),
        _ => None,
    };
    let factors = factors.filter(|factors| factors.iter().all(|&factor| factor > 0.0));
    factors.ok_or_else(|| {
        tensors.error(
            NAME,
            format!("must hold {count} positive floats; convert the model again"),
        )
    })
}
