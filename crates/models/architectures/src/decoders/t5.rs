//! T5 and Flan-T5: an encoder and a decoder, with a learned bias for each distance.

use schwann_checkpoint::{Config, ModelConfig, Result};
use schwann_ir::Expr;

use super::{MIN_RELATIVE_CONTEXT, layer_count};
use crate::blocks::{
    Activation, DecoderStep, EncoderInputs, Heads, KeyValue, Network, RelativeBuckets, Scope,
};

/// T5 does not scale attention scores: the usual factor is part of its weights.
const SCALE: f64 = 1.0;

struct T5 {
    hidden_size: usize,
    intermediate_size: usize,
    heads: Heads,
    buckets: RelativeBuckets,
    activation: Activation,
    is_gated: bool,
    eps: f64,
    encoder_layers: usize,
    decoder_layers: usize,
}

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let model = T5::read(config)?;
    let vocab_size = config.required("vocab_size")?;
    let context_length = config
        .or("n_positions", MIN_RELATIVE_CONTEXT)?
        .max(MIN_RELATIVE_CONTEXT);
    let tied = config.or("tie_word_embeddings", true)?;
    let start = config.either("pad_token_id", "decoder_start_token_id");
    let decoder_start = u32::try_from(config.or(start, 0_i64)?)
        .ok()
        .filter(|&id| (id as usize) < vocab_size);
    let decoder_start =
        Some(decoder_start.ok_or_else(|| config.invalid(start, "a token of the vocabulary"))?);

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, model.heads);
    // Of three names for one table, a file keeps at least one.
    let mut names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"].into_iter();
    let table = names
        .find(|name| root.has(&format!("{name}.weight")))
        .unwrap_or("shared");
    let embeddings =
        root.token_embeddings(table, "lm_head", vocab_size, model.hidden_size, tied)?;
    let encoder = step.declare_encoder();
    let encoded = model.encoder(
        &root.enter("encoder"),
        &step,
        &encoder,
        embeddings.table.gather(0, encoder.tokens.ids),
    )?;
    let embedded = embeddings.table.gather(0, step.tokens.ids);
    let mut x = model.decoder(
        &root.enter("decoder"),
        &mut step,
        &encoder,
        encoded,
        embedded,
    )?;
    if config.or("scale_decoder_outputs", tied)? {
        x = x * (model.hidden_size as f64).sqrt().recip();
    }
    step.finish(embeddings.logits(x));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        decoder_start,
        ..ModelConfig::default()
    })
}

impl T5 {
    fn read(config: &Config) -> Result<Self> {
        let kinds = [
            ("gated-gelu", (true, "gelu_new")),
            ("gated-relu", (true, "relu")),
            ("gated-silu", (true, "silu")),
            ("gelu", (false, "gelu")),
            ("relu", (false, "relu")),
        ];
        let (is_gated, activation) = config.choice("feed_forward_proj", "relu", &kinds)?;
        Ok(Self {
            hidden_size: config.required("d_model")?,
            intermediate_size: config.required("d_ff")?,
            heads: Heads::with_head_dim(config, "num_heads", "d_kv", 64)?,
            buckets: RelativeBuckets::read(config)?,
            activation: Activation::read(config, "dense_act_fn", activation)?,
            is_gated: config.or("is_gated_act", is_gated)?,
            eps: config.or("layer_norm_epsilon", 1e-6)?,
            encoder_layers: layer_count(config, "num_layers")?,
            decoder_layers: layer_count(config, config.either("num_layers", "num_decoder_layers"))?,
        })
    }

    fn encoder<'g>(
        &self,
        stack: &Scope<'g>,
        step: &DecoderStep<'g>,
        encoder: &EncoderInputs<'g>,
        mut x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let positions = encoder.tokens.positions;
        let bias = self
            .buckets
            .bias(self.bias_table(stack)?, positions, positions, true);
        for index in 0..self.encoder_layers {
            let block = stack.enter(format!("block.{index}.layer"));
            let normed = block.rms_norm("0.layer_norm", x, self.eps)?;
            let attention = block.enter("0.SelfAttention");
            let qkv = [
                self.project(&attention, "q", normed)?,
                self.project(&attention, "k", normed)?,
                self.project(&attention, "v", normed)?,
            ];
            let attended = step.attend_in_encoder(encoder, qkv, SCALE, bias);
            x = x + attention.linear("o", attended, self.hidden_size, false)?;
            x = x + self.feed_forward(&block.enter(1), x)?;
        }
        stack.rms_norm("final_layer_norm", x, self.eps)
    }

    /// `encoded` is the encoder's output for the sequences that start in this step.
    fn decoder<'g>(
        &self,
        stack: &Scope<'g>,
        step: &mut DecoderStep<'g>,
        encoder: &EncoderInputs<'g>,
        encoded: Expr<'g>,
        mut x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let bias = self.buckets.bias(
            self.bias_table(stack)?,
            step.tokens.positions,
            step.key_positions(),
            false,
        );
        for index in 0..self.decoder_layers {
            let block = stack.enter(format!("block.{index}.layer"));
            let normed = block.rms_norm("0.layer_norm", x, self.eps)?;
            let attention = block.enter("0.SelfAttention");
            let cross = block.enter("1.EncDecAttention");
            let self_kv = KeyValue {
                keys: self.project(&attention, "k", normed)?,
                values: self.project(&attention, "v", normed)?,
            };
            let cross_kv = KeyValue {
                keys: self.project(&cross, "k", encoded)?,
                values: self.project(&cross, "v", encoded)?,
            };
            let cache = step.store_with_cross(encoder, self_kv, cross_kv);
            let attended = step.attend_cached(
                cache,
                self.project(&attention, "q", normed)?,
                SCALE,
                Some(bias),
            );
            x = x + attention.linear("o", attended, self.hidden_size, false)?;

            let q = self.project(&cross, "q", block.rms_norm("1.layer_norm", x, self.eps)?)?;
            let attended = step.attend_cross(cache, encoder, q, SCALE);
            let [residual, attended] =
                step.select_logit_rows(index + 1 == self.decoder_layers, [x, attended]);
            x = residual + cross.linear("o", attended, self.hidden_size, false)?;
            x = x + self.feed_forward(&block.enter(2), x)?;
        }
        stack.rms_norm("final_layer_norm", x, self.eps)
    }

    /// The relative position bias, which the first layer holds for all layers.
    fn bias_table<'g>(&self, stack: &Scope<'g>) -> Result<Expr<'g>> {
        stack.embedding_table(
            "block.0.layer.0.SelfAttention.relative_attention_bias",
            [self.buckets.count, self.heads.query_heads],
        )
    }

    fn project<'g>(&self, attention: &Scope<'g>, name: &str, x: Expr<'g>) -> Result<Expr<'g>> {
        Ok(self
            .heads
            .split(attention.linear(name, x, self.heads.query_size(), false)?))
    }

    fn feed_forward<'g>(&self, layer: &Scope<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
        let normed = layer.rms_norm("layer_norm", x, self.eps)?;
        let dense = layer.enter("DenseReluDense");
        let up = |name| dense.linear(name, normed, self.intermediate_size, false);
        let intermediate = if self.is_gated {
            self.activation.apply(up("wi_0")?) * up("wi_1")?
        } else {
            self.activation.apply(up("wi")?)
        };
        dense.linear("wo", intermediate, self.hidden_size, false)
    }
}
