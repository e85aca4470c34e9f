//! Sorts the tensors of a model into constants of its graph, and weights.

use std::collections::BTreeMap;

use schwann_ir::{Builder, DType, Expr, Graph, Name, Op, Tensor};

use crate::symbols::unused_name;

/// Floats in the graph are scalars and the like; anything longer may be trained.
const MAX_INLINE_FLOATS: usize = 16;

/// Integers in the graph are shapes, axes and short lists of indices, which lowering has to read.
const MAX_INLINE_INTEGERS: usize = 256;

/// The weights of one model.
#[derive(Default)]
pub struct Weights(BTreeMap<Name, Tensor>);

impl Weights {
    /// The elements of a weight.
    pub fn get(&self, name: &Name) -> Option<Tensor> {
        self.0.get(name).cloned()
    }

    /// `tensor` as a constant if it is small, else as a weight that is named after `name`.
    pub fn define<'g>(&mut self, builder: &'g Builder, name: &str, tensor: Tensor) -> Expr<'g> {
        let max_inline = if tensor.dtype().is_float() {
            MAX_INLINE_FLOATS
        } else {
            MAX_INLINE_INTEGERS
        };
        if tensor.len() <= max_inline {
            return builder.constant(tensor);
        }
        // Exporters store a mask that hides nothing at its full size.
        if tensor.dtype() == DType::Bool && !tensor.bytes().contains(&0) {
            let all = builder.scalar(DType::Bool, 1.0);
            return all.broadcast(&tensor.ty().shape);
        }
        // Two branches may each have their own tensor of one name.
        let name: Name = unused_name(name, |name| self.0.contains_key(name)).into();
        let param = builder.param(name.clone(), tensor.ty());
        self.0.insert(name, tensor);
        param
    }

    /// The elements of `expr`, if it is a constant or a weight.
    pub fn value_of(&self, expr: Expr<'_>) -> Option<Tensor> {
        match expr.definition()?.0 {
            Op::Const(constant) => Some(constant.value),
            Op::Param(param) => self.0.get(&param.name).cloned(),
            _ => None,
        }
    }

    /// The weights that `graph` reads.
    pub fn read_by(mut self, graph: &Graph) -> BTreeMap<Name, Tensor> {
        let used = graph
            .all_nodes()
            .into_iter()
            .filter_map(|node| match &node.op {
                Op::Param(param) => self.0.remove_entry(&param.name),
                _ => None,
            });
        used.collect()
    }
}
