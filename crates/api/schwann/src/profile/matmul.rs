//! A synthetic model for timing GEMM.

use std::collections::BTreeMap;

use schwann_artifact::{Definition, encode};
use schwann_ir::{Builder, DType, Dim, Tensor, Type};
use schwann_runtime::Store;

use crate::error::Cause;
use crate::{Error, Model, Options};

const LAYERS: usize = 4;

/// Compiles a model of nothing but matmuls, for timing them. Its input `x` is
/// `float32[rows, size]`, which it multiplies by several square matrices in turn.
pub fn matmul_model(size: usize, options: &Options) -> Result<Model, Error> {
    let builder = Builder::new();
    let mut weights = BTreeMap::new();
    let side = Dim::from(size);
    let mut x = builder.input("x", Type::new(DType::F32, [Dim::symbol("rows"), side]));
    for name in (0..LAYERS).map(|layer| format!("matrix.{layer}")) {
        // Each row sums to about one, so the values neither grow nor vanish.
        let values = (0..size * size)
            .map(|index| (1 + index % 3) as f32 / (2 * size) as f32)
            .collect();
        let matrix = Tensor::new(&[size, size], values).map_err(Cause::Tensor)?;
        x = x.matmul(builder.param(name.as_str(), matrix.ty()));
        weights.insert(name.into(), matrix);
    }
    builder.output("y", x);
    let definition = Definition {
        graph: builder.finish().map_err(Cause::Invalid)?,
        axis_names: BTreeMap::new(),
        limits: BTreeMap::new(),
        precision: Default::default(),
        weights: Default::default(),
        metadata: BTreeMap::new(),
    };
    let mut bytes = Vec::new();
    encode(
        &definition,
        &Store::borrowing(weights).table,
        &Default::default(),
        "portable",
    )
    .write_to(&mut bytes)
    .expect("a vector takes any bytes");
    crate::compile_bytes(bytes, options)
}
