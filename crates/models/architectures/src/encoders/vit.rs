//! ViT: square patches of an image are the tokens, and layers normalize before each branch.

use schwann_ir::{DType, Dim, Expr, Type};

use super::stack::{Names, Stack, first_token};
use crate::blocks::{Network, Place, Scope};
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

const NAMES: Names = Names {
    layer: "encoder.layer",
    qkv: [
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
    ],
    mix: ["attention.output.dense", "layernorm_before"],
    feed_forward: ["intermediate.dense", "output.dense", "layernorm_after"],
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let stack = Stack::read(config)?;
    let root = Scope::root(network);
    let has_qkv_bias = config.or("qkv_bias", true)?;
    let base = root.enter("vit");
    let mut x = embed(config, network, &base.enter("embeddings"), stack.width)?;
    for index in 0..stack.layers {
        let layer = base.enter(format!("{}.{index}", NAMES.layer));
        x = x + stack.attend(
            &layer,
            &NAMES,
            layer.layer_norm(NAMES.mix[1], x, stack.eps)?,
            has_qkv_bias,
            None,
        )?;
        x = x + stack.feed_forward(
            &layer,
            &NAMES,
            layer.layer_norm(NAMES.feed_forward[2], x, stack.eps)?,
        )?;
    }
    let x = base.layer_norm("layernorm", x, stack.eps)?;
    labels.map_or(Ok(x), |labels| {
        root.linear("classifier", first_token(x), labels, true)
    })
}

/// A learned token for the whole image, and then one for each patch.
fn embed<'g>(
    config: &Config,
    network: &'g Network<'g>,
    tables: &Scope<'g>,
    width: usize,
) -> Result<Expr<'g>> {
    let side: usize = config.or("image_size", 224)?;
    let patch: usize = config.or("patch_size", 16)?;
    let channels: usize = config.or("num_channels", 3)?;
    let batch = Dim::symbol("batch");
    let count = (side / patch).pow(2);
    let ty = Type::new(
        DType::F32,
        [batch.clone(), channels.into(), side.into(), side.into()],
    );
    let pixels = network.builder.input("pixel_values", ty);
    let patches = tables.convolution("patch_embeddings.projection", pixels, width, patch, patch)?;
    let patches = patches
        .reshape(&[batch.clone(), width.into(), count.into()])
        .transpose_matrix()
        + tables.weight("patch_embeddings.projection.bias", &[width.into()])?;
    let whole = tables
        .weight("cls_token", &[1, 1, width].map(Dim::from))?
        .broadcast(&[batch, Dim::ONE, width.into()]);
    let places = tables.weight("position_embeddings", &[1, 1 + count, width].map(Dim::from))?;
    Ok(tables.dropped(
        Place::Embeddings,
        network.builder.concat(&[whole, patches], 1) + places,
    ))
}
