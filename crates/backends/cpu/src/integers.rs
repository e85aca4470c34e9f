//! Integers that follow from the sizes alone.

use schwann_ir::{DType, Dim, EvalError};

use crate::loop_nest::{Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Work};

/// Fills its one operand, of `int64`, in row-major order.
#[derive(Debug)]
pub enum Integers {
    /// With `0, 1, ..`.
    Iota,
    /// With the values of these sizes.
    Sizes(Vec<Dim>),
}

impl Kernel for Integers {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        assert_eq!(operands[0].dtype, DType::I64);
        let values = match self {
            Self::Iota => None,
            Self::Sizes(dims) => Some(dims.iter().map(|dim| dim.eval(context.sizes)).collect()),
        };
        Box::new(IntegersJob {
            elements: Space::of(operands, 0..operands[0].rank()),
            values,
        })
    }
}

struct IntegersJob {
    elements: Space,
    /// The sizes, or `None` for an iota. A size that overflows is itself `None`.
    values: Option<Vec<Option<i64>>>,
}

impl Job for IntegersJob {
    fn work(&self) -> Work {
        Work {
            chunks: 1,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, _: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let mut cursor = self.elements.cursor(*operands, 0);
        for index in 0..self.elements.len() {
            let value = match &self.values {
                None => index as i64,
                Some(values) => values[index]
                    .ok_or_else(|| EvalError::WrongValue("arithmetic on sizes overflows".into()))?,
            };
            // SAFETY: the cursor is at an element of the output.
            unsafe { cursor.step().0[0].cast::<i64>().write_unaligned(value) };
        }
        Ok(())
    }
}
