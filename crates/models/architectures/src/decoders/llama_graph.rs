//! The graph of Llama, and of the families that vary it.

use schwann_checkpoint::{ModelConfig, Result};
use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Expr};

use super::Llama;
use crate::blocks::{DecoderStep, Experts, Network, Rope, Scope, sliding_window};

/// How a family differs from Llama.
#[derive(Default)]
pub struct Variations {
    pub embedding_multiplier: Option<f64>,
    /// Multiplies what each attention and feed-forward network adds to the residual.
    pub residual_multiplier: Option<f64>,
    /// Multiplies the attention scores, in place of the usual scale.
    pub attention_scale: Option<f64>,
    pub logits_multiplier: Option<f64>,
    /// The magnitude that `tanh` keeps the logits below.
    pub logits_softcap: Option<f64>,
    pub query_growth: Option<QueryGrowth>,
    /// Whether Q, K and V are one matrix, as are the gate and the up projection.
    pub fuses_projections: bool,
    /// What is added to the weight of every norm.
    pub norm_offset: Option<f64>,
    /// Whether the results of attention and of the feed-forward network have norms too.
    pub has_post_norms: bool,
    /// The RoPE of the layers with a sliding window, if they have their own.
    pub windowed_rope: Option<Rope>,
    pub layers_without_rope: Vec<usize>,
    pub experts: Option<Experts>,
    /// The layers that have a plain feed-forward network, though there are experts.
    pub dense_layers: Vec<usize>,
}

/// Scales each query by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy)]
pub struct QueryGrowth {
    pub rate: f64,
    pub period: usize,
}

fn multiplied(x: Expr<'_>, factor: Option<f64>) -> Expr<'_> {
    factor.map_or(x, |factor| x * factor)
}

impl Llama {
    pub fn build(&self, network: &Network) -> Result<ModelConfig> {
        let variations = &self.variations;
        let context_length = self.rope.usable(self.context_length);
        let root = Scope::root(network);
        let mut step = DecoderStep::new(network, self.heads);
        let embeddings = root.token_embeddings(
            "model.embed_tokens",
            "lm_head",
            self.vocab_size,
            self.hidden_size,
            self.tied,
        )?;
        let mut x = multiplied(
            embeddings.table.gather(0, step.tokens.ids),
            variations.embedding_multiplier,
        );
        let positions = step.tokens.positions;
        let rotation = self.rope.at(positions);
        let windowed_rotation = variations
            .windowed_rope
            .as_ref()
            .map(|rope| rope.at(positions));
        let query_factors = variations.query_growth.map(|growth| growth.at(positions));
        let scale = variations.attention_scale.unwrap_or(self.heads.scale());

        for (index, window) in self.windows.iter().enumerate() {
            let layer = root.enter(format!("model.layers.{index}"));
            let attention = layer.enter("self_attn");
            let normed = self.norm(&layer, "input_layernorm", x)?;
            let [mut q, mut k, v] = self.queries_keys_and_values(&attention, normed)?;
            if !variations.layers_without_rope.contains(&index) {
                let rotation = window.and(windowed_rotation).unwrap_or(rotation);
                [q, k] = [q, k].map(|x| rotation.apply(x));
            }
            if let Some(factors) = query_factors {
                q = q * factors;
            }
            let window = window.filter(|&window| window < context_length);
            let bias = window.map(|window| sliding_window(positions, step.key_positions(), window));
            let attended = step.attend([q, k, v], scale, bias);
            let [residual, attended] =
                step.select_logit_rows(index + 1 == self.windows.len(), [x, attended]);
            let mut added =
                attention.linear("o_proj", attended, self.hidden_size, self.biases.output)?;

            let mut next_norm = "post_attention_layernorm";
            if variations.has_post_norms {
                added = self.norm(&layer, next_norm, added)?;
                next_norm = "pre_feedforward_layernorm";
            }
            x = residual + multiplied(added, variations.residual_multiplier);
            let mut added = self.feed_forward(&layer, index, self.norm(&layer, next_norm, x)?)?;
            if variations.has_post_norms {
                added = self.norm(&layer, "post_feedforward_layernorm", added)?;
            }
            x = x + multiplied(added, variations.residual_multiplier);
        }

        let logits = embeddings.logits(self.norm(&root, "model.norm", x)?);
        let mut logits = multiplied(logits, variations.logits_multiplier);
        if let Some(cap) = variations.logits_softcap {
            logits = (logits / cap).unary(UnaryFn::Tanh) * cap;
        }
        step.finish(logits);
        Ok(ModelConfig {
            vocab_size: self.vocab_size,
            context_length,
            ..ModelConfig::default()
        })
    }

    fn norm<'g>(&self, module: &Scope<'g>, name: &str, x: Expr<'g>) -> Result<Expr<'g>> {
        module.offset_rms_norm(name, x, self.eps, self.variations.norm_offset)
    }

    /// Each as `[tokens, heads, head dim]`, before RoPE.
    fn queries_keys_and_values<'g>(
        &self,
        attention: &Scope<'g>,
        x: Expr<'g>,
    ) -> Result<[Expr<'g>; 3]> {
        let heads = self.heads;
        let q_size = heads.query_size();
        let kv_size = heads.kv_heads * heads.head_dim;
        let project = |name, size| attention.linear(name, x, size, self.biases.qkv);
        let projected = if self.variations.fuses_projections {
            let all = project("qkv_proj", q_size + 2 * kv_size)?;
            let parts = [(0, q_size), (q_size, kv_size), (q_size + kv_size, kv_size)];
            parts.map(|(start, len)| all.slice(1, &start.into(), &len.into(), 1))
        } else {
            [
                project("q_proj", q_size)?,
                project("k_proj", kv_size)?,
                project("v_proj", kv_size)?,
            ]
        };
        let [mut q, mut k, v] = projected.map(|x| heads.split(x));
        if self.qk_norm {
            q = self.norm(attention, "q_norm", q)?;
            k = self.norm(attention, "k_norm", k)?;
        }
        Ok([q, k, v])
    }

    /// The feed-forward network, or the experts, of layer number `index`.
    fn feed_forward<'g>(&self, layer: &Scope<'g>, index: usize, x: Expr<'g>) -> Result<Expr<'g>> {
        if let Some(experts) = self.variations.experts
            && !self.variations.dense_layers.contains(&index)
        {
            return experts.apply(layer, x, self.hidden_size, self.activation);
        }
        let size = self.intermediate_size;
        let linear = |name, x, size| layer.linear(name, x, size, self.biases.feed_forward);
        let hidden = if self.variations.fuses_projections {
            let both = linear("mlp.gate_up_proj", x, 2 * size)?;
            let [gate, up] = [0, size].map(|start| both.slice(1, &start.into(), &size.into(), 1));
            self.activation.apply(gate) * up
        } else {
            self.activation.apply(linear("mlp.gate_proj", x, size)?)
                * linear("mlp.up_proj", x, size)?
        };
        linear("mlp.down_proj", hidden, self.hidden_size)
    }
}

impl QueryGrowth {
    /// The factors for queries `[tokens, heads, head dim]` at `positions`.
    fn at(self, positions: Expr<'_>) -> Expr<'_> {
        let periods = (positions / self.period as f64).cast(DType::F32);
        let factors = (periods + 1.0).unary(UnaryFn::Log) * self.rate + 1.0;
        factors.unsqueeze(1).unsqueeze(1)
    }
}
