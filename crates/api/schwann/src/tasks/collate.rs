//! Stacks prepared inputs into the tensors of a batch.

use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS};
use schwann_data::task_config::Images;
use schwann_ir::{DType, Tensor};

use super::input::Features;

/// The graph input called `name`: the ids, the attention mask or the token types of each text,
/// padded with zeros to `length`.
pub(super) fn tokens(rows: &[&Features], name: &str, length: usize, dtype: DType) -> Tensor {
    let mut values: Vec<u32> = Vec::with_capacity(rows.len() * length);
    for (index, row) in rows.iter().enumerate() {
        if let Features::Tokens { tokens, .. } = row {
            match name {
                INPUT_IDS => values.extend(&tokens.ids),
                ATTENTION_MASK => values.resize(values.len() + tokens.ids.len(), 1),
                _ => values.extend(&tokens.types),
            }
        }
        values.resize((index + 1) * length, 0);
    }
    Tensor::from_ints(
        dtype,
        &[rows.len(), length],
        values.into_iter().map(i128::from),
    )
}

/// The normalized pixels of the images, as `[rows, 3, height, width]`.
pub(super) fn pixels(rows: &[&Features], settings: &Images, dtype: DType) -> Tensor {
    let [height, width] = settings.size;
    let shape = [rows.len(), 3, height, width];
    let mut values = Vec::new();
    for row in rows {
        if let Features::Pixels(image) = row {
            image.write_channels(settings, &mut values);
        }
    }
    match dtype {
        DType::F32 => Tensor::new(&shape, values).expect("each image has that size"),
        _ => Tensor::from_floats(dtype, &shape, values.into_iter().map(f64::from)),
    }
}
