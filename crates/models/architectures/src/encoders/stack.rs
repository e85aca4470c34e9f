//! What the transformers among the encoders share. Activations are `float32[batch, length, width]`.

use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Type};

use crate::blocks::{Activation, Heads, Network, Place, Scope};
use crate::decoders::layer_count;
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

/// The settings of a stack of layers.
pub struct Stack {
    pub width: usize,
    pub inner_width: usize,
    pub heads: Heads,
    pub layers: usize,
    pub activation: Activation,
    pub eps: f64,
}

/// What a family calls the parts of a layer.
pub struct Names {
    /// What precedes the number of the layer.
    pub layer: &'static str,
    pub qkv: [&'static str; 3],
    /// The product after attention, and its norm.
    pub mix: [&'static str; 2],
    /// Both products, and their norm.
    pub feed_forward: [&'static str; 3],
}

impl Stack {
    pub fn read(config: &Config) -> Result<Self> {
        let width = config.required("hidden_size")?;
        Ok(Self {
            width,
            inner_width: config.required("intermediate_size")?,
            heads: Heads::dividing(config, "num_attention_heads", width)?,
            layers: layer_count(config, "num_hidden_layers")?,
            activation: Activation::read(config, "hidden_act", "gelu")?,
            eps: config.or("layer_norm_eps", 1e-12)?,
        })
    }

    /// The embeddings of the words `ids`, and the table of those of positions.
    pub fn words_and_places<'g>(
        &self,
        config: &Config,
        base: &Scope<'g>,
        ids: Expr<'g>,
    ) -> Result<[Expr<'g>; 2]> {
        let table = |name, rows| base.table(name, [config.required(rows)?, self.width]);
        let places = table("embeddings.position_embeddings", "max_position_embeddings")?;
        Ok([
            table("embeddings.word_embeddings", "vocab_size")?.gather(0, ids),
            places,
        ])
    }

    /// The norm of the embeddings, and then layers that normalize after each residual sum.
    pub fn encode<'g>(
        &self,
        base: &Scope<'g>,
        names: &Names,
        embedded: Expr<'g>,
        bias: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let mut x = base.dropped(
            Place::Embeddings,
            base.layer_norm("embeddings.LayerNorm", embedded, self.eps)?,
        );
        for index in 0..self.layers {
            let layer = base.enter(format!("{}.{index}", names.layer));
            x = layer.layer_norm(
                names.mix[1],
                x + self.attend(&layer, names, x, true, Some(bias))?,
                self.eps,
            )?;
            x = layer.layer_norm(
                names.feed_forward[2],
                x + self.feed_forward(&layer, names, x)?,
                self.eps,
            )?;
        }
        Ok(x)
    }

    pub fn attend<'g>(
        &self,
        layer: &Scope<'g>,
        names: &Names,
        x: Expr<'g>,
        has_qkv_bias: bool,
        bias: Option<Expr<'g>>,
    ) -> Result<Expr<'g>> {
        let [q, k, v] = names
            .qkv
            .map(|name| layer.linear(name, x, self.width, has_qkv_bias));
        layer.enter("attention");
        let mixed = self
            .heads
            .attend_both_ways(layer.network, [q?, k?, v?], bias);
        Ok(layer.dropped(
            Place::Branch,
            layer.linear(names.mix[0], mixed, self.width, true)?,
        ))
    }

    pub fn feed_forward<'g>(
        &self,
        layer: &Scope<'g>,
        names: &Names,
        x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let inner = layer.linear(names.feed_forward[0], x, self.inner_width, true)?;
        Ok(layer.dropped(
            Place::Branch,
            layer.linear(
                names.feed_forward[1],
                self.activation.apply(inner),
                self.width,
                true,
            )?,
        ))
    }

    /// Two layers on the first token, with a hyperbolic tangent between them.
    pub fn classify<'g>(
        &self,
        root: &Scope<'g>,
        names: [&str; 2],
        x: Expr<'g>,
        labels: usize,
    ) -> Result<Expr<'g>> {
        let pooled = root.linear(names[0], first_token(x), self.width, true)?;
        root.linear(
            names[1],
            root.dropped(Place::Head, pooled.unary(UnaryFn::Tanh)),
            labels,
            true,
        )
    }
}

/// Inputs that have a number for each token.
pub fn token_inputs<'g, const N: usize>(network: &'g Network, names: [&str; N]) -> [Expr<'g>; N] {
    names.map(|name| {
        network.builder.input(
            name,
            Type::new(DType::I64, ["batch", "length"].map(Dim::symbol)),
        )
    })
}

/// The rows of `places` for tokens that count from zero.
pub fn from_zero<'g>(places: Expr<'g>, ids: Expr<'g>) -> Expr<'g> {
    places.slice(0, &Dim::ZERO, &ids.dim(1), 1)
}

/// The rows of `places` where the token `padding` has the row of its own number, and the others
/// count on from there.
pub fn after_padding<'g>(places: Expr<'g>, ids: Expr<'g>, padding: usize) -> Expr<'g> {
    let counts = ids
        .compare(Comparison::Equal, ids.scalar(padding as f64))
        .unary(UnaryFn::Not)
        .cast(DType::I64);
    places.gather(0, counts.cumsum(1) * counts + padding as f64)
}

/// The token that stands for the whole sequence, as `[batch, width]`.
pub fn first_token(x: Expr<'_>) -> Expr<'_> {
    x.slice(1, &Dim::ZERO, &Dim::ONE, 1)
        .reshape(&[x.dim(0), x.dim(2)])
}
