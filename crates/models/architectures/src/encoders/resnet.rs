//! ResNet: stages of residual blocks of convolutions. Activations are
//! `[batch, channels, height, width]`.

use schwann_ir::ops::Reduction;
use schwann_ir::{DType, Dim, Expr, Type};

use crate::blocks::{Activation, Network, Scope};
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

const EPS: f64 = 1e-5;
/// How many times narrower a bottleneck is than its block.
const REDUCTION: usize = 4;

struct ResNet {
    activation: Activation,
    has_bottlenecks: bool,
    /// Whether the first layer of a bottleneck takes the stride, rather than the second.
    strides_early: bool,
}

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let model = ResNet {
        activation: Activation::read(config, "hidden_act", "relu")?,
        has_bottlenecks: config.choice(
            "layer_type",
            "bottleneck",
            &[("basic", false), ("bottleneck", true)],
        )?,
        strides_early: config.or("downsample_in_bottleneck", false)?,
    };
    let widths: Vec<usize> = config.required("hidden_sizes")?;
    let depths: Vec<usize> = config.required("depths")?;
    if widths.len() != depths.len() {
        return Err(config.invalid(
            "depths",
            format!("as long as the {} `hidden_sizes`", widths.len()),
        ));
    }
    let root = Scope::root(network);
    let strides_at_once = config.or("downsample_in_first_stage", false)?;
    let channels = config.or("num_channels", 3_usize)?.into();
    let ty = Type::new(
        DType::F32,
        [
            Dim::symbol("batch"),
            channels,
            Dim::symbol("height"),
            Dim::symbol("width"),
        ],
    );
    let pixels = network.builder.input("pixel_values", ty);

    let stem = layer(
        &root.enter("resnet.embedder.embedder"),
        pixels,
        config.or("embedding_size", 64)?,
        7,
        2,
    )?;
    let mut x = halve(model.activation.apply(stem));
    for (stage, (width, depth)) in widths.into_iter().zip(depths).enumerate() {
        for index in 0..depth {
            let stride = if index == 0 && (stage > 0 || strides_at_once) {
                2
            } else {
                1
            };
            x = model.block(
                &root.enter(format!("resnet.encoder.stages.{stage}.layers.{index}")),
                x,
                width,
                stride,
            )?;
        }
    }
    let Some(labels) = labels else { return Ok(x) };
    root.enter("resnet.pooler");
    root.linear(
        "classifier.1",
        x.mean(&[2, 3]).reshape(&x.shape()[..2]),
        labels,
        true,
    )
}

impl ResNet {
    fn block<'g>(
        &self,
        block: &Scope<'g>,
        x: Expr<'g>,
        width: usize,
        stride: usize,
    ) -> Result<Expr<'g>> {
        let keeps_shape = stride == 1 && x.dim(1) == width.into();
        let shortcut = if keeps_shape {
            x
        } else {
            layer(&block.enter("shortcut"), x, width, 1, stride)?
        };
        // Each with its width, size and stride.
        let layers: &[_] = match (self.has_bottlenecks, self.strides_early) {
            (false, _) => &[(width, 3, stride), (width, 3, 1)],
            (true, false) => &[
                (width / REDUCTION, 1, 1),
                (width / REDUCTION, 3, stride),
                (width, 1, 1),
            ],
            (true, true) => &[
                (width / REDUCTION, 1, stride),
                (width / REDUCTION, 3, 1),
                (width, 1, 1),
            ],
        };
        let mut branch = x;
        for (index, &(width, size, stride)) in layers.iter().enumerate() {
            // The activation of the last layer follows the sum, and those before it are always
            // ReLU.
            let input = if index == 0 {
                branch
            } else {
                Activation::Relu.apply(branch)
            };
            branch = layer(
                &block.enter(format!("layer.{index}")),
                input,
                width,
                size,
                stride,
            )?;
        }
        Ok(self.activation.apply(branch + shortcut))
    }
}

/// A convolution that keeps the size, apart from its stride, and its norm.
fn layer<'g>(
    scope: &Scope<'g>,
    x: Expr<'g>,
    width: usize,
    size: usize,
    stride: usize,
) -> Result<Expr<'g>> {
    let sums = scope.convolution("convolution", framed(x, size / 2, 0.0), width, size, stride)?;
    scope.batch_norm("normalization", sums, EPS)
}

/// The largest of each 3x3 window, at every other place.
fn halve(x: Expr<'_>) -> Expr<'_> {
    let windows = framed(x, 1, f64::NEG_INFINITY)
        .windows(2, 3, 2, 1)
        .windows(3, 3, 2, 1);
    windows
        .reduce(Reduction::Max, &[4, 5])
        .reshape(&[0, 1, 2, 3].map(|axis| windows.dim(axis)))
}

fn framed(x: Expr<'_>, margin: usize, fill: f64) -> Expr<'_> {
    let margins = [0, 0, margin, margin].map(Dim::from);
    x.pad(&margins, &margins, fill)
}
