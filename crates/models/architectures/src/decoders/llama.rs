//! The settings of Llama, and of its close relatives Mistral, Qwen2 and Qwen3. Most other families
//! are [`Variations`] of them. `llama_graph` builds them all.

use schwann_checkpoint::{Config, Result};

use super::llama_graph::Variations;
use crate::blocks::{Activation, Heads, Rope, Theta};

/// Which linear layers have a bias.
#[derive(Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub feed_forward: bool,
}

pub struct Llama {
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: Heads,
    /// The sliding window of each layer, or `None` for full attention.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
    pub activation: Activation,
    pub eps: f64,
    pub biases: Biases,
    /// Whether each query head and key head goes through an RMS norm.
    pub qk_norm: bool,
    /// Whether the LM head is tied to the token embeddings.
    pub tied: bool,
    pub variations: Variations,
}

/// Reads the RoPE of a model with these heads and this context length.
pub type ReadRope = fn(&Config, Heads, usize) -> Result<Rope>;

/// What transformers assumes for a family where its config is silent.
#[derive(Clone, Copy)]
struct Defaults {
    context_length: usize,
    head_dim: Option<usize>,
    kv_heads: Option<usize>,
}

const LLAMA: Defaults = Defaults {
    context_length: 2048,
    head_dim: None,
    kv_heads: None,
};
const MISTRAL: Defaults = Defaults {
    context_length: 131_072,
    head_dim: None,
    kv_heads: Some(8),
};
const QWEN2: Defaults = Defaults {
    context_length: 32_768,
    head_dim: None,
    kv_heads: Some(32),
};
const QWEN3: Defaults = Defaults {
    head_dim: Some(128),
    ..QWEN2
};

impl Llama {
    pub fn read(config: &Config) -> Result<Self> {
        config.refuse("sliding_window")?;
        Self::read_with(config, None, read_rope)
    }

    /// A Llama whose `layer_types`, or else all layers, have any sliding `window`.
    pub fn read_with(config: &Config, window: Option<usize>, read_rope: ReadRope) -> Result<Self> {
        let attention = config.or("attention_bias", false)?;
        let biases = Biases {
            qkv: attention,
            output: attention,
            feed_forward: config.or("mlp_bias", false)?,
        };
        Ok(Self {
            biases,
            ..Self::read_common(config, LLAMA, window, 0, read_rope)?
        })
    }

    pub fn read_mistral(config: &Config) -> Result<Self> {
        config.refuse_all(&["attention_bias", "mlp_bias"])?;
        Self::read_common(config, MISTRAL, window(config)?, 0, read_rope)
    }

    pub fn read_qwen2(config: &Config) -> Result<Self> {
        Ok(Self {
            biases: Biases {
                qkv: true,
                ..Biases::default()
            },
            ..Self::read_qwen(config, QWEN2)?
        })
    }

    pub fn read_qwen3(config: &Config) -> Result<Self> {
        let attention = config.or("attention_bias", false)?;
        let biases = Biases {
            qkv: attention,
            output: attention,
            feed_forward: false,
        };
        Ok(Self {
            biases,
            qk_norm: true,
            ..Self::read_qwen(config, QWEN3)?
        })
    }

    fn read_qwen(config: &Config, defaults: Defaults) -> Result<Self> {
        config.refuse("mlp_bias")?;
        let window = if config.or("use_sliding_window", false)? {
            window(config)?
        } else {
            None
        };
        Self::read_common(
            config,
            defaults,
            window,
            config.or("max_window_layers", 28)?,
            read_rope,
        )
    }

    /// Unless the config has `layer_types`, the sliding `window` applies from layer `first_sliding`
    /// on.
    fn read_common(
        config: &Config,
        defaults: Defaults,
        window: Option<usize>,
        first_sliding: i64,
        read_rope: ReadRope,
    ) -> Result<Self> {
        let hidden_size = config.required("hidden_size")?;
        let context_length = config.or("max_position_embeddings", defaults.context_length)?;
        let heads = match config.optional("head_dim")?.or(defaults.head_dim) {
            Some(dim) => Heads::with_head_dim(config, "num_attention_heads", "head_dim", dim)?,
            None => Heads::from_hidden_size(config, "num_attention_heads", hidden_size)?,
        };
        let rope = read_rope(config, heads, context_length)?;
        Ok(Self {
            vocab_size: config.required("vocab_size")?,
            context_length,
            hidden_size,
            intermediate_size: config.required("intermediate_size")?,
            heads: with_kv_heads(config, heads, defaults.kv_heads)?,
            windows: windows(config, window, first_sliding)?,
            rope,
            activation: Activation::read(config, "hidden_act", "silu")?,
            eps: config.or("rms_norm_eps", 1e-6)?,
            biases: Biases::default(),
            qk_norm: false,
            tied: config.or("tie_word_embeddings", false)?,
            variations: Variations::default(),
        })
    }
}

/// RoPE on all of a head.
pub fn read_rope(config: &Config, heads: Heads, context_length: usize) -> Result<Rope> {
    let theta = config.or("rope_theta", Theta::DEFAULT)?;
    read_rope_from(
        config,
        &Rope::parameters(config)?,
        theta,
        heads,
        context_length,
    )
}

/// As [`read_rope`], with these `parameters`, and with `theta` unless they have their own.
pub fn read_rope_from(
    config: &Config,
    parameters: &Config,
    theta: Theta,
    heads: Heads,
    context_length: usize,
) -> Result<Rope> {
    for holder in [config, parameters] {
        if holder.or(Rope::PARTIAL_ROTARY_FACTOR, 1.0)? != 1.0 {
            return Err(holder.invalid(Rope::PARTIAL_ROTARY_FACTOR, "1 in this family"));
        }
    }
    let key = config.either("hidden_size", "head_dim");
    let rotary_dim = Rope::checked_rotary_dim(config, key, heads.head_dim, heads.head_dim)?;
    Rope::read_from(config, parameters, rotary_dim, theta, context_length)
}

/// `heads` with the config's number of KV heads. An absent field means `default`, but null means a
/// KV head for each query head.
fn with_kv_heads(config: &Config, heads: Heads, default: Option<usize>) -> Result<Heads> {
    const COUNT: &str = "num_key_value_heads";
    match default.filter(|&kv_heads| {
        !config.fields().contains_key(COUNT) && heads.query_heads.is_multiple_of(kv_heads)
    }) {
        Some(kv_heads) => Ok(Heads { kv_heads, ..heads }),
        None => heads.with_kv_heads(config, COUNT),
    }
}

/// The size of the sliding window. An absent field means the default, but null turns the window
/// off.
fn window(config: &Config) -> Result<Option<usize>> {
    if config.fields().contains_key("sliding_window") {
        config.optional("sliding_window")
    } else {
        Ok(Some(4096))
    }
}

fn windows(
    config: &Config,
    window: Option<usize>,
    first_sliding: i64,
) -> Result<Vec<Option<usize>>> {
    const KINDS: &str = "layer_types";
    let layers = super::layer_count(config, "num_hidden_layers")?;
    let Some(kinds) = config.optional::<Vec<&str>>(KINDS)? else {
        return Ok((0..layers as i64)
            .map(|layer| window.filter(|_| layer >= first_sliding))
            .collect());
    };
    if kinds.len() != layers {
        return Err(config.invalid(KINDS, format!("a list of {layers}, one for each layer")));
    }
    let window_of = |kind: &str| match kind {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => {
            Err(config.error(KINDS, "but the model has no `sliding_window` in use"))
        }
        _ => Err(config.error(
            KINDS,
            format!("but `{kind}` is neither full_attention nor sliding_attention"),
        )),
    };
    kinds.into_iter().map(window_of).collect()
}
