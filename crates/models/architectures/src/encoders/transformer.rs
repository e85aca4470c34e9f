//! What the transformer encoders share. Activations are `float32[batch, length, hidden size]`.

use schwann_checkpoint::{Config, Result};
use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Type};

use crate::blocks::{Activation, DropoutSite, Heads, Network, Scope};
use crate::decoders::layer_count;

/// The hyperparameters of a stack of transformer layers.
pub struct Transformer {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: Heads,
    pub layers: usize,
    pub activation: Activation,
    pub eps: f64,
}

/// What a family calls the parts of a layer.
pub struct LayerNames {
    /// What precedes the number of the layer.
    pub layer: &'static str,
    pub qkv: [&'static str; 3],
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    /// The feed-forward layer's projection to the intermediate size.
    pub up: &'static str,
    /// Its projection back to the hidden size.
    pub down: &'static str,
    pub feed_forward_norm: &'static str,
}

impl Transformer {
    pub fn read(config: &Config) -> Result<Self> {
        let hidden_size = config.required("hidden_size")?;
        Ok(Self {
            hidden_size,
            intermediate_size: config.required("intermediate_size")?,
            heads: Heads::from_hidden_size(config, "num_attention_heads", hidden_size)?,
            layers: layer_count(config, "num_hidden_layers")?,
            activation: Activation::read(config, "hidden_act", "gelu")?,
            eps: config.or("layer_norm_eps", 1e-12)?,
        })
    }

    /// The embeddings of the tokens `ids`, and the whole table of position embeddings.
    pub fn word_and_position_embeddings<'g>(
        &self,
        config: &Config,
        base: &Scope<'g>,
        ids: Expr<'g>,
    ) -> Result<[Expr<'g>; 2]> {
        let table =
            |name, rows| base.embedding_table(name, [config.required(rows)?, self.hidden_size]);
        let position_table = table("embeddings.position_embeddings", "max_position_embeddings")?;
        Ok([
            table("embeddings.word_embeddings", "vocab_size")?.gather(0, ids),
            position_table,
        ])
    }

    /// The norm of the embeddings, and then the post-norm layers.
    pub fn encode<'g>(
        &self,
        base: &Scope<'g>,
        names: &LayerNames,
        embedded: Expr<'g>,
        bias: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let normed = base.layer_norm("embeddings.LayerNorm", embedded, self.eps)?;
        let mut x = base.dropout(DropoutSite::Embeddings, normed);
        for index in 0..self.layers {
            let layer = base.enter(format!("{}.{index}", names.layer));
            x = x + self.attend(&layer, names, x, true, Some(bias))?;
            x = layer.layer_norm(names.attention_norm, x, self.eps)?;
            x = x + self.feed_forward(&layer, names, x)?;
            x = layer.layer_norm(names.feed_forward_norm, x, self.eps)?;
        }
        Ok(x)
    }

    pub fn attend<'g>(
        &self,
        layer: &Scope<'g>,
        names: &LayerNames,
        x: Expr<'g>,
        has_qkv_bias: bool,
        bias: Option<Expr<'g>>,
    ) -> Result<Expr<'g>> {
        let [q, k, v] = names
            .qkv
            .map(|name| layer.linear(name, x, self.hidden_size, has_qkv_bias));
        layer.enter("attention");
        let attended = self
            .heads
            .attend_bidirectional(layer.network, [q?, k?, v?], bias);
        let output = layer.linear(names.attention_output, attended, self.hidden_size, true)?;
        Ok(layer.dropout(DropoutSite::Residual, output))
    }

    pub fn feed_forward<'g>(
        &self,
        layer: &Scope<'g>,
        names: &LayerNames,
        x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let intermediate = layer.linear(names.up, x, self.intermediate_size, true)?;
        let output = layer.linear(
            names.down,
            self.activation.apply(intermediate),
            self.hidden_size,
            true,
        )?;
        Ok(layer.dropout(DropoutSite::Residual, output))
    }

    /// The classification head: two linear layers on the first token, with tanh between them.
    pub fn classify<'g>(
        &self,
        root: &Scope<'g>,
        pooler: &str,
        classifier: &str,
        x: Expr<'g>,
        labels: usize,
    ) -> Result<Expr<'g>> {
        let pooled = root.linear(pooler, first_token(x), self.hidden_size, true)?;
        root.linear(
            classifier,
            root.dropout(DropoutSite::Classifier, pooled.unary(UnaryFn::Tanh)),
            labels,
            true,
        )
    }
}

/// Declares inputs of `int64[batch, length]`.
pub fn token_inputs<'g, const N: usize>(network: &'g Network, names: [&str; N]) -> [Expr<'g>; N] {
    names.map(|name| {
        network.builder.input(
            name,
            Type::new(DType::I64, ["batch", "length"].map(Dim::symbol)),
        )
    })
}

/// The position embeddings for `ids`, counting from row zero.
pub fn absolute_positions<'g>(position_table: Expr<'g>, ids: Expr<'g>) -> Expr<'g> {
    position_table.slice(0, &Dim::ZERO, &ids.dim(1), 1)
}

/// The position embeddings for `ids`, as RoBERTa counts them: the `padding` token takes the row of
/// its own id, and the other tokens count on from there.
pub fn positions_after_padding<'g>(
    position_table: Expr<'g>,
    ids: Expr<'g>,
    padding: usize,
) -> Expr<'g> {
    let counts = ids
        .compare(Comparison::Equal, ids.scalar(padding as f64))
        .unary(UnaryFn::Not)
        .cast(DType::I64);
    position_table.gather(0, counts.cumsum(1) * counts + padding as f64)
}

/// The hidden state of the CLS token, as `[batch, hidden size]`.
pub fn first_token(x: Expr<'_>) -> Expr<'_> {
    x.slice(1, &Dim::ZERO, &Dim::ONE, 1)
        .reshape(&[x.dim(0), x.dim(2)])
}
