//! MatMulNBits: a matmul with block-quantized weights.

use schwann_ir::ops::Dequantize;
use schwann_ir::{DType, Dim, Expr};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::matmul::numpy_matmul;
use crate::ops::slice::part;
use crate::ops::{axes, widen};

pub fn matmul_nbits<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    // This attribute permits lower precision, and does not require it.
    node.allow(&["accuracy_level"]);
    let x = node.input(0)?;
    let bits = node.int("bits", 4)?;
    let block = node.required_int("block_size")?;
    ensure!(
        [2, 4, 8].contains(&bits) && block >= 8 && block % 8 == 0,
        "{bits} bits in blocks of {block} are not supported"
    );
    let k = Dim::from(node.required_int("K")?);
    let n = Dim::from(node.required_int("N")?);
    let blocks = axes::ceil_div(&k, block);

    let bits = bits as usize;
    let per_block = [n.clone(), blocks.clone()];
    let dequantize = |codes: Expr<'g>, scales: Expr<'g>, zeros: Expr<'g>| {
        let [scales, zeros] = [scales, zeros].map(|each| each.broadcast(&codes.shape()[..2]));
        node.builder
            .apply(Dequantize::even(bits), &[codes, scales, zeros])
    };
    let constant = |value: f64| node.builder.scalar(DType::F32, value);
    let zeros = match node.optional_input(3) {
        None => constant(f64::from(1 << (bits - 1))),
        Some(zeros) if zeros.dtype().is_float() => zeros.cast(DType::F32).reshape(&per_block),
        Some(zeros) => {
            let bytes = zeros.reshape(&[
                n.clone(),
                Dim::ONE,
                axes::ceil_div(&blocks, 8 / bits as i64),
            ]);
            part(
                dequantize(bytes, constant(1.0), constant(0.0)),
                1,
                &Dim::ZERO,
                &blocks,
            )
        }
    };
    let codes = node
        .input(1)?
        .reshape(&[n, blocks, (block / 8 * bits as i64).into()]);
    let weights = dequantize(
        codes,
        node.input(2)?.cast(DType::F32).reshape(&per_block),
        zeros,
    );
    let y = numpy_matmul(
        widen(x),
        part(weights, 1, &Dim::ZERO, &k).transpose_matrix(),
    );
    Ok(node
        .optional_input(5)
        .map_or(y, |bias| y + widen(bias))
        .cast(x.dtype()))
}
