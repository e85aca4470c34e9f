//! Writes the WGSL for a step.
//!
//! A kernel is a file in `wgsl`, which calls its operands like functions of flat indices. The
//! [`Writer`] defines those functions from the operands' strides, along with the step's fused
//! expressions. Static sizes are compiled in, and the others are uniforms, so a shader serves every
//! shape. wgpu runs the shaders as they are, and the CUDA back end prints them as CUDA C.

mod access;
mod attention;
mod dequantize;
mod elements;
mod fused;
mod indexing;
mod matmul;
mod reduce;
mod rows;
mod scan;
mod shader;
mod sort;
mod variant;
mod writer;

use access::vector_width;
pub use access::{coalesce, has_aligned_rows, is_multiple};
use attention::Flash;
pub use attention::{define_attention, sequence_count};
pub use dequantize::level_words;
pub use matmul::Gemm;
use schwann_ir::Dim;
use schwann_plan::{Compute, Expression, View};
pub use shader::{Grid, Load, Shader, SizeLimit, Uniform, bits_type};
pub(crate) use sort::can_sort;
pub use variant::{Scratch, Variant, variants};
use writer::wgsl;
pub use writer::{Writer, raw};

/// The threads of a workgroup, for the kernels that do not depend on their number.
const THREADS: usize = 256;

/// The features of a GPU that shaders are written for.
#[derive(Clone, Copy, Default)]
pub struct Target {
    /// The cooperative matrices, if the shaders are to use any.
    pub tensor_cores: Option<TensorCores>,
    /// The threads of a subgroup, if that is fixed and they follow one another in the workgroup.
    pub subgroup_size: Option<usize>,
}

/// The cooperative matrices that take `float16` and sum in `float32`.
#[derive(Clone, Copy)]
pub struct TensorCores {
    /// The rows and columns of one cooperative matrix.
    pub fragment: usize,
    /// The most threads that a subgroup may have.
    pub largest_subgroup: usize,
}

/// The shaders that can do `compute` on `operands` in one launch, which a sort cannot. A run takes
/// the first that suits its sizes; the last suits all.
pub fn shaders(target: Target, compute: &Compute, operands: &[View]) -> Vec<Shader> {
    let output = &operands[0];
    let mut writer = Writer::new(target, compute.name(), output);
    let shader = match compute {
        Compute::MatMul(matmul) => {
            let contraction = &matmul.contraction;
            return Gemm::new(target, "matmul", contraction, matmul.batch_axes, operands).shaders();
        }
        Compute::GroupedMatMul(contraction) => {
            let (groups, operands) = operands.split_last().expect("it has operands");
            Gemm::new(target, "grouped_matmul", contraction, 0, operands).grouped(groups)
        }
        Compute::Conv(conv) => {
            assert!(conv.padding.is_empty(), "no shader pads its input");
            let operands = crate::implicit_gemm(&conv.op, operands);
            return Gemm::new(target, conv.label(), &conv.contraction, 1, &operands).shaders();
        }
        Compute::Attention(attention) => Flash::new(target, attention, operands).wide(),
        Compute::Scatter(reduction) => return indexing::scatter(target, *reduction, operands),
        Compute::Gather => indexing::gather(writer, operands),
        Compute::Reduce(reduce) => reduce::reduce(writer, reduce, operands),
        Compute::Softmax => rows::softmax(writer, operands),
        Compute::CrossEntropy => rows::cross_entropy(writer, operands),
        Compute::Norm(norm) => rows::norm(writer, norm, operands, "bias", wgsl!("norm")),
        Compute::NormBackward(norm) => {
            rows::norm(writer, norm, operands, "gradient", wgsl!("norm_backward"))
        }
        Compute::Copy => elementwise(writer, &Expression::new(), &moved(output, &operands[1])),
        Compute::Fused(expression) => elementwise(writer, expression, operands),
        Compute::Iota => for_each_element(writer, &raw(output), "vec2(i, 0u)"),
        Compute::Sizes(sizes) => {
            let values: Vec<String> = sizes.iter().map(|size| writer.int64(size)).collect();
            let element = format!("array({})[i]", values.join(", "));
            for_each_element(writer, &raw(output), &element)
        }
        &Compute::Dequantize(op) => dequantize::dequantize(writer, op, operands),
        Compute::Hadamard => rows::hadamard(writer, operands),
        Compute::Random => {
            writer.reader("seed", &operands[1], &[]);
            writer.reader("counter", &operands[2], &[]);
            writer.output(output, &[output.rank()]);
            for_each(writer, &Dim::product(&output.shape), wgsl!("random"))
        }
        &Compute::Scan(reduction) => scan::scan(target, reduction, output, &operands[1], None),
        other => unreachable!("no GPU back end plans a shader for `{}`", other.name()),
    };
    vec![shader]
}

/// The two ends of a move. Elements of one type go as their bits, and floats are converted.
fn moved(to: &View, from: &View) -> [View; 2] {
    if to.dtype == from.dtype {
        [raw(to), raw(from)]
    } else {
        [to.clone(), from.clone()]
    }
}

/// A shader with one thread for each of `count` items. `kernel` defines `work_on(item)`.
fn for_each(mut writer: Writer, count: &Dim, kernel: &str) -> Shader {
    writer.size("count", count);
    writer.add(kernel);
    writer.add(wgsl!("per_item"));
    writer.finish(THREADS, parts(count, THREADS))
}

fn for_each_element(mut writer: Writer, output: &View, element: &str) -> Shader {
    writer.output(output, &[output.rank()]);
    for_each(
        writer,
        &Dim::product(&output.shape),
        &format!("fn work_on(i: u32) {{ put(i, {element}); }}"),
    )
}

/// A shader with one thread for each vector of `output`. `kernel` defines `work_on(vector)`.
fn for_each_vector(mut writer: Writer, output: &View, width: usize, kernel: &str) -> Shader {
    writer.vector_output(output, &[output.rank()], width);
    let vectors = Dim::product(&output.shape).floor_div(&width.into());
    for_each(writer, &vectors, kernel)
}

/// The shader for a fused `expression`, or for a copy if that is empty.
fn elementwise(mut writer: Writer, expression: &Expression, operands: &[View]) -> Shader {
    let order = operands[0].order();
    let mut operands: Vec<View> = operands.iter().map(|view| view.select(&order)).collect();
    let axes = [coalesce(&mut Vec::from_iter(&mut operands), 0..order.len())];
    let width = vector_width(&operands);
    if expression.is_empty() {
        writer.vector_reader("fused", &operands[1], &axes, width);
    } else {
        writer.fused_expression("fused", expression, &operands, None, &axes, Some(width));
    }
    let kernel = "fn work_on(i: u32) { put(i, fused(i)); }";
    for_each_vector(writer, &operands[0], width, kernel)
}

/// `count / len`, rounded up.
pub fn parts(count: &Dim, len: usize) -> Dim {
    (count + &(len - 1).into()).floor_div(&len.into())
}
