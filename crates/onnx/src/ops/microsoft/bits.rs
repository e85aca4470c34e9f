//! The product with weights of a few bits, in blocks. They are widened once, when the model is compiled.

use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::product::multiply;
use crate::ops::slice::part;
use crate::ops::{axes, widen};

pub fn matmul_bits<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    // It permits less precision, and asks for none.
    node.allow(&["accuracy_level"]);
    let (x, bits, block) = (node.input(0)?, node.int("bits", 4)?, node.required_int("block_size")?);
    ensure!([2, 4, 8].contains(&bits) && block >= 8, "{bits} bits in blocks of {block} are not supported");
    let [depth, columns] = [node.required_int("K")?, node.required_int("N")?].map(Dim::from);
    let blocks = axes::ceil_div(&depth, block);

    // [columns, len] from bytes that hold several values each, the lowest bits first.
    let unpack = |bytes: Expr<'g>, len: &Dim| {
        let (per_byte, levels) = (8 / bits, f64::from(1 << bits));
        let bytes = bytes.reshape(&[columns.clone(), axes::ceil_div(len, per_byte), Dim::ONE]).cast(DType::F32);
        let shifted = |by: i64| (bytes / levels.powi(by as i32)).unary(UnaryFn::Floor);
        let values: Vec<Expr> = (0..per_byte).map(|place| shifted(place) - shifted(place + 1) * levels).collect();
        let all = node.builder.concat(&values, 2).reshape(&[columns.clone(), bytes.dim(1) * per_byte.into()]);
        part(all, 1, &Dim::ZERO, len)
    };
    let per_block = |values: Expr<'g>| values.cast(DType::F32).reshape(&[columns.clone(), blocks.clone(), Dim::ONE]);
    let zeros = match node.optional_input(3) {
        None => node.builder.scalar(DType::F32, f64::from(1 << (bits - 1))),
        Some(zeros) => per_block(if zeros.dtype().is_float() { zeros } else { unpack(zeros, &blocks) }),
    };
    let padded = &blocks * &block.into();
    let steps = unpack(node.input(1)?, &padded).reshape(&[columns.clone(), blocks.clone(), block.into()]);
    let weights = ((steps - zeros) * per_block(node.input(2)?)).reshape(&[columns.clone(), padded]);
    let y = multiply(widen(x), part(weights, 1, &Dim::ZERO, &depth).transpose_matrix());
    Ok(node.optional_input(5).map_or(y, |bias| y + widen(bias)).cast(x.dtype()))
}
