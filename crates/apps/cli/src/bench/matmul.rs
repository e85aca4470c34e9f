//! A model of nothing but square matrix products.

use std::collections::BTreeMap;

use anyhow::Result;
use schwann_artifact::{Definition, encode};
use schwann_ir::{Builder, DType, Dim, Tensor, Type};
use schwann_runtime::Store;

const LAYERS: usize = 4;

/// An artifact that multiplies `size` rows by matrices of that size.
pub fn artifact(size: usize) -> Result<Vec<u8>> {
    let builder = Builder::new();
    let mut weights = BTreeMap::new();
    let side = Dim::from(size);
    let mut x = builder.input("x", Type::new(DType::F32, [Dim::symbol("rows"), side]));
    for name in (0..LAYERS).map(|layer| format!("matrix.{layer}")) {
        // Each row sums to about one, so the values neither grow nor vanish.
        let values = (0..size * size)
            .map(|place| (1 + place % 3) as f32 / (2 * size) as f32)
            .collect();
        let matrix = Tensor::new(&[size, size], values)?;
        x = x.matmul(builder.param(name.as_str(), matrix.ty()));
        weights.insert(name.into(), matrix);
    }
    builder.output("y", x);
    let definition = Definition {
        graph: builder.finish()?,
        axis_names: BTreeMap::new(),
        limits: BTreeMap::new(),
        precision: Default::default(),
        weights: Default::default(),
        metadata: BTreeMap::new(),
    };
    let mut bytes = Vec::new();
    encode(
        &definition,
        &Store::borrowing(weights),
        &Default::default(),
        "portable",
    )
    .write_to(&mut bytes)?;
    Ok(bytes)
}
