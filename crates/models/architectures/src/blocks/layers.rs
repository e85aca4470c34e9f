//! Layers with weights.

use std::fmt::Display;

use schwann_checkpoint::Result;
use schwann_decompose::norm::{channel_statistics, normalize_channels};
use schwann_ir::ops::{Conv, Norm};
use schwann_ir::{Dim, Expr};

use super::{DropoutSite, Network, Purpose};

/// A module of the checkpoint, such as `model.layers.3`. The names of layers are relative to it.
#[derive(Clone)]
pub struct Scope<'g> {
    pub network: &'g Network<'g>,
    prefix: String,
}

/// The token embeddings and the LM head, which may be one tied table.
#[derive(Clone, Copy)]
pub struct TokenEmbeddings<'g> {
    pub table: Expr<'g>,
    lm_head: Expr<'g>,
}

impl<'g> TokenEmbeddings<'g> {
    pub fn logits(self, x: Expr<'g>) -> Expr<'g> {
        x.builder().set_origin("lm_head");
        x.matmul(self.lm_head.transpose_matrix())
    }
}

impl<'g> Scope<'g> {
    pub fn root(network: &'g Network<'g>) -> Self {
        Self {
            network,
            prefix: String::new(),
        }
    }

    /// The module `name` within this one. Profiles attribute the nodes that are built next to it.
    pub fn enter(&self, name: impl Display) -> Self {
        self.network
            .builder
            .set_origin(format!("{}{name}", self.prefix));
        Self {
            network: self.network,
            prefix: format!("{}{name}.", self.prefix),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.network
            .tensors
            .get(&format!("{}{name}", self.prefix))
            .is_some()
    }

    pub fn weight(&self, name: &str, shape: &[Dim]) -> Result<Expr<'g>> {
        self.network
            .weight(&format!("{}{name}", self.prefix), shape)
    }

    /// As [`Network::stacked_weight`].
    pub fn stacked_weight(&self, name: &str, count: usize, shape: [usize; 2]) -> Result<Expr<'g>> {
        self.network
            .stacked_weight(&format!("{}{name}", self.prefix), count, shape)
    }

    /// `x` after the dropout of `site`, if there is any.
    pub fn dropout(&self, site: DropoutSite, x: Expr<'g>) -> Expr<'g> {
        self.network.dropout.apply(site, x)
    }

    /// The table of the embedding layer `name`.
    pub fn embedding_table(&self, name: &str, shape: [usize; 2]) -> Result<Expr<'g>> {
        self.enter(name).weight("weight", &shape.map(Dim::from))
    }

    /// The layers called `embeddings` and `lm_head`. If they are `tied`, the files may hold either
    /// table or both. Both are used if they differ.
    pub fn token_embeddings(
        &self,
        embeddings: &str,
        lm_head: &str,
        vocab_size: usize,
        hidden_size: usize,
        tied: bool,
    ) -> Result<TokenEmbeddings<'g>> {
        let stored = |name: &str| {
            self.network
                .tensors
                .get(&format!("{}{name}.weight", self.prefix))
        };
        let shape = [vocab_size, hidden_size];
        let shared = match (stored(embeddings), stored(lm_head)) {
            (None, Some(_)) if tied => lm_head,
            (first, second) if tied && (second.is_none() || first == second) => embeddings,
            _ => {
                return Ok(TokenEmbeddings {
                    table: self.embedding_table(embeddings, shape)?,
                    lm_head: self.embedding_table(lm_head, shape)?,
                });
            }
        };
        let table = self.embedding_table(shared, shape)?;
        Ok(TokenEmbeddings {
            table,
            lm_head: table,
        })
    }

    /// A linear layer whose weight is `[out_features, in_features]`, as in PyTorch.
    pub fn linear(
        &self,
        name: &str,
        x: Expr<'g>,
        out_features: usize,
        has_bias: bool,
    ) -> Result<Expr<'g>> {
        let layer = self.enter(name);
        let weight = layer.weight("weight", &[out_features.into(), x.dim(x.last_axis())])?;
        let y = x.matmul(weight.transpose_matrix());
        if has_bias {
            Ok(y + layer.weight("bias", &[out_features.into()])?)
        } else {
            Ok(y)
        }
    }

    /// A linear layer with a bias whose weight is `[in_features, out_features]`: GPT-2's `Conv1D`.
    pub fn linear_transposed(
        &self,
        name: &str,
        x: Expr<'g>,
        out_features: usize,
    ) -> Result<Expr<'g>> {
        let layer = self.enter(name);
        let weight = layer.weight("weight", &[x.dim(1), out_features.into()])?;
        Ok(x.matmul(weight) + layer.weight("bias", &[out_features.into()])?)
    }

    pub fn rms_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Result<Expr<'g>> {
        self.offset_rms_norm(name, x, eps, None)
    }

    /// An RMS norm whose gain is its weight plus any `offset`.
    pub fn offset_rms_norm(
        &self,
        name: &str,
        x: Expr<'g>,
        eps: f64,
        offset: Option<f64>,
    ) -> Result<Expr<'g>> {
        let row = [x.dim(x.last_axis())];
        let weight = self.enter(name).weight("weight", &row)?;
        let gain = offset.map_or(weight, |offset| weight + offset);
        Ok(x.builder().apply(
            Norm {
                centered: false,
                eps,
            },
            &[x, gain, x.scalar(0.0).broadcast(&row)],
        ))
    }

    pub fn layer_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Result<Expr<'g>> {
        let layer = self.enter(name);
        let row = [x.dim(x.last_axis())];
        let operands = [
            x,
            layer.weight("weight", &row)?,
            layer.weight("bias", &row)?,
        ];
        Ok(x.builder().apply(
            Norm {
                centered: true,
                eps,
            },
            &operands,
        ))
    }

    /// A convolution with square filters and no bias. `x` is `[batch, channels, height, width]`,
    /// and is padded already.
    pub fn convolution(
        &self,
        name: &str,
        x: Expr<'g>,
        out_channels: usize,
        kernel_size: usize,
        stride: usize,
    ) -> Result<Expr<'g>> {
        let filters = self.enter(name).weight(
            "weight",
            &[
                out_channels.into(),
                x.dim(1),
                kernel_size.into(),
                kernel_size.into(),
            ],
        )?;
        Ok(x.builder().apply(
            Conv {
                strides: vec![stride; 2],
                dilations: vec![1; 2],
                groups: 1,
            },
            &[x, filters],
        ))
    }

    /// Batch normalization of images. In training it uses the statistics of the batch and outputs
    /// the updated running statistics; otherwise it uses the running ones.
    pub fn batch_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Result<Expr<'g>> {
        const MOMENTUM: f64 = 0.1;
        let layer = self.enter(name);
        let builder = x.builder();
        let vector = |name| layer.weight(name, &[x.dim(1)]);
        let mut mean = vector("running_mean")?;
        let mut variance = vector("running_var")?;
        if self.network.purpose == Purpose::Training {
            let [batch_mean, batch_variance] = channel_statistics(x);
            let count = x.dim(0) * x.dim(2) * x.dim(3);
            let count = builder.size(&count).cast(x.dtype());
            let unbiased = batch_variance * (count / (count - 1.0).max(x.scalar(1.0)));
            for (name, running, current) in [
                ("running_mean", mean, batch_mean),
                ("running_var", variance, unbiased),
            ] {
                builder.output(
                    format!("{}{name}", layer.prefix),
                    running + (current - running) * MOMENTUM,
                );
            }
            mean = batch_mean;
            variance = batch_variance;
        }
        Ok(normalize_channels(
            x,
            [vector("weight")?, vector("bias")?, mean, variance],
            eps,
        ))
    }
}
