//! Writes the WGSL for a step.
//!
//! A kernel is a file in `wgsl`, which calls its operands like functions of flat indices. The
//! [`Writer`] defines those functions from the operands' strides, along with the step's fused
//! expressions. Static sizes are compiled in, and the others are read from a uniform buffer, so a
//! shader serves every shape. No kernel depends on the size of a subgroup.

mod attention;
mod elements;
mod fused;
mod matmul;
mod rows;
mod writer;

use matmul::Gemm;
use schwann_ir::Dim;
use schwann_plan::{Compute, Step, View, row_major};
pub(crate) use writer::{Shader, Uniform};
use writer::{Writer, raw, wgsl};

use crate::adapter::TensorCores;

/// The shaders that can compute `step`. A run takes the first that suits its sizes; the last suits
/// all.
pub(crate) fn shaders(step: &Step, tensor_cores: Option<TensorCores>) -> Vec<Shader> {
    let operands = &step.operands[..];
    let mut writer = Writer::new(step.compute.name(), step.output());
    let shader = match &*step.compute {
        Compute::MatMul(matmul) => {
            let gemm = Gemm::new("matmul", &matmul.contraction, matmul.batch_axes, operands);
            return gemm.shaders(tensor_cores);
        }
        Compute::Conv(conv) => {
            let operands = schwann_gpu::implicit_gemm(&conv.op, operands);
            return Gemm::new(conv.label(), &conv.contraction, 1, &operands).shaders(tensor_cores);
        }
        Compute::Attention(attention) => return attention::shaders(attention, operands),
        Compute::Reduce(reduce) => rows::reduce(writer, reduce, operands),
        Compute::Softmax => rows::softmax(writer, operands),
        Compute::CrossEntropy => rows::cross_entropy(writer, operands),
        Compute::Norm(norm) => rows::norm(writer, norm, operands, "bias", wgsl!("norm")),
        Compute::NormBackward(norm) => {
            rows::norm(writer, norm, operands, "gradient", wgsl!("norm_backward"))
        }
        Compute::Copy => {
            let [to, from] =
                [0, 1].map(|operand| raw(&operands[operand].select(&operands[0].order())));
            writer.reader("x", &from, &[from.rank()]);
            for_each_element(writer, &to, "x(i)")
        }
        Compute::Fused(fused) => {
            let operands: Vec<View> = operands
                .iter()
                .map(|view| view.select(&operands[0].order()))
                .collect();
            writer.fused_expression("fused", fused, &operands, None, |view| vec![view.rank()]);
            for_each_element(writer, &operands[0], "fused(i)")
        }
        Compute::Iota => for_each_element(writer, &raw(&operands[0]), "vec2(i, 0u)"),
        Compute::Sizes(sizes) => {
            let values: Vec<String> = sizes.iter().map(|size| writer.int64(size)).collect();
            for_each_element(
                writer,
                &raw(&operands[0]),
                &format!("array({})[i]", values.join(", ")),
            )
        }
        &Compute::Dequantize { bits } => {
            // The step has a row for every block, and the shader wants whole rows.
            let output = &operands[0];
            let rank = output.rank() - 1;
            let blocks = |operand: usize| operands[operand].select(&row_major(rank));
            writer.size("len", &Dim::product(&output.shape[rank - 1..]));
            matmul::define_dequantize(
                &mut writer,
                bits,
                &[operands[1].clone(), blocks(2), blocks(3)],
            );
            for_each_element(writer, output, "dequantized(i / len(), i % len())")
        }
        Compute::Random => {
            writer.reader("seed", &operands[1], &[]);
            writer.reader("counter", &operands[2], &[]);
            writer.output(&operands[0], &[operands[0].rank()]);
            for_each(writer, &Dim::product(&operands[0].shape), wgsl!("random"))
        }
        Compute::Gather => gather(writer, operands),
        Compute::Scatter(reduction) => scatter(writer, *reduction, operands),
        Compute::Scan(reduction) => {
            let output = &operands[0];
            let axes = [operands[0].rank() - 1, 1];
            writer.output(output, &axes);
            writer.reader("x", &operands[1], &axes);
            writer.size("len", &output.shape[axes[0]]);
            writer.reduction(*reduction, output.dtype);
            for_each(
                writer,
                &Dim::product(&output.shape[..axes[0]]),
                wgsl!("scan"),
            )
        }
        other => unreachable!("the wgpu back end plans no `{}`", other.name()),
    };
    vec![shader]
}

/// A shader with one thread for each of `count` items. `kernel` defines `work_on(item)`.
fn for_each(mut writer: Writer, count: &Dim, kernel: &str) -> Shader {
    const THREADS: usize = 128;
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

fn gather(mut writer: Writer, operands: &[View]) -> Shader {
    let [output, table, indices] = [0, 1, 2].map(|operand| raw(&operands[operand]));
    let rank = operands[0].rank();
    writer.output(&output, &[rank]);
    writer.reader("table", &table, &[rank, 1]);
    writer.reader("index", &indices, &[rank]);
    writer.size("entries", &table.shape[rank]);
    for_each(writer, &Dim::product(&output.shape), wgsl!("gather"))
}

fn scatter(
    mut writer: Writer,
    reduction: Option<schwann_ir::ops::Reduction>,
    operands: &[View],
) -> Shader {
    const PARTS: usize = 16;
    let [output, updates] = [0, 2]
        .map(|operand| reduction.map_or(raw(&operands[operand]), |_| operands[operand].clone()));
    let axes = [1, output.rank() - 1];
    let width = Dim::product(&output.shape[1..]);
    let element = elements::register(output.dtype);
    writer.output(&output, &axes);
    writer.reader("present", &output, &axes);
    writer.reader("update", &updates, &axes);
    writer.reader("index", &raw(&operands[1]), &[1]);
    match reduction {
        Some(reduction) => writer.reduction(reduction, output.dtype),
        None => writer.add(format!(
            "fn combine(a: {element}, b: {element}) -> {element} {{ return b; }}"
        )),
    }
    writer.size("entries", &output.shape[0]);
    writer.size("update_count", &updates.shape[0]);
    writer.size("width", &width);
    writer.constant("PARTS", PARTS);
    for_each(writer, &(&width * &PARTS.into()), wgsl!("scatter"))
}

/// `count / len`, rounded up.
fn parts(count: &Dim, len: usize) -> Dim {
    (count + &(len - 1).into()).floor_div(&len.into())
}
