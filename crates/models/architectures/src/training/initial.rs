//! The initial values of variables.

use std::f32::consts::TAU;

use schwann_checkpoint::Result;
use schwann_ir::ops::RandomStream;
use schwann_ir::{DType, Variable};

use super::TrainableModel;

/// The layers that a checkpoint for another task may lack.
const HEADS: [&str; 3] = ["bert.pooler.", "classifier.", "pre_classifier."];
/// The head layers that have a row for each label.
const LAST_LAYERS: [&str; 3] = ["classifier", "classifier.1", "classifier.out_proj"];

impl TrainableModel {
    /// Fills `bytes` with the `float32` values of `variable`: those of the checkpoint, or else
    /// random ones as transformers would initialize them.
    pub fn initialize(&self, variable: &Variable, seed: u64, bytes: &mut [u8]) -> Result<()> {
        let name = &*variable.name;
        let floats = bytes.as_chunks_mut::<4>().0;
        let is_replaced = self.replaces_head
            && name
                .rsplit_once('.')
                .is_some_and(|(layer, _)| LAST_LAYERS.contains(&layer));
        let is_missing =
            HEADS.iter().any(|head| name.starts_with(head)) && self.tensors.get(name).is_none();
        if !(is_replaced || is_missing || self.tensors.stored.is_empty()) {
            let (stored_name, stored) = self.tensors.with_shape(name, &variable.ty.shape)?;
            let tensor = self.tensors.as_floats(&stored_name, stored)?;
            match tensor.dtype() {
                DType::F32 => floats.as_flattened_mut().copy_from_slice(tensor.bytes()),
                _ => {
                    for (slot, value) in floats.iter_mut().zip(tensor.floats()) {
                        *slot = (value as f32).to_le_bytes();
                    }
                }
            }
            return Ok(());
        }
        let std = match variable.ty.static_shape().unwrap_or_default()[..] {
            [_] => {
                let is_zero = name.ends_with("bias") || name.ends_with("running_mean");
                let value: f32 = if is_zero { 0.0 } else { 1.0 };
                floats.fill(value.to_le_bytes());
                return Ok(());
            }
            // Kaiming initialization, for filters that a ReLU follows.
            [outputs, _, height, width] if name.contains("convolution") => {
                (2.0 / (outputs * height * width) as f32).sqrt()
            }
            _ => self
                .config
                .or(self.config.either("initializer_range", "init_std"), 0.02)?,
        };
        let mut stream = RandomStream::new([seed as i64, 0]);
        for byte in name.bytes() {
            stream = RandomStream::new([stream.key(), byte.into()]);
        }
        // The Box-Muller transform.
        for (index, slot) in floats.iter_mut().enumerate() {
            let radius = (-2.0 * (1.0 - stream.uniform(2 * index)).ln()).sqrt();
            *slot = (std * radius * (TAU * stream.uniform(2 * index + 1)).cos()).to_le_bytes();
        }
        Ok(())
    }
}
