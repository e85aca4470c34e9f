//! Attention, MultiHeadAttention, GroupQueryAttention and RotaryEmbedding.

use schwann_ir::ops::{BinaryFn, Comparison};
use schwann_ir::{DType, Dim, Expr, List};

use super::fused::biased;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::attention::{after_past, rotate, window};
use crate::ops::multi_head::{self, Heads, per_batch, shape_of};
use crate::ops::slice::part;

/// A scale of 0 asks for the default.
fn heads_of<'g>(node: &Node<'_, 'g>, operands: [Expr<'g>; 3]) -> Outcome<Heads<'g>> {
    Heads::new(
        operands,
        node.optional_float("scale")?.filter(|&scale| scale != 0.0),
    )
}

/// Splits the last axis into queries, keys and values of the given sizes.
fn split_qkv<'g>(x: Expr<'g>, [queries, keys, values]: &[Dim; 3]) -> [Expr<'g>; 3] {
    // The reshape does nothing but require that the sizes cover the axis.
    let axis = x.last_axis();
    let both = queries + keys;
    let x = x.reshape(&[&x.shape()[..axis], &[&both + values]].concat());
    [
        part(x, axis, &Dim::ZERO, queries),
        part(x, axis, queries, keys),
        part(x, axis, &both, values),
    ]
}

/// Entry `index` of `axis`, which must have `count` of them, without that axis.
fn entry(x: Expr<'_>, axis: usize, index: usize, count: usize) -> Outcome<Expr<'_>> {
    let mut shape = x.shape();
    ensure!(axis < shape.len(), "{} has no axis {axis}", x.ty());
    shape[axis] = count.into();
    let x = x.reshape(&shape);
    shape.remove(axis);
    Ok(part(x, axis, &index.into(), &Dim::ONE).reshape(&shape))
}

/// Attends under the masks that Attention and MultiHeadAttention share: a mask, a bias, and
/// causality.
fn attend<'g>(
    node: &Node<'_, 'g>,
    operands: [Expr<'g>; 3],
    [mask, bias]: [Option<Expr<'g>>; 2],
) -> Outcome<Expr<'g>> {
    let mut heads = heads_of(node, operands)?;
    let penalty = node.float("mask_filter_value", -10_000.0)?;
    if let Some(mask) = mask {
        heads.penalize(
            allowed_keys(mask, &operands[0].dim(0), heads.key_positions())?,
            penalty,
        );
    }
    if let Some(bias) = bias {
        heads.add_bias(bias);
    }
    if node.flag("unidirectional", false)? {
        heads.mask_causally(
            node.builder
                .size(&(operands[1].dim(2) - operands[0].dim(2))),
        );
    }
    Ok(multi_head::merge(heads.attend()))
}

/// A mask holds the end of each batch's keys, perhaps followed by their starts; or a flag for each
/// key, or each pair.
fn allowed_keys<'g>(mask: Expr<'g>, batch: &Dim, indices: Expr<'g>) -> Outcome<Expr<'g>> {
    let is_set = mask.scalar(0.0).compare(Comparison::Less, mask);
    match mask.rank() {
        1 => {
            let is_longer = (batch + batch + Dim::ONE).is_at_most(&mask.dim(0));
            ensure!(
                !is_longer,
                "a mask that holds the offsets of packed sequences is not supported"
            );
            // Without starts, the padding supplies zeros.
            let bounds = mask.pad(&[Dim::ZERO], &[batch + batch - mask.dim(0)], 0.0);
            let [ends, starts] =
                [&Dim::ZERO, batch].map(|first| per_batch(part(bounds, 0, first, batch)));
            Ok(starts
                .compare(Comparison::AtMost, indices)
                .binary(BinaryFn::And, indices.compare(Comparison::Less, ends)))
        }
        2 => Ok(is_set.unsqueeze(1).unsqueeze(1)),
        3 => Ok(is_set.unsqueeze(1)),
        _ => Err(format!("a mask of type {} is not supported", mask.ty())),
    }
}

/// Self-attention with its input projection.
pub fn projected<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let projection = biased(
        node.input(0)?.matmul(node.input(1)?),
        node.optional_input(2),
    );
    self_attention(
        node,
        projection,
        node.optional_input(4),
        [3, 5].map(|index| node.optional_input(index)),
    )
}

/// `projection` holds queries, keys and values side by side. Past and present stack the keys and
/// the values.
pub fn self_attention<'g>(
    node: &Node<'_, 'g>,
    projection: Expr<'g>,
    past: Option<Expr<'g>>,
    masks: [Option<Expr<'g>>; 2],
) -> Outcome<Vec<Expr<'g>>> {
    for flag in ["do_rotary", "past_present_share_buffer"] {
        ensure!(!node.flag(flag, false)?, "`{flag}` is not supported");
    }
    node.allow(&["rotary_embedding_dim"]);
    let count = multi_head::count(node, "num_heads")?;
    let [_, _, width] = shape_of(projection)?;
    let sizes = match node.ints("qkv_hidden_sizes")? {
        Some(&[queries, keys, values]) => [queries, keys, values].map(Dim::from),
        Some(sizes) => return Err(format!("`qkv_hidden_sizes` cannot be {}", List(sizes))),
        None => std::array::from_fn(|_| width.floor_div(&3_i64.into())),
    };
    let [queries, keys, values] = split_qkv(projection, &sizes);
    let mut cache = [
        multi_head::split(keys, &count)?,
        multi_head::split(values, &count)?,
    ];
    if let Some(past) = past {
        for (index, new) in cache.iter_mut().enumerate() {
            *new = node.builder.concat(&[entry(past, 0, index, 2)?, *new], 2);
        }
    }
    let mut results = vec![attend(
        node,
        [multi_head::split(queries, &count)?, cache[0], cache[1]],
        masks,
    )?];
    if node
        .proto
        .output
        .get(1)
        .is_some_and(|name| !name.is_empty())
    {
        results.push(node.builder.concat(&cache.map(|x| x.unsqueeze(0)), 0));
    }
    Ok(results)
}

pub fn multi_head<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let count = multi_head::count(node, "num_heads")?;
    let first = node.input(0)?;
    // Packed operands are `[batch, tokens, heads, operands, width]`.
    let unpack =
        |x, index, count| entry(x, 3, index, count).map(|x| multi_head::merge(x.move_axis(2, 1)));
    let mut operands = match node.optional_input(1) {
        None => [
            unpack(first, 0, 3)?,
            unpack(first, 1, 3)?,
            unpack(first, 2, 3)?,
        ],
        Some(packed) if packed.rank() == 5 => [first, unpack(packed, 0, 2)?, unpack(packed, 1, 2)?],
        Some(keys) => [first, keys, node.input(2)?],
    };
    let sizes = operands.map(|x| {
        if x.rank() == 4 {
            x.dim(1) * x.dim(3)
        } else {
            x.dim(2)
        }
    });
    let biases = node.optional_input(3).map(|bias| split_qkv(bias, &sizes));
    for (index, x) in operands.iter_mut().enumerate() {
        // Keys and values that come in heads are cached from an earlier call, and have their bias
        // already.
        if index == 0 || x.rank() != 4 {
            *x = multi_head::split(biased(*x, biases.map(|biases| biases[index])), &count)?;
        }
    }
    if node.flag("unidirectional", false)? && !operands[0].dim(2).is(1) {
        // The reshape requires a new key for each query; nothing defines how others would line up.
        let [batch, heads, _, width] = shape_of(operands[1])?;
        operands[1] = operands[1].reshape(&[batch, heads, operands[0].dim(2), width]);
    }
    let ([keys, values], _) = after_past(node, 6, [operands[1], operands[2]])?;
    Ok(vec![
        attend(
            node,
            [operands[0], keys, values],
            [4, 5].map(|index| node.optional_input(index)),
        )?,
        keys,
        values,
    ])
}

/// Causal attention over a cache in which each batch has its own length.
pub fn group_query<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    ensure!(
        node.int("smooth_softmax", 0)? != 1,
        "`smooth_softmax` is not supported"
    );
    ensure!(
        node.int("qk_output", 0)? == 0,
        "`qk_output` is not supported"
    );
    let builder = node.builder;
    let first = node.input(0)?;
    let (count, key_count) = (
        multi_head::count(node, "num_heads")?,
        multi_head::count(node, "kv_num_heads")?,
    );
    let [queries, keys, values] = match node.optional_input(1) {
        Some(keys) => [first, keys, node.input(2)?],
        None => {
            let width = first
                .dim(2)
                .floor_div(&(&(&count + &key_count) + &key_count));
            split_qkv(
                first,
                &[&count, &key_count, &key_count].map(|count| count * &width),
            )
        }
    };
    let mut queries = multi_head::split(queries, &count)?;
    let mut keys = multi_head::split(keys, &key_count)?;
    let values = multi_head::split(values, &key_count)?;
    let tokens = first.dim(1);

    // A first prompt may be padded at its end, and so be longer than a batch's length.
    let total = node.sizes(6)?.pop().ok_or("the total length is empty")?;
    let lengths = per_batch(node.input(5)?) + 1.0;
    let past_lens = (lengths - builder.size(&tokens)).max(lengths.scalar(0.0));

    let interleaved = node.flag("rotary_interleaved", false)?;
    let tables = [7, 8].map(|index| node.optional_input(index));
    let given_positions = node.optional_input(9);
    if node.flag("do_rotary", false)? {
        let [Some(cos), Some(sin)] = tables else {
            return Err("`do_rotary` needs cosines and sines".into());
        };
        let positions = match given_positions {
            None => past_lens.reshape(&[past_lens.dim(0), Dim::ONE]) + builder.iota(&tokens),
            // For a first prompt only the first position counts.
            Some(given) => {
                let first = given
                    .reshape(&[given.ty().count()])
                    .gather(0, builder.size(&Dim::ZERO));
                let is_first_prompt = builder
                    .size(&total)
                    .compare(Comparison::Equal, builder.size(&tokens));
                is_first_prompt.select(first + builder.iota(&tokens), given)
            }
        };
        let angles = [cos, sin].map(|table| table.gather(0, positions));
        let width = cos.dim(1) * 2_i64.into();
        queries = rotate(queries, &width, angles, interleaved)?;
        keys = rotate(keys, &width, angles, interleaved)?;
    }
    let keys = updated_cache(node.optional_input(3), keys, past_lens, &total)?;
    let values = updated_cache(node.optional_input(4), values, past_lens, &total)?;

    let mut heads = heads_of(node, [queries, keys, values])?;
    heads.softcap = node.float("softcap", 0.0)?;
    let indices = heads.query_positions(past_lens);
    heads.keep(heads.key_positions(), indices.min(lengths - 1.0));
    if let Some(size) = window(node, "local_window_size")? {
        heads.keep(indices - (size - 1.0), heads.key_positions());
    }
    if let Some(bias) = node.optional_input(10) {
        let [.., covered] = shape_of::<4>(bias)?;
        heads.add_bias(bias.pad(
            &[Dim::ZERO; 4],
            &[Dim::ZERO, Dim::ZERO, Dim::ZERO, keys.dim(2) - covered],
            0.0,
        ));
    }
    Ok(vec![multi_head::merge(heads.attend()), keys, values])
}

/// A cache of at least `total` tokens: for each batch its `past_lens` tokens of `past`, then `new`,
/// then zeros.
fn updated_cache<'g>(
    past: Option<Expr<'g>>,
    new: Expr<'g>,
    past_lens: Expr<'g>,
    total: &Dim,
) -> Outcome<Expr<'g>> {
    let [batch, heads, tokens, width] = shape_of(new)?;
    let Some(past) = past else {
        return Ok(new.reshape(&[batch, heads, total.clone(), width]));
    };
    let builder = new.builder();
    let capacity = past.dim(2).larger(total);
    let extended =
        |x: Expr<'g>, by: Dim| x.pad(&[Dim::ZERO; 4], &[Dim::ZERO, Dim::ZERO, by, Dim::ZERO], 0.0);
    // Gathered only for the error, if a length lies outside the cache.
    let past_lens = builder
        .iota(&(past.dim(2).smaller(&(&capacity - &tokens)) + Dim::ONE))
        .gather(0, past_lens);
    let offsets = builder.iota(&capacity).unsqueeze(1) - past_lens;

    // Each head's new tokens are followed by a row of zeros, which fills the rest.
    let rows = &tokens + &Dim::ONE;
    let all_heads = &batch * &heads;
    let first_rows =
        builder
            .iota(&all_heads)
            .reshape(&[batch.clone(), heads.clone(), Dim::ONE, Dim::ONE])
            * builder.size(&rows);
    let sources = first_rows + offsets.max(offsets.scalar(0.0)).min(builder.size(&tokens));
    let table = extended(new, Dim::ONE).reshape(&[all_heads * rows, width]);
    let placed = table.gather(0, sources.reshape(&[batch, heads, capacity.clone()]));
    let kept = extended(past, capacity - past.dim(2)).broadcast(&placed.shape());
    Ok(offsets
        .compare(Comparison::Less, offsets.scalar(0.0))
        .select(kept, placed))
}

pub fn rotary_embedding<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    ensure!(
        node.float("scale", 1.0)? == 1.0,
        "a `scale` other than 1 is not supported"
    );
    ensure!(
        !node.flag("is_packed_batching", false)?,
        "`is_packed_batching` is not supported"
    );
    let x = node.input(0)?;
    let given = node.input(1)?.cast(DType::I64);
    let cos = node.input(2)?;
    let sin = node.input(3)?;
    let width = match node.int("rotary_embedding_dim", 0)? {
        0 => cos.dim(1) * 2_i64.into(),
        width => width.into(),
    };
    let count = match node.int("num_heads", 0)? {
        ..=0 => x.dim(2).floor_div(&width),
        count => count.into(),
    };
    let heads = if x.rank() == 3 {
        multi_head::split(x, &count)?
    } else {
        x
    };
    // A single number is the position of the first token.
    let following = || given.reshape(&[Dim::ONE, Dim::ONE]) + node.builder.iota(&heads.dim(2));
    let positions = if given.rank() < 2 { following() } else { given };
    let pairs = width.floor_div(&2_i64.into());
    let angles = [cos, sin].map(|table| part(table, 1, &Dim::ZERO, &pairs).gather(0, positions));
    let rotated = rotate(heads, &width, angles, node.flag("interleaved", false)?)?;
    Ok(if x.rank() == 3 {
        multi_head::merge(rotated)
    } else {
        rotated
    })
}
