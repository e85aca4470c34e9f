//! Llama, and its close relatives Mistral, Qwen2 and Qwen3.

use schwann_checkpoint::{Config, ModelConfig, Result};

use crate::blocks::{Activation, DecoderStep, Heads, Network, Rope, Scope, Theta, sliding_window};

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
}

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
        let attention = config.or("attention_bias", false)?;
        let biases = Biases {
            qkv: attention,
            output: attention,
            feed_forward: config.or("mlp_bias", false)?,
        };
        Ok(Self {
            biases,
            ..Self::read_common(config, LLAMA, None, 0)?
        })
    }

    pub fn read_mistral(config: &Config) -> Result<Self> {
        config.refuse_all(&["attention_bias", "mlp_bias"])?;
        Self::read_common(config, MISTRAL, window(config)?, 0)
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
        )
    }

    /// Unless the config has `layer_types`, the sliding `window` applies from layer `first_sliding`
    /// on.
    fn read_common(
        config: &Config,
        defaults: Defaults,
        window: Option<usize>,
        first_sliding: i64,
    ) -> Result<Self> {
        let hidden_size = config.required("hidden_size")?;
        let context_length = config.or("max_position_embeddings", defaults.context_length)?;
        let heads = match config.optional("head_dim")?.or(defaults.head_dim) {
            Some(dim) => Heads::with_head_dim(config, "num_attention_heads", "head_dim", dim)?,
            None => Heads::from_hidden_size(config, "num_attention_heads", hidden_size)?,
        };
        for holder in [config, &Rope::parameters(config)?] {
            if holder.or(Rope::PARTIAL_ROTARY_FACTOR, 1.0)? != 1.0 {
                return Err(holder.invalid(Rope::PARTIAL_ROTARY_FACTOR, "1 in this family"));
            }
        }
        let rotary_dim = Rope::checked_rotary_dim(
            config,
            config.either("hidden_size", "head_dim"),
            heads.head_dim,
            heads.head_dim,
        )?;
        let rope = Rope::read(
            config,
            rotary_dim,
            config.or("rope_theta", Theta::DEFAULT)?,
            context_length,
        )?;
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
        })
    }

    pub fn build(&self, network: &Network) -> Result<ModelConfig> {
        let Self {
            vocab_size,
            context_length,
            hidden_size,
            intermediate_size,
            heads,
            eps,
            biases,
            ..
        } = *self;
        let root = Scope::root(network);
        let mut step = DecoderStep::new(network, heads);
        let embeddings = root.token_embeddings(
            "model.embed_tokens",
            "lm_head",
            vocab_size,
            hidden_size,
            self.tied,
        )?;
        let mut x = embeddings.table.gather(0, step.tokens.ids);
        let rotation = self.rope.at(step.tokens.positions);

        for (index, window) in self.windows.iter().enumerate() {
            let layer = root.enter(format!("model.layers.{index}"));
            let normed = layer.rms_norm("input_layernorm", x, eps)?;
            let attention = layer.enter("self_attn");
            let project =
                |name, count| attention.linear(name, normed, count * heads.head_dim, biases.qkv);
            let q = project("q_proj", heads.query_heads)?;
            let k = project("k_proj", heads.kv_heads)?;
            let v = project("v_proj", heads.kv_heads)?;
            let [mut q, mut k, v] = [q, k, v].map(|x| heads.split(x));
            if self.qk_norm {
                q = attention.rms_norm("q_norm", q, eps)?;
                k = attention.rms_norm("k_norm", k, eps)?;
            }
            let window = window.filter(|&window| window < context_length);
            let bias = window
                .map(|window| sliding_window(step.tokens.positions, step.key_positions(), window));
            let attended = step.attend(
                [rotation.apply(q), rotation.apply(k), v],
                heads.scale(),
                bias,
            );
            let [residual, attended] =
                step.select_logit_rows(index + 1 == self.windows.len(), [x, attended]);
            x = residual + attention.linear("o_proj", attended, hidden_size, biases.output)?;

            let normed = layer.rms_norm("post_attention_layernorm", x, eps)?;
            let linear = |name, x, size| layer.linear(name, x, size, biases.feed_forward);
            let gate = self
                .activation
                .apply(linear("mlp.gate_proj", normed, intermediate_size)?);
            let up = linear("mlp.up_proj", normed, intermediate_size)?;
            x = x + linear("mlp.down_proj", gate * up, hidden_size)?;
        }
        step.finish(embeddings.logits(root.rms_norm("model.norm", x, eps)?));
        Ok(ModelConfig {
            vocab_size,
            context_length,
            ..ModelConfig::default()
        })
    }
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
