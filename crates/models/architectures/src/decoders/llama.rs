//! Llama, and its close relatives Mistral, Qwen2 and Qwen3.

use crate::blocks::{Activation, Heads, Network, Rope, Scope, Step, Theta, sliding_window};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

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
    pub width: usize,
    pub inner_width: usize,
    pub heads: Heads,
    /// For each layer, how many positions it sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
    pub activation: Activation,
    pub eps: f64,
    pub biases: Biases,
    /// Whether each head of the queries and keys is normalized.
    pub normalizes_heads: bool,
    pub tied: bool,
}

/// What transformers assumes for a family where its config is silent.
#[derive(Clone, Copy)]
struct Defaults {
    context_length: usize,
    head_size: Option<usize>,
    key_heads: Option<usize>,
}

const LLAMA: Defaults = Defaults {
    context_length: 2048,
    head_size: None,
    key_heads: None,
};
const MISTRAL: Defaults = Defaults {
    context_length: 131_072,
    head_size: None,
    key_heads: Some(8),
};
const QWEN2: Defaults = Defaults {
    context_length: 32_768,
    head_size: None,
    key_heads: Some(32),
};
const QWEN3: Defaults = Defaults {
    head_size: Some(128),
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
        ["attention_bias", "mlp_bias"]
            .iter()
            .try_for_each(|key| config.refuse(key))?;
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
            normalizes_heads: true,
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

    /// Unless the config lists the kind of each layer, `window` holds from layer `first_sliding`
    /// on.
    fn read_common(
        config: &Config,
        defaults: Defaults,
        window: Option<usize>,
        first_sliding: i64,
    ) -> Result<Self> {
        let width = config.required("hidden_size")?;
        let context_length = config.or("max_position_embeddings", defaults.context_length)?;
        let heads = match config.optional("head_dim")?.or(defaults.head_size) {
            Some(size) => Heads::sized(config, "num_attention_heads", "head_dim", size)?,
            None => Heads::dividing(config, "num_attention_heads", width)?,
        };
        for holder in [config, &Rope::parameters(config)?] {
            if holder.or(Rope::SHARE, 1.0)? != 1.0 {
                return Err(holder.invalid(Rope::SHARE, "1 in this family"));
            }
        }
        let turning = Rope::checked_width(
            config,
            config.either("hidden_size", "head_dim"),
            heads.size,
            heads.size,
        )?;
        let rope = Rope::read(
            config,
            turning,
            config.or("rope_theta", Theta::USUAL)?,
            context_length,
        )?;
        Ok(Self {
            vocab_size: config.required("vocab_size")?,
            context_length,
            width,
            inner_width: config.required("intermediate_size")?,
            heads: sharing_keys(config, heads, defaults.key_heads)?,
            windows: windows(config, window, first_sliding)?,
            rope,
            activation: Activation::read(config, "hidden_act", "silu")?,
            eps: config.or("rms_norm_eps", 1e-6)?,
            biases: Biases::default(),
            normalizes_heads: false,
            tied: config.or("tie_word_embeddings", false)?,
        })
    }

    pub fn build(&self, network: &Network) -> Result<ModelConfig> {
        let Self {
            vocab_size,
            context_length,
            width,
            inner_width,
            heads,
            eps,
            biases,
            ..
        } = *self;
        let root = Scope::root(network);
        let mut step = Step::new(network, heads);
        let words = root.vocabulary(
            ["model.embed_tokens", "lm_head"],
            [vocab_size, width],
            self.tied,
        )?;
        let mut x = words.embeddings.gather(0, step.tokens.ids);
        let rotation = self.rope.at(step.tokens.positions);

        for (index, window) in self.windows.iter().enumerate() {
            let layer = root.enter(format!("model.layers.{index}"));
            let normed = layer.rms_norm("input_layernorm", x, eps)?;
            let attention = layer.enter("self_attn");
            let project =
                |name, count| attention.linear(name, normed, count * heads.size, biases.qkv);
            let q = project("q_proj", heads.queries)?;
            let k = project("k_proj", heads.keys)?;
            let v = project("v_proj", heads.keys)?;
            let [mut q, mut k, v] = [q, k, v].map(|x| heads.split(x));
            if self.normalizes_heads {
                q = attention.rms_norm("q_norm", q, eps)?;
                k = attention.rms_norm("k_norm", k, eps)?;
            }
            let window = window.filter(|&window| window < context_length);
            let bias = window
                .map(|window| sliding_window(step.tokens.positions, step.key_positions(), window));
            let mixed = step.attend(
                [rotation.apply(q), rotation.apply(k), v],
                heads.scale(),
                bias,
            );
            let [residual, mixed] = step.needed_rows(index + 1 == self.windows.len(), [x, mixed]);
            x = residual + attention.linear("o_proj", mixed, width, biases.output)?;

            let normed = layer.rms_norm("post_attention_layernorm", x, eps)?;
            let linear = |name, x, width| layer.linear(name, x, width, biases.feed_forward);
            let gate = self
                .activation
                .apply(linear("mlp.gate_proj", normed, inner_width)?);
            x = x + linear(
                "mlp.down_proj",
                gate * linear("mlp.up_proj", normed, inner_width)?,
                width,
            )?;
        }
        step.finish(words.logits(root.rms_norm("model.norm", x, eps)?));
        Ok(ModelConfig {
            vocab_size,
            context_length,
            ..ModelConfig::default()
        })
    }
}

/// Null does not mean the default, but a head of keys for each head of queries.
fn sharing_keys(config: &Config, heads: Heads, default: Option<usize>) -> Result<Heads> {
    const COUNT: &str = "num_key_value_heads";
    match default
        .filter(|&keys| !config.fields().contains_key(COUNT) && heads.queries.is_multiple_of(keys))
    {
        Some(keys) => Ok(Heads { keys, ..heads }),
        None => heads.sharing_keys(config, COUNT),
    }
}

/// Here null does not mean the default: it turns the window off.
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
