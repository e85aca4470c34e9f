//! The reference evaluator as a kernel, for operators and types that have no other.

use std::collections::BTreeMap;
use std::sync::Arc;

use schwann_ir::{Builder, Datum, EvalError, Graph, Op, Sizes, Tensor, Type, evaluate_node};

use crate::loop_nest::Pointers;
use crate::{Context, Job, Kernel, Layout, Work};

/// Evaluates one operator. All operands must be dense.
pub struct Reference(Arc<Graph>);

impl Reference {
    pub fn new(op: &Op, operands: &[Type]) -> Self {
        let builder = Builder::literal();
        let inputs: Vec<_> = operands
            .iter()
            .map(|ty| builder.input("x", ty.clone()))
            .collect();
        builder.output("y", builder.apply(op.clone(), &inputs));
        Self(Arc::new(builder.finish().expect("the node is well typed")))
    }
}

impl Kernel for Reference {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        assert!(
            operands
                .iter()
                .all(|own| own.count() == 0 || own.is_dense())
        );
        Box::new(ReferenceJob {
            graph: self.0.clone(),
            operands: operands.to_vec(),
            sizes: context.sizes.clone(),
        })
    }
}

struct ReferenceJob {
    graph: Arc<Graph>,
    operands: Vec<Layout>,
    sizes: Sizes,
}

impl Job for ReferenceJob {
    fn work(&self) -> Work {
        Work {
            chunks: 1,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, _: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let len = |layout: &Layout| layout.count() * layout.dtype.size();
        // The evaluator cannot survive a failed allocation, so try for about what it needs first.
        const BYTES_PER_ELEMENT: usize = 48;
        let needed = self.operands.iter().fold(0_usize, |sum, layout| {
            sum.saturating_add(layout.count().saturating_mul(BYTES_PER_ELEMENT))
        });
        std::hint::black_box(&mut Vec::<u8>::new())
            .try_reserve_exact(needed)
            .map_err(|_| EvalError::OutOfMemory(needed))?;

        let inputs = self
            .operands
            .iter()
            .zip(operands.0)
            .skip(1)
            .map(|(layout, start)| {
                let bytes = if len(layout) == 0 {
                    &[]
                } else {
                    // SAFETY: the operand is dense.
                    unsafe { std::slice::from_raw_parts(start, len(layout)) }
                };
                Datum::Tensor(
                    Tensor::from_bytes(layout.dtype, &layout.shape, bytes.to_vec())
                        .expect("a dense operand"),
                )
            });
        let node = &self.graph.nodes()[0];
        let inputs = inputs.collect::<Vec<_>>();
        let results = evaluate_node(
            &self.graph,
            node,
            &inputs,
            &mut self.sizes.clone(),
            &BTreeMap::new(),
        )?;
        // SAFETY: the output is dense, and this is its only chunk.
        let output =
            unsafe { std::slice::from_raw_parts_mut(operands.0[0], len(&self.operands[0])) };
        output.copy_from_slice(results[0].tensor()?.bytes());
        Ok(())
    }
}
