//! The values that variables start from.

use std::f32::consts::TAU;

use schwann_checkpoint::Result;
use schwann_ir::ops::RandomStream;
use schwann_ir::{DType, Variable};

use super::TrainableModel;

/// The layers that a checkpoint for another task may lack.
const HEADS: [&str; 3] = ["bert.pooler.", "classifier.", "pre_classifier."];
/// Those of them that have a row for each label.
const LAST_LAYERS: [&str; 3] = ["classifier", "classifier.1", "classifier.out_proj"];

impl TrainableModel {
    /// Fills `bytes` with the `float32` of `variable`: the checkpoint's, or else new ones as
    /// transformers would make them.
    pub fn initialize(&self, variable: &Variable, seed: u64, bytes: &mut [u8]) -> Result<()> {
        let name = &*variable.name;
        let floats = bytes.as_chunks_mut::<4>().0;
        let is_replaced = self.replaces_head
            && name
                .rsplit_once('.')
                .is_some_and(|(layer, _)| LAST_LAYERS.contains(&layer));
        let is_lacking =
            HEADS.iter().any(|head| name.starts_with(head)) && self.tensors.get(name).is_none();
        if !(is_replaced || is_lacking || self.tensors.stored.is_empty()) {
            let (stored_name, stored) = self.tensors.with_shape(name, &variable.ty.shape)?;
            let tensor = self.tensors.as_floats(&stored_name, stored)?;
            match tensor.dtype() {
                DType::F32 => floats.as_flattened_mut().copy_from_slice(tensor.bytes()),
                _ => {
                    for (own, value) in floats.iter_mut().zip(tensor.floats()) {
                        *own = (value as f32).to_le_bytes();
                    }
                }
            }
            return Ok(());
        }
        let spread = match variable.ty.static_shape().unwrap_or_default()[..] {
            [_] => {
                floats.fill(
                    f32::from(!name.ends_with("bias") && !name.ends_with("running_mean"))
                        .to_le_bytes(),
                );
                return Ok(());
            }
            // He's rule, for filters that a ReLU follows.
            [outputs, _, height, width] if name.contains("convolution") => {
                (2.0 / (outputs * height * width) as f32).sqrt()
            }
            _ => self
                .config
                .or(self.config.either("initializer_range", "init_std"), 0.02)?,
        };
        let stream = name
            .bytes()
            .fold(RandomStream::new([seed as i64, 0]), |stream, byte| {
                RandomStream::new([stream.key(), byte.into()])
            });
        for (place, own) in floats.iter_mut().enumerate() {
            let radius = (-2.0 * (1.0 - stream.uniform(2 * place)).ln()).sqrt();
            *own = (spread * radius * (TAU * stream.uniform(2 * place + 1)).cos()).to_le_bytes();
        }
        Ok(())
    }
}
