//! Lowers nodes to shaders. Those take any strides, so only frozen weights are rearranged, and the CPU does that once.

use schwann_ir::ops::{self, Conv, Reduction, Running};
use schwann_ir::{DType, Dim, Node, Op, Type};
use schwann_kernels::Compression;

use super::Lowering;
use super::compressed::Compressed;
use super::elementwise::Epilogue;
use super::fusion::Group;
use super::placement::channels_last;
use super::product::{by_group, matrix_axes, windows};
use crate::plan::Goal;
use crate::shader::{Product, Reduce};
use crate::view::{row_major, with_innermost};
use crate::{Format, Layer, Shader, Side, Storage, View};

impl Lowering<'_> {
    /// The operators that both sides lower alike are left to [`Self::node`].
    pub(super) fn gpu_node(&mut self, node: &Node) -> View {
        let ty = self.graph.ty(node.results[0]);
        let shader = match &node.op {
            Op::Reinterpret(_) => return View { dtype: ty.dtype, ..self.operand(node, 0) },
            Op::Cumulate(ops::Cumulate { running, axis }) => {
                let reduction = if *running == Running::Sum { Reduction::Sum } else { Reduction::Product };
                let (operands, axes) = (self.as_they_are(node), with_innermost(&row_major(ty.rank()), *axis));
                self.dispatch(Shader::Cumulate(reduction), operands.iter().map(|view| view.select(&axes)).collect());
                return operands[0].clone();
            }
            Op::Iota(_) => Shader::Iota,
            Op::SizeValues(sizes) => Shader::Sizes(sizes.values.clone()),
            Op::Random(_) => Shader::Random,
            Op::Softmax(_) => Shader::Softmax,
            Op::Norm(norm) => Shader::Norm(norm.clone()),
            &Op::NormGradient(ops::NormGradient { centered, eps }) => Shader::NormGradient(ops::Norm { centered, eps }),
            Op::CrossEntropy(_) => Shader::CrossEntropy,
            Op::Attention(attention) => Shader::Attention(attention.clone()),
            Op::Dequantize(dequantize) => Shader::Dequantize(dequantize.clone()),
            _ => return self.node(node),
        };
        let mut operands = self.as_they_are(node);
        if matches!(shader, Shader::Norm(_) | Shader::NormGradient(_)) {
            operands[1..].iter_mut().for_each(|view| *view = view.broadcast(&ty.shape));
        }
        self.dispatch(shader, operands)
    }

    pub(super) fn gpu_group(&mut self, group: &Group) -> View {
        let epilogue = self.epilogue(group.anchor, &group.members, group.result());
        match group.anchor.map(|anchor| (anchor, &anchor.op)) {
            Some((anchor, Op::Reduce(reduce))) => self.gpu_reduce(anchor, reduce, &group.prologue, epilogue),
            Some((anchor, Op::Conv(conv))) => self.gpu_conv(anchor, conv, epilogue),
            Some((anchor, _)) => self.gpu_matmul(anchor, epilogue),
            None => {
                let output = self.destination(epilogue.result, &epilogue.order(self.graph));
                let (formula, operands) = epilogue.joined(vec![output]);
                self.dispatch(Shader::Map(formula), operands)
            }
        }
    }

    fn gpu_reduce(&mut self, node: &Node, reduce: &ops::Reduce, prologue: &[&Node], epilogue: Epilogue) -> View {
        /// The terms that one workgroup takes, where there would be too few workgroups for a GPU.
        const STRETCH: usize = 8192;
        const FEW_TOTALS: usize = 256;
        let mut terms = self.epilogue(None, prologue, node.operands[0]);
        terms.inputs.extend(prologue.is_empty().then(|| self.operand(node, 0)));
        let order = terms.order(self.graph);
        let (reduced, kept): (Vec<usize>, Vec<usize>) = order.iter().partition(|axis| reduce.axes.contains(axis));
        let mut terms = terms.arranged(|view| view.select(&[&kept[..], &reduced].concat()));
        let ty = self.graph.ty(node.operands[0]);
        let [totals, len] =
            [&kept, &reduced].map(|axes| axes.iter().map(|&axis| ty.shape[axis].clone()).collect::<Vec<_>>());
        let (mut len, reduction) = (Dim::product(&len), reduce.reduction);
        let shader = |len, prologue, epilogue, stretch| {
            Shader::Reduce(Reduce { reduction, dtype: ty.dtype, len, prologue, epilogue, stretch })
        };

        let are_few = Dim::product(&totals).as_size().is_some_and(|count| count < FEW_TOTALS);
        if are_few && len.as_size().is_none_or(|len| len > 2 * STRETCH) {
            let stretches = (&len + &(STRETCH - 1).into()).floor_div(&STRETCH.into());
            let partial = self.whole(Storage::Temporary, &ty.with_shape([totals, vec![stretches.clone()]].concat()));
            let inputs = std::mem::replace(&mut terms.inputs, vec![partial.clone()]);
            let first = shader(
                std::mem::replace(&mut len, stretches),
                std::mem::take(&mut terms.instructions),
                Vec::new(),
                Some(STRETCH),
            );
            self.dispatch(first, [vec![partial], inputs].concat());
        }
        let output = self.destination(epilogue.result, &order);
        let own = [vec![output.select(&kept)], terms.inputs].concat();
        let (epilogue, operands) = epilogue.arranged(|view| view.select(&kept)).joined(own);
        self.dispatch(shader(len, terms.instructions, epilogue, None), operands);
        output
    }

    fn gpu_matmul(&mut self, node: &Node, epilogue: Epilogue) -> View {
        let (left, right) = (self.operand(node, 0), self.operand(node, 1));
        let ([m, n], (axes, batch_axes)) = ([left.rank() - 2, left.rank() - 1], matrix_axes(&right));
        let (output, format) = (self.destination(epilogue.result, &row_major(left.rank())), self.gpu_format(node));
        let compressed = Compressed::right_of(self.graph, node, Format::F32);
        let (right, weight_bits) = match compressed.filter(|right| self.division.is_frozen(right.decoder.results[0])) {
            Some(Compressed { compression: Compression::Codes { bits, .. }, decoder, .. }) => {
                ([0, 1, 2].map(|index| self.operand(decoder, index)).into(), Some(bits))
            }
            Some(Compressed { decoder, is_transposed, .. }) => {
                let columns = self.operand(decoder, 0).select(if is_transposed { &[0, 1] } else { &[1, 0] });
                (vec![self.lay_out(&columns.slice(1, &Dim::ZERO, &right.shape[m], 1), Format::F32)], Some(16))
            }
            None => (vec![self.lay_out(&right.select(&[&axes[..batch_axes], &[n, m]].concat()), format)], None),
        };
        let own = [vec![output.select(&axes), left.select(&axes)], right].concat();
        let (epilogue, operands) = epilogue.arranged(|input| input.select(&axes)).joined(own);
        self.dispatch(
            Shader::Product(Product { label: "matmul", batch_axes, format, weight_bits, epilogue }),
            operands,
        );
        output
    }

    fn gpu_conv(&mut self, node: &Node, conv: &Conv, epilogue: Epilogue) -> View {
        let (x, filters, format) = (self.operand(node, 0), self.operand(node, 1), self.gpu_format(node));
        let (output, groups) = (self.destination(epilogue.result, &channels_last(x.rank())), Dim::from(conv.groups));
        let width = filters.shape[0].floor_div(&groups);
        let left = windows(&by_group(&x, &groups, &filters.shape[1]), conv, &output, &filters);
        let columns = filters.split(0, &groups, &width).select(&with_innermost(&row_major(x.rank() + 1), 2));
        let own = vec![by_group(&output, &groups, &width), left, self.lay_out(&columns, format)];
        let (epilogue, operands) = epilogue.arranged(|input| by_group(input, &groups, &width)).joined(own);
        let label = if conv.groups > 1 && filters.shape[1].is(1) { "depthwise_conv" } else { "conv" };
        self.dispatch(Shader::Product(Product { label, batch_axes: 1, format, weight_bits: None, epilogue }), operands);
        output
    }

    fn gpu_format(&self, product: &Node) -> Format {
        let Goal { target, precision, gpu } = self.goal;
        Layer::of(self.graph, product).map_or(Format::F32, |layer| precision.format_of(&layer, target, gpu))
    }

    /// A factor as a product reads it best, if it is frozen: dense, and rounded to `format`.
    fn lay_out(&mut self, factor: &View, format: Format) -> View {
        if !self.frozen.contains(&factor.buffer) || factor.dims().any(|dim| dim.as_const().is_none()) {
            return factor.clone();
        }
        self.side = Side::Cpu;
        let laid_out = match format {
            Format::Fp16 | Format::Bf16 => {
                let dtype = if format == Format::Fp16 { DType::F16 } else { DType::BF16 };
                let rounded = self.whole(Storage::Temporary, &Type::new(dtype, factor.shape.clone()));
                self.cast(&rounded, factor, &[dtype]);
                rounded
            }
            _ => self.densify(factor),
        };
        self.side = Side::Gpu;
        laid_out
    }
}
