//! Changes the type of the KV cache in a step graph.

use schwann_ir::ops::{
    Attention, Broadcast, Cast, Hadamard, QuantizeRows, Reshape, Sequences, Transpose,
};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Op, TypeError};

/// A step graph with its KV cache in `dtype`. The cache of `graph` is `float32` or `bfloat16`.
///
/// In `int8`, each token has a scale for each head. A few channels of the keys are far larger than
/// the rest and would set that scale, so keys are rotated first. Queries are rotated alike, which
/// keeps the scores.
pub(crate) fn with_cache_dtype(graph: &Graph, dtype: DType) -> Result<Graph, TypeError> {
    let is_quantized = dtype == DType::I8;
    let scale_len = Dim::from(if is_quantized {
        QuantizeRows::SCALE_BYTES
    } else {
        0
    });
    let state = graph.state();
    let builder = Builder::new();
    let mut copies: Vec<Option<Expr>> = vec![None; graph.value_count()];
    // Whether each value is a tensor of the cache, or a view of one.
    let mut is_cache = vec![false; graph.value_count()];
    for port in graph.inputs() {
        let mut ty = graph.ty(port.value).clone();
        if state.iter().any(|state| state.before == port.value) {
            is_cache[port.value.index()] = true;
            ty.dtype = dtype;
            lengthen_rows(&mut ty.shape, &scale_len);
        }
        copies[port.value.index()] = Some(builder.input(port.name.clone(), ty));
    }
    for node in graph.nodes() {
        builder.set_origin(node.origin.clone());
        let operands = node.operands.iter();
        let mut operands: Vec<Expr> = operands.flat_map(|value| copies[value.index()]).collect();
        let reads_cache = node.operands.first().is_some_and(|x| is_cache[x.index()]);
        let mut op = node.op.clone();
        match &mut op {
            Op::Scatter(_) if reads_cache => {
                let holds_keys = state
                    .iter()
                    .any(|state| state.after == node.results[0] && state.name.ends_with(".keys"));
                let mut updates = unrounded(operands[2]);
                if is_quantized && holds_keys {
                    updates = builder.apply(Hadamard {}, &[updates]);
                }
                operands[2] = if is_quantized {
                    builder.apply(QuantizeRows {}, &[updates])
                } else {
                    updates.cast(dtype)
                };
            }
            Op::Reshape(Reshape { shape }) | Op::Broadcast(Broadcast { shape }) if reads_cache => {
                lengthen_rows(shape, &scale_len);
            }
            Op::Attention(Attention {
                sequences: Sequences::Paged,
                ..
            }) if is_quantized => operands[0] = builder.apply(Hadamard {}, &operands[..1]),
            _ => {}
        }
        for (value, copy) in node.results.iter().zip(builder.apply_all(op, &operands)) {
            copies[value.index()] = Some(copy);
            is_cache[value.index()] = reads_cache;
        }
    }
    for port in graph.outputs() {
        let copy = copies[port.value.index()].expect("an output is defined");
        builder.output(port.name.clone(), copy);
    }
    builder.finish()
}

fn lengthen_rows(shape: &mut [Dim], by: &Dim) {
    if let Some(len) = shape.last_mut() {
        *len = &*len + by;
    }
}

/// New keys or values as `float32`, before they were cast to the type of the cache.
fn unrounded(updates: Expr<'_>) -> Expr<'_> {
    if let Some((transpose, [x])) = updates.matches::<Transpose, 1>() {
        return unrounded(x).transpose(&transpose.perm);
    }
    match updates.matches::<Cast, 1>() {
        Some((_, [x])) if x.dtype() == DType::F32 => x,
        _ => updates.cast(DType::F32),
    }
}
