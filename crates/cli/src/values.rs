//! Shows a tensor's elements in nested rows, leaving out the middle of long axes as NumPy does.

use half::{bf16, f16};
use schwann::{DType, Tensor};

/// A tensor with more elements is abbreviated.
const MAX_SHOWN_WHOLE: usize = 200;
/// What is then shown at each end of an axis.
const EDGE: usize = 3;

pub fn lines(tensor: &Tensor) -> Vec<String> {
    let count = tensor.as_bytes().len() / tensor.dtype().size();
    if count == 0 {
        return vec!["[]".into()];
    }
    let mut layout = Layout { tensor, abbreviates: count > MAX_SHOWN_WHOLE, width: 0, widest: 0 };
    // The first pass only finds the width of the columns.
    layout.block(tensor.shape(), 0);
    layout.width = layout.widest;
    layout.block(tensor.shape(), 0)
}

struct Layout<'a> {
    tensor: &'a Tensor,
    abbreviates: bool,
    width: usize,
    widest: usize,
}

impl Layout<'_> {
    /// The `index`th of the blocks of this shape that the tensor consists of.
    fn block(&mut self, shape: &[usize], index: usize) -> Vec<String> {
        let Some((&size, inner)) = shape.split_first() else {
            let text = element(self.tensor, index);
            self.widest = self.widest.max(text.len());
            return vec![format!("{text:>0$}", self.width)];
        };
        let has_gap = self.abbreviates && size > 2 * EDGE;
        let (head, tail) = if has_gap { (0..EDGE, size - EDGE..size) } else { (0..size, 0..0) };
        let mut parts: Vec<_> = head.flat_map(|place| self.block(inner, index * size + place)).collect();
        parts.extend(has_gap.then(|| "...".into()));
        parts.extend(tail.flat_map(|place| self.block(inner, index * size + place)));
        if inner.is_empty() {
            return vec![format!("[{}]", parts.join(" "))];
        }
        let last = parts.len() - 1;
        let enclose = |(row, part): (usize, &String)| {
            format!("{}{part}{}", if row == 0 { "[" } else { " " }, if row == last { "]" } else { "" })
        };
        parts.iter().enumerate().map(enclose).collect()
    }
}

fn element(tensor: &Tensor, index: usize) -> String {
    let size = tensor.dtype().size();
    let mut bytes = [0; 8];
    bytes[..size].copy_from_slice(&tensor.as_bytes()[index * size..][..size]);
    let (bits, unused) = (u64::from_le_bytes(bytes), 64 - 8 * size);
    match tensor.dtype() {
        DType::Bool => (bits != 0).to_string(),
        DType::F16 => float(f16::from_bits(bits as u16).into()),
        DType::BF16 => float(bf16::from_bits(bits as u16).into()),
        DType::F32 => float(f32::from_bits(bits as u32).into()),
        DType::F64 => float(f64::from_bits(bits)),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => ((bits << unused) as i64 >> unused).to_string(),
        _ => bits.to_string(),
    }
}

fn float(value: f64) -> String {
    if value == 0.0 || (1e-3..1e6).contains(&value.abs()) { format!("{value:.5}") } else { format!("{value:.2e}") }
}
