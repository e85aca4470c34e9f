//! Shows a tensor's elements in nested rows, leaving out the middle of long axes as NumPy does.

use std::fmt;

use schwann_ir::DType;

use super::Tensor;

/// A tensor with more elements is abbreviated.
const MAX_SHOWN_WHOLE: usize = 200;
/// The entries that an abbreviated tensor shows at each end of an axis.
const EDGE: usize = 3;

/// The elements in nested brackets, a line for each row. A tensor of over 200 elements shows only
/// the ends of its long axes.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&lines(self).join("\n"))
    }
}

fn lines(tensor: &Tensor) -> Vec<String> {
    let count = tensor.as_bytes().len() / tensor.dtype().size();
    if count == 0 {
        return vec!["[]".into()];
    }
    let mut layout = Layout {
        tensor,
        abbreviates: count > MAX_SHOWN_WHOLE,
        width: 0,
        widest: 0,
    };
    // The first pass only finds the width of the columns.
    layout.block(tensor.shape(), 0);
    layout.width = layout.widest;
    layout.block(tensor.shape(), 0)
}

struct Layout<'a> {
    tensor: &'a Tensor,
    abbreviates: bool,
    /// The width that elements are padded to.
    width: usize,
    /// The width of the longest element so far.
    widest: usize,
}

impl Layout<'_> {
    /// The lines of the `index`th of the blocks of this shape that the tensor consists of.
    fn block(&mut self, shape: &[usize], index: usize) -> Vec<String> {
        let Some((&size, inner)) = shape.split_first() else {
            let text = element(self.tensor, index);
            self.widest = self.widest.max(text.len());
            return vec![format!("{text:>0$}", self.width)];
        };
        let has_gap = self.abbreviates && size > 2 * EDGE;
        let (head, tail) = if has_gap {
            (0..EDGE, size - EDGE..size)
        } else {
            (0..size, 0..0)
        };
        let mut parts: Vec<_> = head
            .flat_map(|entry| self.block(inner, index * size + entry))
            .collect();
        if has_gap {
            parts.push("...".into());
        }
        parts.extend(tail.flat_map(|entry| self.block(inner, index * size + entry)));
        if inner.is_empty() {
            return vec![format!("[{}]", parts.join(" "))];
        }
        let last = parts.len() - 1;
        for (row, part) in parts.iter_mut().enumerate() {
            part.insert(0, if row == 0 { '[' } else { ' ' });
            if row == last {
                part.push(']');
            }
        }
        parts
    }
}

fn element(tensor: &Tensor, index: usize) -> String {
    let dtype = tensor.dtype();
    let bytes = tensor.as_bytes()[index * dtype.size()..][..dtype.size()].to_vec();
    let scalar = schwann_ir::Tensor::from_bytes(dtype, &[], bytes)
        .expect("an element of a tensor is a scalar");
    match dtype {
        DType::Bool => (scalar.ints()[0] != 0).to_string(),
        _ if dtype.is_float() => float(scalar.floats()[0]),
        _ => scalar.ints()[0].to_string(),
    }
}

fn float(value: f64) -> String {
    if value == 0.0 || (1e-3..1e6).contains(&value.abs()) {
        format!("{value:.5}")
    } else {
        format!("{value:.2e}")
    }
}
