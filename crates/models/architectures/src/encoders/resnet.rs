//! ResNet: stages of residual blocks of convolutions. Activations are
//! `[batch, channels, height, width]`.

use schwann_checkpoint::{Config, Result};
use schwann_ir::ops::Reduction;
use schwann_ir::{DType, Dim, Expr, Type};

use crate::blocks::{Activation, Network, Scope};

const EPS: f64 = 1e-5;
/// How many times narrower a bottleneck is than its block.
const REDUCTION: usize = 4;

struct ResNet {
    activation: Activation,
    has_bottlenecks: bool,
    /// Whether the first layer of a bottleneck takes the stride, rather than the second.
    downsample_in_bottleneck: bool,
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
        downsample_in_bottleneck: config.or("downsample_in_bottleneck", false)?,
    };
    let stage_channels: Vec<usize> = config.required("hidden_sizes")?;
    let depths: Vec<usize> = config.required("depths")?;
    if stage_channels.len() != depths.len() {
        return Err(config.invalid(
            "depths",
            format!("as long as the {} `hidden_sizes`", stage_channels.len()),
        ));
    }
    let root = Scope::root(network);
    let downsample_in_first_stage = config.or("downsample_in_first_stage", false)?;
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

    let stem = conv_norm(
        &root.enter("resnet.embedder.embedder"),
        pixels,
        config.or("embedding_size", 64)?,
        7,
        2,
    )?;
    let mut x = max_pool(model.activation.apply(stem));
    for (stage, (channels, depth)) in stage_channels.into_iter().zip(depths).enumerate() {
        for index in 0..depth {
            let stride = if index == 0 && (stage > 0 || downsample_in_first_stage) {
                2
            } else {
                1
            };
            x = model.block(
                &root.enter(format!("resnet.encoder.stages.{stage}.layers.{index}")),
                x,
                channels,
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
        channels: usize,
        stride: usize,
    ) -> Result<Expr<'g>> {
        let keeps_shape = stride == 1 && x.dim(1) == channels.into();
        let shortcut = if keeps_shape {
            x
        } else {
            conv_norm(&block.enter("shortcut"), x, channels, 1, stride)?
        };
        // The output channels, the kernel size and the stride of each layer.
        let layers: &[_] = match (self.has_bottlenecks, self.downsample_in_bottleneck) {
            (false, _) => &[(channels, 3, stride), (channels, 3, 1)],
            (true, false) => &[
                (channels / REDUCTION, 1, 1),
                (channels / REDUCTION, 3, stride),
                (channels, 1, 1),
            ],
            (true, true) => &[
                (channels / REDUCTION, 1, stride),
                (channels / REDUCTION, 3, 1),
                (channels, 1, 1),
            ],
        };
        let mut branch = x;
        for (index, &(channels, kernel_size, stride)) in layers.iter().enumerate() {
            // The activation of the last layer follows the sum, and those before it are always
            // ReLU.
            let input = if index == 0 {
                branch
            } else {
                Activation::Relu.apply(branch)
            };
            branch = conv_norm(
                &block.enter(format!("layer.{index}")),
                input,
                channels,
                kernel_size,
                stride,
            )?;
        }
        Ok(self.activation.apply(branch + shortcut))
    }
}

/// A convolution with "same" padding, and its batch norm.
fn conv_norm<'g>(
    scope: &Scope<'g>,
    x: Expr<'g>,
    channels: usize,
    kernel_size: usize,
    stride: usize,
) -> Result<Expr<'g>> {
    let convolved = scope.convolution(
        "convolution",
        pad(x, kernel_size / 2, 0.0),
        channels,
        kernel_size,
        stride,
    )?;
    scope.batch_norm("normalization", convolved, EPS)
}

/// 3x3 max pooling with a stride of 2.
fn max_pool(x: Expr<'_>) -> Expr<'_> {
    let windows = pad(x, 1, f64::NEG_INFINITY)
        .windows(2, 3, 2, 1)
        .windows(3, 3, 2, 1);
    windows
        .reduce(Reduction::Max, &[4, 5])
        .reshape(&[0, 1, 2, 3].map(|axis| windows.dim(axis)))
}

fn pad(x: Expr<'_>, margin: usize, fill: f64) -> Expr<'_> {
    let margins = [0, 0, margin, margin].map(Dim::from);
    x.pad(&margins, &margins, fill)
}
