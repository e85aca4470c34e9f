//! Layers with weights.

use std::fmt::Display;

use schwann_decompose::norm::{channel_statistics, normalize_channels};
use schwann_ir::ops::{Conv, Norm};
use schwann_ir::{Dim, Expr};

use super::{Network, Place, Purpose};
use schwann_checkpoint::Result;

/// A module of the checkpoint, such as `model.layers.3`, whose layers are named from there.
#[derive(Clone)]
pub struct Scope<'g> {
    pub network: &'g Network<'g>,
    prefix: String,
}

/// A table of embeddings that may also serve as the head.
#[derive(Clone, Copy)]
pub struct Vocabulary<'g> {
    pub embeddings: Expr<'g>,
    head: Expr<'g>,
}

impl<'g> Vocabulary<'g> {
    pub fn logits(self, x: Expr<'g>) -> Expr<'g> {
        x.builder().set_origin("lm_head");
        x.matmul(self.head.transpose_matrix())
    }
}

impl<'g> Scope<'g> {
    pub fn root(network: &'g Network<'g>) -> Self {
        Self {
            network,
            prefix: String::new(),
        }
    }

    /// The module `name` within this one. Profiles attribute what is built next to it.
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

    /// `x` with the dropout of `place`, if there is any.
    pub fn dropped(&self, place: Place, x: Expr<'g>) -> Expr<'g> {
        self.network.dropout.apply(place, x)
    }

    /// The table of the embedding layer `name`.
    pub fn table(&self, name: &str, shape: [usize; 2]) -> Result<Expr<'g>> {
        self.enter(name).weight("weight", &shape.map(Dim::from))
    }

    /// Where the two layers are tied, the files may hold either table or both. Both are used if
    /// they differ.
    pub fn vocabulary(
        &self,
        [embeddings, head]: [&str; 2],
        shape: [usize; 2],
        tied: bool,
    ) -> Result<Vocabulary<'g>> {
        let stored = [embeddings, head].map(|name| {
            self.network
                .tensors
                .get(&format!("{}{name}.weight", self.prefix))
        });
        let shared = match stored {
            [None, Some(_)] if tied => head,
            [first, second] if tied && (second.is_none() || first == second) => embeddings,
            _ => {
                let embeddings = self.table(embeddings, shape)?;
                return Ok(Vocabulary {
                    embeddings,
                    head: self.table(head, shape)?,
                });
            }
        };
        let table = self.table(shared, shape)?;
        Ok(Vocabulary {
            embeddings: table,
            head: table,
        })
    }

    /// A linear layer whose weight has a row for each of its `width` outputs.
    pub fn linear(
        &self,
        name: &str,
        x: Expr<'g>,
        width: usize,
        has_bias: bool,
    ) -> Result<Expr<'g>> {
        let layer = self.enter(name);
        let product = x.matmul(
            layer
                .weight("weight", &[width.into(), x.dim(x.last_axis())])?
                .transpose_matrix(),
        );
        Ok(if has_bias {
            product + layer.weight("bias", &[width.into()])?
        } else {
            product
        })
    }

    /// A linear layer with a bias, whose weight has a column for each output.
    pub fn linear_by_columns(&self, name: &str, x: Expr<'g>, width: usize) -> Result<Expr<'g>> {
        let layer = self.enter(name);
        Ok(x.matmul(layer.weight("weight", &[x.dim(1), width.into()])?)
            + layer.weight("bias", &[width.into()])?)
    }

    pub fn rms_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Result<Expr<'g>> {
        let row = [x.dim(x.last_axis())];
        let gain = self.enter(name).weight("weight", &row)?;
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

    /// `width` square filters without a bias, over `[batch, channels, height, width]` that is
    /// padded already.
    pub fn convolution(
        &self,
        name: &str,
        x: Expr<'g>,
        width: usize,
        size: usize,
        stride: usize,
    ) -> Result<Expr<'g>> {
        let filters = self.enter(name).weight(
            "weight",
            &[width.into(), x.dim(1), size.into(), size.into()],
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

    /// Normalizes each channel of an image: in training by the statistics of the batch, and else by
    /// their running means.
    pub fn batch_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Result<Expr<'g>> {
        const MOMENTUM: f64 = 0.1;
        let layer = self.enter(name);
        let builder = x.builder();
        let vector = |name| layer.weight(name, &[x.dim(1)]);
        let [mut mean, mut variance] = [vector("running_mean")?, vector("running_var")?];
        if self.network.purpose == Purpose::Training {
            let [own_mean, own_variance] = channel_statistics(x);
            let count = x.dim(0) * x.dim(2) * x.dim(3);
            let count = builder.size(&count).cast(x.dtype());
            let unbiased = own_variance * (count / (count - 1.0).max(x.scalar(1.0)));
            for (name, last, own) in [
                ("running_mean", mean, own_mean),
                ("running_var", variance, unbiased),
            ] {
                builder.output(
                    format!("{}{name}", layer.prefix),
                    last + (own - last) * MOMENTUM,
                );
            }
            [mean, variance] = [own_mean, own_variance];
        }
        Ok(normalize_channels(
            x,
            [vector("weight")?, vector("bias")?, mean, variance],
            eps,
        ))
    }
}
