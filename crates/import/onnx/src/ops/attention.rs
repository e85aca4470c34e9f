//! The standard Attention, FlexAttention and RotaryEmbedding.

use schwann_ir::ops::Softmax;
use schwann_ir::{DType, Dim, Expr};

use super::multi_head::{self, Heads, shape_of};
use super::region::Subgraph;
use super::slice::part;
use super::widen;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::proto::AttributeType;
use crate::tensor;

pub fn attention<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let is_merged = node.input(0)?.rank() == 3;
    let operand = |index, count| {
        node.allow(&[count]);
        if is_merged {
            multi_head::split(node.input(index)?, &multi_head::count(node, count)?)
        } else {
            node.input(index)
        }
    };
    let queries = operand(0, "q_num_heads")?;
    let keys = operand(1, "kv_num_heads")?;
    let values = operand(2, "kv_num_heads")?;
    let ([keys, values], past_len) = after_past(node, 4, [keys, values])?;

    // Anything narrower is computed in `f32` anyway.
    let precision = node
        .optional_int("softmax_precision")?
        .map(tensor::dtype)
        .transpose()?;
    let operands = [queries, keys, values].map(|x| {
        if precision == Some(DType::F64) {
            x.cast(DType::F64)
        } else {
            x
        }
    });
    let mut heads = Heads::new(operands, node.optional_float("scale")?)?;
    heads.softcap = node.float("softcap", 0.0)?;
    if let Some(mask) = node.optional_input(3) {
        add_mask(node, &mut heads, mask, &keys.dim(2));
    }
    let mut first_query = node.builder.size(&past_len);
    if let Some(lengths) = node.optional_input(6).map(multi_head::per_batch) {
        ensure!(
            node.optional_input(4).is_none(),
            "`nonpad_kv_seqlen` cannot be combined with past keys"
        );
        heads.keep(heads.key_positions(), lengths - 1.0);
        first_query = lengths - node.builder.size(&queries.dim(2));
    }
    if node.flag("is_causal", false)? {
        heads.mask_causally(first_query);
    }
    if let Some(reach) = window(node, "left_window_size")? {
        heads.keep(
            heads.query_positions(first_query) - reach,
            heads.key_positions(),
        );
    }
    if let Some(reach) = window(node, "right_window_size")? {
        heads.keep(
            heads.key_positions() - reach,
            heads.query_positions(first_query),
        );
    }

    let result = heads.attend().cast(queries.dtype());
    let mut results = vec![
        if is_merged {
            multi_head::merge(result)
        } else {
            result
        },
        keys,
        values,
    ];
    let mode = node.int("qk_matmul_output_mode", 0)?;
    if node.proto.output.len() > results.len() {
        let stages = heads.stages();
        let stages = [
            stages.products,
            stages.capped,
            stages.biased,
            stages.weights,
        ];
        let stage = usize::try_from(mode).ok().and_then(|mode| stages.get(mode));
        results.push(
            stage
                .ok_or_else(|| format!("`qk_matmul_output_mode` cannot be {mode}"))?
                .cast(queries.dtype()),
        );
    }
    Ok(results)
}

/// FlexAttention: subgraphs may change the scores before the softmax, and the weights after it.
pub fn flex_attention<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    let precision = node
        .optional_int("softmax_precision")?
        .map_or(Ok(widen(operands[0]).dtype()), tensor::dtype)?;
    let heads = Heads::new(operands, node.optional_float("scale")?)?;
    let modified = |name: &str, x: Expr<'g>| {
        if node.attribute(name, AttributeType::Graph)?.is_none() {
            return Ok(x);
        }
        match Subgraph::of(node, name)?.lower(node.builder, &[x])?[..] {
            [result] => Ok(result.reshape(&x.shape())),
            _ => Err(format!("`{name}` must have one output")),
        }
    };
    let scores = modified("score_mod", heads.stages().products.cast(precision))?;
    Ok(heads.weigh(modified(
        "prob_mod",
        node.builder.apply(Softmax {}, &[scores]),
    )?))
}

/// Appends the new keys and values to the KV cache in inputs `index` and `index + 1`. Also gives
/// the number of past tokens.
pub fn after_past<'g>(
    node: &Node<'_, 'g>,
    index: usize,
    new: [Expr<'g>; 2],
) -> Outcome<([Expr<'g>; 2], Dim)> {
    match (node.optional_input(index), node.optional_input(index + 1)) {
        (None, None) => Ok((new, Dim::ZERO)),
        (Some(keys), Some(values)) => {
            let joined =
                [[keys, new[0]], [values, new[1]]].map(|parts| node.builder.concat(&parts, 2));
            Ok((joined, keys.dim(2)))
        }
        _ => Err("past keys and past values must be given together".into()),
    }
}

/// From opset 24 a mask may end early, which hides the remaining keys.
fn add_mask<'g>(node: &Node<'_, 'g>, heads: &mut Heads<'g>, mask: Expr<'g>, keys: &Dim) {
    let before = vec![Dim::ZERO; mask.rank()];
    let mut after = before.clone();
    if let Some(missing) = after.last_mut().filter(|_| node.opset >= 24) {
        *missing = keys - &mask.dim(mask.last_axis());
    }
    match mask.dtype() {
        DType::Bool => heads.penalize(mask.pad(&before, &after, 0.0), f64::NEG_INFINITY),
        dtype if dtype.is_float() => heads.add_bias(mask.pad(&before, &after, f64::NEG_INFINITY)),
        _ => heads.add_bias(
            mask.cast(DType::F32)
                .pad(&before, &after, f64::NEG_INFINITY),
        ),
    }
}

/// How far a query may look to one side, if that is limited.
pub fn window(node: &Node<'_, '_>, name: &str) -> Outcome<Option<f64>> {
    let reach = node.int(name, -1)?;
    ensure!(reach >= -1, "`{name}` cannot be {reach}");
    Ok((reach >= 0).then_some(reach.min(schwann_ir::MAX_SIZE) as f64))
}

pub fn rotary_embedding<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    node.allow(&["num_heads"]);
    let x = node.input(0)?;
    let heads = if x.rank() == 3 {
        multi_head::split(x, &multi_head::count(node, "num_heads")?)?
    } else {
        x
    };
    let width = match node.int("rotary_embedding_dim", 0)? {
        0 => heads.dim(3),
        width => width.into(),
    };
    let look_up = |table: Expr<'g>| {
        node.optional_input(3)
            .map_or(table, |positions| table.gather(0, positions))
    };
    let angles = [look_up(node.input(1)?), look_up(node.input(2)?)];
    let rotated = rotate(heads, &width, angles, node.flag("interleaved", false)?)?;
    Ok(if x.rank() == 3 {
        multi_head::merge(rotated)
    } else {
        rotated
    })
}

/// Rotary position embedding (RoPE): rotates pairs among the first `width` entries of each head.
/// Cosines and sines are `[batch, tokens, width / 2]`.
pub fn rotate<'g>(
    x: Expr<'g>,
    width: &Dim,
    angles: [Expr<'g>; 2],
    interleaved: bool,
) -> Outcome<Expr<'g>> {
    let [batch, heads, tokens, head_dim] = shape_of(x)?;
    ensure!(
        angles.iter().all(|table| table.rank() == 3),
        "expected an angle for each batch, token and pair"
    );
    let builder = x.builder();
    let pairs = width.floor_div(&2_i64.into());
    let shape = |width: &Dim| [batch.clone(), heads.clone(), tokens.clone(), width.clone()];
    let [cos, sin] = angles.map(|table| table.unsqueeze(1).broadcast(&shape(&pairs)));
    let (second_start, step) = if interleaved {
        (&Dim::ONE, 2)
    } else {
        (&pairs, 1)
    };
    let first = x.slice(3, &Dim::ZERO, &pairs, step);
    let second = x.slice(3, second_start, &pairs, step);
    let rotated = [first * cos - second * sin, first * sin + second * cos];
    let rotated = if interleaved {
        builder.concat(&rotated.map(|x| x.unsqueeze(4)), 4)
    } else {
        builder.concat(&rotated, 3)
    };
    let rotated = rotated.reshape(&shape(width));
    if *width == head_dim {
        return Ok(rotated);
    }
    Ok(builder.concat(&[rotated, part(x, 3, width, &(&head_dim - width))], 3))
}
