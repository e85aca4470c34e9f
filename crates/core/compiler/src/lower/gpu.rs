//! Lowers nodes to shaders. Those take any strides, so only frozen weights are rearranged, and the
//! CPU does that once.

use schwann_cpu::{Compression, Formula, Instruction, Map, Source};
use schwann_ir::ops::{self, BinaryFn, Conv, Reduction, ScanReduction, UnaryFn};
use schwann_ir::{DType, Dim, Node, Op, Tensor, Type};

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
            Op::Reinterpret(_) => {
                return View {
                    dtype: ty.dtype,
                    ..self.operand(node, 0)
                };
            }
            Op::Scan(ops::Scan { reduction, axis }) => {
                let reduction = if *reduction == ScanReduction::Sum {
                    Reduction::Sum
                } else {
                    Reduction::Product
                };
                let operands = self.as_they_are(node);
                let axes = with_innermost(&row_major(ty.rank()), *axis);
                self.dispatch(
                    Shader::Scan(reduction),
                    operands.iter().map(|view| view.select(&axes)).collect(),
                );
                return operands[0].clone();
            }
            Op::Iota(_) => Shader::Iota,
            Op::SizeValues(sizes) => Shader::Sizes(sizes.values.clone()),
            Op::Random(_) => Shader::Random,
            Op::Softmax(_) => Shader::Softmax,
            Op::Norm(norm) => Shader::Norm(norm.clone()),
            &Op::NormBackward(ops::NormBackward { centered, eps }) => {
                Shader::NormBackward(ops::Norm { centered, eps })
            }
            Op::CrossEntropy(_) => Shader::CrossEntropy,
            Op::Attention(attention) => Shader::Attention(attention.clone()),
            Op::Dequantize(dequantize) => Shader::Dequantize(dequantize.clone()),
            _ => return self.node(node),
        };
        let mut operands = self.as_they_are(node);
        if matches!(shader, Shader::Norm(_) | Shader::NormBackward(_)) {
            for view in operands[1..].iter_mut() {
                *view = view.broadcast(&ty.shape);
            }
        }
        self.dispatch(shader, operands)
    }

    pub(super) fn gpu_group(&mut self, group: &Group) -> View {
        let epilogue = self.epilogue(group.anchor, &group.members, group.result());
        match group.anchor.map(|anchor| (anchor, &anchor.op)) {
            Some((anchor, Op::Reduce(reduce))) => {
                self.gpu_reduce(anchor, reduce, &group.prologue, epilogue)
            }
            Some((anchor, Op::Conv(conv))) => self.gpu_conv(anchor, conv, epilogue),
            Some((anchor, _)) => self.gpu_matmul(anchor, epilogue),
            None => {
                let output = self.destination(epilogue.result, &epilogue.order(self.graph));
                let (formula, operands) = epilogue.joined(vec![output]);
                self.dispatch(Shader::Map(formula), operands)
            }
        }
    }

    fn gpu_reduce(
        &mut self,
        node: &Node,
        reduce: &ops::Reduce,
        prologue: &[&Node],
        epilogue: Epilogue,
    ) -> View {
        /// The terms that one workgroup takes, where there would be too few workgroups for a GPU.
        const STRETCH: usize = 8192;
        const FEW_TOTALS: usize = 256;
        let mut terms = self.epilogue(None, prologue, node.operands[0]);
        if prologue.is_empty() {
            terms.inputs.push(self.operand(node, 0));
        }
        let order = terms.order(self.graph);
        let (reduced, kept): (Vec<usize>, Vec<usize>) =
            order.iter().partition(|axis| reduce.axes.contains(axis));
        let mut terms = terms.arranged(|view| view.select(&[&kept[..], &reduced].concat()));
        let ty = self.graph.ty(node.operands[0]);
        let [totals, len] = [&kept, &reduced].map(|axes| {
            axes.iter()
                .map(|&axis| ty.shape[axis].clone())
                .collect::<Vec<_>>()
        });
        let mut len = Dim::product(&len);
        let reduction = reduce.reduction;
        let shader = |len, prologue, epilogue, stretch| {
            Shader::Reduce(Reduce {
                reduction,
                dtype: ty.dtype,
                len,
                prologue,
                epilogue,
                stretch,
            })
        };

        let are_few = Dim::product(&totals)
            .as_size()
            .is_some_and(|count| count < FEW_TOTALS);
        if are_few && len.as_size().is_none_or(|len| len > 2 * STRETCH) {
            let stretches = (&len + &(STRETCH - 1).into()).floor_div(&STRETCH.into());
            let partial = self.whole(
                Storage::Temporary,
                &ty.with_shape([totals, vec![stretches.clone()]].concat()),
            );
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
        let left = self.operand(node, 0);
        let right = self.operand(node, 1);
        let [m, n] = [left.rank() - 2, left.rank() - 1];
        let (axes, batch_axes) = matrix_axes(&right);
        let output = self.destination(epilogue.result, &row_major(left.rank()));
        let mut product = self.gpu_product(node, "matmul", batch_axes);
        let mut epilogue = epilogue.arranged(|input| input.select(&axes));
        let mut own = vec![output.select(&axes), left.select(&axes)];
        let compressed = Compressed::right_of(self.graph, node, Format::F32);
        match compressed.filter(|right| self.division.is_frozen(right.decoder.results[0])) {
            Some(Compressed {
                compression: Compression::Codes { bits, .. },
                decoder,
                ..
            }) => {
                product.weight_bits = Some(bits);
                own.extend([0, 1, 2].map(|index| self.operand(decoder, index)));
            }
            Some(Compressed {
                decoder,
                is_transposed,
                ..
            }) => {
                product.weight_bits = Some(16);
                let columns =
                    self.operand(decoder, 0)
                        .select(if is_transposed { &[0, 1] } else { &[1, 0] });
                own.push(self.lay_out(
                    &columns.slice(1, &Dim::ZERO, &right.shape[m], 1),
                    Format::F32,
                ));
            }
            None => {
                let columns = right.select(&[&axes[..batch_axes], &[n, m]].concat());
                let factor;
                (factor, epilogue) =
                    self.right_factor(&columns, &mut product, &own[0].shape, epilogue);
                own.push(factor);
            }
        }
        let (epilogue, operands) = epilogue.joined(own);
        self.dispatch(
            Shader::Product(Product {
                epilogue,
                ..product
            }),
            operands,
        );
        output
    }

    fn gpu_conv(&mut self, node: &Node, conv: &Conv, epilogue: Epilogue) -> View {
        let x = self.operand(node, 0);
        let filters = self.operand(node, 1);
        let label = if conv.groups > 1 && filters.shape[1].is(1) {
            "depthwise_conv"
        } else {
            "conv"
        };
        let mut product = self.gpu_product(node, label, 1);
        let output = self.destination(epilogue.result, &channels_last(x.rank()));
        let groups = Dim::from(conv.groups);
        let width = filters.shape[0].floor_div(&groups);
        let left = windows(
            &by_group(&x, &groups, &filters.shape[1]),
            conv,
            &output,
            &filters,
        );
        let columns = filters
            .split(0, &groups, &width)
            .select(&with_innermost(&row_major(x.rank() + 1), 2));
        let grouped = by_group(&output, &groups, &width);
        let epilogue = epilogue.arranged(|input| by_group(input, &groups, &width));
        let (right, epilogue) = self.right_factor(&columns, &mut product, &grouped.shape, epilogue);
        let (epilogue, operands) = epilogue.joined(vec![grouped, left, right]);
        self.dispatch(
            Shader::Product(Product {
                epilogue,
                ..product
            }),
            operands,
        );
        output
    }

    /// The shader for `node`, as yet without an epilogue or compressed weights.
    fn gpu_product(&self, node: &Node, label: &'static str, batch_axes: usize) -> Product {
        let Goal {
            target,
            precision,
            gpu,
        } = self.goal;
        let layer = Layer::of(self.graph, node);
        let format = layer
            .as_ref()
            .map_or(Format::F32, |layer| precision.format_of(layer, target, gpu));
        let keeps_range = format == Format::Fp16
            && layer.is_some_and(|layer| precision.asked_for(&layer) == Format::Auto);
        Product {
            label,
            batch_axes,
            format,
            keeps_range,
            weight_bits: None,
            epilogue: Vec::new(),
            unnamed: 0,
        }
    }

    /// `columns`, which are `[batch.., columns, depth..]`, as `product` reads them; and the
    /// `epilogue` that goes with that, for an output of `shape`.
    fn right_factor(
        &mut self,
        columns: &View,
        product: &mut Product,
        shape: &[Dim],
        epilogue: Epilogue,
    ) -> (View, Epilogue) {
        if !product.keeps_range || !self.can_lay_out(columns) {
            return (self.lay_out(columns, product.format), epilogue);
        }
        let (scaled, mut scales) = self.scale_into_fp16(columns, product.batch_axes + 1);
        for rows in &shape[product.batch_axes..shape.len() - 1] {
            scales = scales.insert(scales.rank() - 1, rows, Dim::ZERO);
        }
        let unscale = Epilogue::chain([(
            ops::Binary {
                function: BinaryFn::Mul,
            }
            .into(),
            DType::F32,
            Some(scales),
        )]);
        product.unnamed = 1;
        (
            self.lay_out(&scaled, product.format),
            epilogue.after(unscale),
        )
    }

    /// Divides frozen `columns` by a scale for each entry of their first `axes`, such that
    /// `float16` holds them. The scale is 1 for a column that it holds already.
    fn scale_into_fp16(&mut self, columns: &View, axes: usize) -> (View, View) {
        /// Half of the range, which leaves room for rounding.
        const LARGEST: f64 = 32768.0;
        /// Below this a column would lose digits among the subnormals.
        const SMALLEST: f64 = 1.0 / 512.0;
        self.side = Side::Cpu;
        let mut floats =
            |shape: &[Dim]| self.whole(Storage::Temporary, &Type::new(DType::F32, shape.to_vec()));
        let [needed, scaled] = [floats(&columns.shape), floats(&columns.shape)];
        let scales = floats(&columns.shape[..axes]);

        let number = |value: f64| Source::Constant(Tensor::from_floats(DType::F32, &[], [value]));
        let instruction = |op: Op, sources: &[Source]| Instruction {
            op,
            sources: sources
                .iter()
                .map(|source| (source.clone(), DType::F32))
                .collect(),
        };
        let binary = |function, a, b| instruction(ops::Binary { function }.into(), &[a, b]);
        let least_scale = vec![
            instruction(
                ops::Unary {
                    function: UnaryFn::Abs,
                }
                .into(),
                &[Source::Operand(1)],
            ),
            // Neither zero nor infinity makes a scale.
            binary(
                BinaryFn::Max,
                Source::Result(0),
                number(f32::MIN_POSITIVE.into()),
            ),
            binary(BinaryFn::Min, Source::Result(1), number(f32::MAX.into())),
            binary(BinaryFn::Mul, Source::Result(2), number(1.0 / LARGEST)),
            binary(BinaryFn::Min, Source::Result(2), number(SMALLEST)),
            binary(BinaryFn::Mul, Source::Result(4), number(1.0 / SMALLEST)),
            binary(BinaryFn::Max, Source::Result(3), Source::Result(5)),
        ];
        self.emit(
            Map::Formula(Formula::new(least_scale).into()),
            vec![needed.clone(), columns.clone()],
        );
        self.emit(
            schwann_cpu::Reduce(Reduction::Max),
            vec![scales.clone(), needed],
        );
        let mut repeated = scales.clone();
        for axis in axes..columns.rank() {
            repeated = repeated.insert(axis, &columns.shape[axis], Dim::ZERO);
        }
        let divide = vec![binary(
            BinaryFn::Div,
            Source::Operand(1),
            Source::Operand(2),
        )];
        self.emit(
            Map::Formula(Formula::new(divide).into()),
            vec![scaled.clone(), columns.clone(), repeated],
        );
        self.side = Side::Gpu;
        (scaled, scales)
    }

    /// Whether the CPU can rearrange `factor` before the first run.
    fn can_lay_out(&self, factor: &View) -> bool {
        self.frozen.contains(&factor.buffer) && factor.dims().all(|dim| dim.as_const().is_some())
    }

    /// A factor as a product reads it best, if it is frozen: dense, and rounded to `format`.
    fn lay_out(&mut self, factor: &View, format: Format) -> View {
        if !self.can_lay_out(factor) {
            return factor.clone();
        }
        self.side = Side::Cpu;
        let laid_out = match format {
            Format::Fp16 | Format::Bf16 => {
                let dtype = if format == Format::Fp16 {
                    DType::F16
                } else {
                    DType::BF16
                };
                let rounded =
                    self.whole(Storage::Temporary, &Type::new(dtype, factor.shape.clone()));
                self.cast(&rounded, factor, &[dtype]);
                rounded
            }
            _ => self.densify(factor),
        };
        self.side = Side::Gpu;
        laid_out
    }
}
