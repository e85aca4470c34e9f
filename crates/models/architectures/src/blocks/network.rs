//! A graph under construction, and the weights that it has taken from a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeMap;

use schwann_checkpoint::{Encoding, Result, StoredTensor, Tensors};
use schwann_ir::ops::Attention;
use schwann_ir::{Builder, DType, Dim, Expr, Module, Name, Tensor, Type};

use super::{Dropout, DropoutSite};

/// What a graph is built for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Inference,
    /// Only the shape of the graph. There are no tensors, and every weight is taken to exist with
    /// this type.
    Outline(DType),
    /// Evaluation during training. The weights are `float32` variables, and a language model takes
    /// whole sequences without a KV cache.
    Validation,
    /// A forward pass for training. The weights are `float32` variables, a language model has no KV
    /// cache, and batch norms use the statistics of their batch.
    Training,
}

impl Purpose {
    pub fn has_variables(self) -> bool {
        matches!(self, Self::Validation | Self::Training)
    }
}

pub struct Network<'t> {
    pub builder: Builder,
    pub tensors: &'t Tensors,
    /// The element type of the KV cache.
    pub cache_dtype: DType,
    pub purpose: Purpose,
    pub dropout: Dropout,
    params: RefCell<BTreeMap<Name, Tensor>>,
}

impl<'t> Network<'t> {
    pub fn new(tensors: &'t Tensors, cache_dtype: Option<DType>) -> Self {
        let cache_dtype = cache_dtype.unwrap_or(if tensors.is_quantized() {
            DType::BF16
        } else {
            DType::F32
        });
        Self {
            builder: Builder::new(),
            tensors,
            cache_dtype,
            purpose: Purpose::Inference,
            dropout: Dropout::default(),
            params: RefCell::default(),
        }
    }

    /// The weight that transformers calls `name`, as `float32`. It is stored in its own type, and
    /// the graph casts or dequantizes it.
    pub fn weight(&self, name: &str, shape: &[Dim]) -> Result<Expr<'_>> {
        if self.purpose.has_variables() {
            return Ok(self
                .builder
                .variable(name, Type::new(DType::F32, shape.iter().cloned())));
        }
        if let Purpose::Outline(dtype) = self.purpose {
            return Ok(self
                .builder
                .param(name, Type::new(dtype, shape.iter().cloned()))
                .cast(DType::F32));
        }
        let (name, stored) = self.tensors.with_shape(name, shape)?;
        self.load(name, stored)
    }

    /// The matrices of `count` experts, each of `shape`, one above the other. `name` is either one
    /// tensor with all of them, or has `*` where those of the single experts have their number.
    pub fn stacked_weight(&self, name: &str, count: usize, shape: [usize; 2]) -> Result<Expr<'_>> {
        let [rows, columns] = shape;
        let stacked = vec![count * rows, columns];
        if self.purpose != Purpose::Inference {
            return self.weight(name, &[stacked[0], columns].map(Dim::from));
        }
        if !name.contains('*') {
            let whole = [count, rows, columns].map(Dim::from);
            let (name, stored) = self.tensors.with_shape(name, &whole)?;
            return self.load(
                name,
                &StoredTensor {
                    shape: stacked,
                    ..stored.clone()
                },
            );
        }
        let mut data = Vec::new();
        let mut encoding = None;
        for expert in 0..count {
            let own = name.replace('*', &expert.to_string());
            let (own, stored) = self.tensors.with_shape(&own, &shape.map(Dim::from))?;
            self.tensors.as_floats(&own, stored)?;
            if *encoding.get_or_insert(&stored.encoding) != &stored.encoding {
                return Err(self.tensors.error(
                    &own,
                    "has another type than the other experts; save the model in one type",
                ));
            }
            data.extend_from_slice(&stored.data);
            schwann_os::release(&stored.data);
        }
        let stored = StoredTensor {
            shape: stacked,
            encoding: encoding.expect("there is an expert").clone(),
            data: data.into(),
        };
        self.load(name.into(), &stored)
    }

    fn load(&self, name: String, stored: &StoredTensor) -> Result<Expr<'_>> {
        let Encoding::Quantized(quantization) = &stored.encoding else {
            return Ok(self
                .param(&name, self.tensors.as_floats(&name, stored)?)
                .cast(DType::F32));
        };
        let parts = quantization.unpack(&stored.shape, &stored.data);
        schwann_os::release(&stored.data);
        let parts = parts.ok_or_else(|| {
            self.tensors.error(
                &name,
                "has a scale that is not finite; download the file again",
            )
        })?;
        let scales = self
            .param(&format!("{name}.scales"), parts.scales.off_heap())
            .cast(DType::F32);
        let zeros = match parts.zeros {
            Some(zeros) => self.param(&format!("{name}.zeros"), zeros.off_heap()),
            None => scales
                .scalar(parts.op.middle().into())
                .broadcast(&scales.shape()),
        };
        let codes = self.param(&name, parts.codes.off_heap());
        Ok(self.builder.apply(parts.op, &[codes, scales, zeros]))
    }

    /// Dense attention, with dropout on its probabilities.
    pub fn attend<'g>(&self, op: Attention, operands: &[Expr<'g>]) -> Expr<'g> {
        if !self.dropout.is_on(DropoutSite::Attention) {
            return operands[0].builder().apply(op, operands);
        }
        let weights = op.weights(operands[0], operands[1], operands.get(3).copied());
        self.dropout
            .apply(DropoutSite::Attention, weights)
            .matmul(operands[2])
    }

    fn param(&self, name: &str, tensor: Tensor) -> Expr<'_> {
        let param = self.builder.param(name, tensor.ty());
        self.params.borrow_mut().insert(name.into(), tensor);
        param
    }

    pub fn finish(self) -> Result<Module> {
        Ok(Module {
            graph: self.builder.finish()?,
            weights: self.params.into_inner(),
            ..Module::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use schwann_checkpoint::gguf;
    use schwann_ir::{Sizes, evaluate};

    use super::*;

    fn values(tensors: &Tensors, name: &str) -> Vec<f64> {
        let shape: Vec<Dim> = tensors.stored[name]
            .shape
            .iter()
            .map(|&size| size.into())
            .collect();
        let network = Network::new(tensors, None);
        network
            .builder
            .output("values", network.weight(name, &shape).unwrap());
        let module = network.finish().unwrap();
        evaluate(&module.graph, &[], &Sizes::default(), &module.weights).unwrap()[0]
            .tensor()
            .unwrap()
            .floats()
    }

    #[test]
    fn each_gguf_type_dequantizes_as_in_the_gguf_package() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../../tests/checkpoints/gguf/types.gguf");
        let (_, tensors) = gguf::read(&path).unwrap();
        let names: Vec<&str> = tensors
            .stored
            .keys()
            .filter_map(|name| name.strip_suffix(".values"))
            .collect();
        assert_eq!(names.len(), 12);
        for name in names {
            let actual = values(&tensors, name);
            let expected = values(&tensors, &format!("{name}.values"));
            // An offset is rounded once more, as it becomes a zero.
            let has_offsets = ["Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"].contains(&name);
            for (actual, expected) in actual.chunks(16).zip(expected.chunks(16)) {
                let largest = expected
                    .iter()
                    .fold(0.0, |largest, value| value.abs().max(largest));
                let tolerance = if has_offsets { 4e-7 * largest } else { 0.0 };
                assert!(
                    actual
                        .iter()
                        .zip(expected)
                        .all(|(a, b)| (a - b).abs() <= tolerance),
                    "{name}: {actual:?}"
                );
            }
        }
    }
}
