//! T5 and Flan-T5: an encoder and a decoder, with a learned bias for each distance.

use schwann_ir::Expr;

use super::{OPEN_CONTEXT, layer_count};
use crate::blocks::{Activation, Heads, Network, RelativeBuckets, Scope, Source, Step};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

/// The usual scale of the scores is part of the weights.
const SCALE: f64 = 1.0;

struct T5 {
    width: usize,
    inner_width: usize,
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
    let context_length = config.or("n_positions", OPEN_CONTEXT)?.max(OPEN_CONTEXT);
    let tied = config.or("tie_word_embeddings", true)?;
    let start = config.either("pad_token_id", "decoder_start_token_id");
    let decoder_start = u32::try_from(config.or(start, 0_i64)?)
        .ok()
        .filter(|&id| (id as usize) < vocab_size);
    let decoder_start =
        Some(decoder_start.ok_or_else(|| config.invalid(start, "a token of the vocabulary"))?);

    let root = Scope::root(network);
    let mut step = Step::new(network, model.heads);
    // Of three names for one table, a file keeps at least one.
    let mut names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"].into_iter();
    let table = names
        .find(|name| root.has(&format!("{name}.weight")))
        .unwrap_or("shared");
    let words = root.vocabulary([table, "lm_head"], [vocab_size, model.width], tied)?;
    let source = step.source();
    let memory = model.encode(
        &root.enter("encoder"),
        &step,
        &source,
        words.embeddings.gather(0, source.tokens.ids),
    )?;
    let embedded = words.embeddings.gather(0, step.tokens.ids);
    let mut x = model.decode(&root.enter("decoder"), &mut step, &source, memory, embedded)?;
    if config.or("scale_decoder_outputs", tied)? {
        x = x * (model.width as f64).sqrt().recip();
    }
    step.finish(words.logits(x));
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
            width: config.required("d_model")?,
            inner_width: config.required("d_ff")?,
            heads: Heads::sized(config, "num_heads", "d_kv", 64)?,
            buckets: RelativeBuckets::read(config)?,
            activation: Activation::read(config, "dense_act_fn", activation)?,
            is_gated: config.or("is_gated_act", is_gated)?,
            eps: config.or("layer_norm_epsilon", 1e-6)?,
            encoder_layers: layer_count(config, "num_layers")?,
            decoder_layers: layer_count(config, config.either("num_layers", "num_decoder_layers"))?,
        })
    }

    fn encode<'g>(
        &self,
        stack: &Scope<'g>,
        step: &Step<'g>,
        source: &Source<'g>,
        mut x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let positions = source.tokens.positions;
        let bias = self
            .buckets
            .bias(self.bias_table(stack)?, positions, positions, true);
        for index in 0..self.encoder_layers {
            let block = stack.enter(format!("block.{index}.layer"));
            let normed = block.rms_norm("0.layer_norm", x, self.eps)?;
            let own = block.enter("0.SelfAttention");
            let qkv = [
                self.project(&own, "q", normed)?,
                self.project(&own, "k", normed)?,
                self.project(&own, "v", normed)?,
            ];
            x = x + own.linear(
                "o",
                step.attend_within(source, qkv, SCALE, bias),
                self.width,
                false,
            )?;
            x = x + self.feed_forward(&block.enter(1), x)?;
        }
        stack.rms_norm("final_layer_norm", x, self.eps)
    }

    /// `memory` is what the encoder made of the new sources.
    fn decode<'g>(
        &self,
        stack: &Scope<'g>,
        step: &mut Step<'g>,
        source: &Source<'g>,
        memory: Expr<'g>,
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
            let own = block.enter("0.SelfAttention");
            let cross = block.enter("1.EncDecAttention");
            let of_own = [
                self.project(&own, "k", normed)?,
                self.project(&own, "v", normed)?,
            ];
            let of_source = [
                self.project(&cross, "k", memory)?,
                self.project(&cross, "v", memory)?,
            ];
            let cache = step.store_with_source(source, of_own, of_source);
            let mixed =
                step.attend_to_past(&cache, self.project(&own, "q", normed)?, SCALE, Some(bias));
            x = x + own.linear("o", mixed, self.width, false)?;

            let q = self.project(&cross, "q", block.rms_norm("1.layer_norm", x, self.eps)?)?;
            let mixed = step.attend_to_source(&cache, source, q, SCALE);
            let [residual, mixed] = step.needed_rows(index + 1 == self.decoder_layers, [x, mixed]);
            x = residual + cross.linear("o", mixed, self.width, false)?;
            x = x + self.feed_forward(&block.enter(2), x)?;
        }
        stack.rms_norm("final_layer_norm", x, self.eps)
    }

    /// The first layer holds it for all.
    fn bias_table<'g>(&self, stack: &Scope<'g>) -> Result<Expr<'g>> {
        stack.table(
            "block.0.layer.0.SelfAttention.relative_attention_bias",
            [self.buckets.count, self.heads.queries],
        )
    }

    fn project<'g>(&self, attention: &Scope<'g>, name: &str, x: Expr<'g>) -> Result<Expr<'g>> {
        Ok(self
            .heads
            .split(attention.linear(name, x, self.heads.width(), false)?))
    }

    fn feed_forward<'g>(&self, layer: &Scope<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
        let normed = layer.rms_norm("layer_norm", x, self.eps)?;
        let dense = layer.enter("DenseReluDense");
        let widen = |name| dense.linear(name, normed, self.inner_width, false);
        let inner = if self.is_gated {
            self.activation.apply(widen("wi_0")?) * widen("wi_1")?
        } else {
            self.activation.apply(widen("wi")?)
        };
        dense.linear("wo", inner, self.width, false)
    }
}
