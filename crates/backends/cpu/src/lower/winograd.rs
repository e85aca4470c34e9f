//! Lowers 3x3 convolutions to Winograd's algorithm, where that saves time.

use schwann_compiler::lower::{Epilogue, with_channels_last};
use schwann_ir::{DType, Dim, Graph, Node, Op, Tensor, Type};
use schwann_plan::{Compute, DotType, PackedMatMul, View, row_major};

use super::Lowering;
use super::conv::Convolution;
use super::quantize::Arithmetic;
use crate::Winograd;

/// The operands that the output transform has beyond those of a GEMM, if `node` might get one.
pub(super) fn extra_operands(graph: &Graph, node: &Node) -> usize {
    let window = graph.ty(node.operands[1]).shape.get(2..);
    let is_3x3 = matches!(window, Some([height, width]) if height.is(3) && width.is(3));
    usize::from(matches!(node.op, Op::Conv(_)) && is_3x3)
}

impl Convolution<'_> {
    /// The cheapest tile, if the transforms and the larger filters cost less than the
    /// multiplications that they save over a GEMM in the arithmetic `direct`. The batch size has no
    /// say, so that an image's result does not depend on it.
    pub(super) fn winograd_tile(&self, direct: Arithmetic) -> Option<usize> {
        /// With fewer rows than this, a GEMM waits for its weights to come from memory.
        const MEMORY_BOUND_ROWS: f64 = 20.0;
        /// Transforming one element, and moving it through the caches, takes as long as this many
        /// multiply-adds.
        const TRANSFORM_COST: usize = 40;
        /// What a size that is known only at run time is taken to be.
        const TYPICAL_SIDE: usize = 64;
        let is_plain =
            self.op.groups == 1 && self.op.strides == [1, 1] && self.op.dilations == [1, 1];
        if !is_plain || self.filters.dtype != DType::F32 {
            return None;
        }
        let [outputs, inputs, 3, 3] = self.filters.ty().static_shape()?[..] else {
            return None;
        };

        let height = self.output.shape[2].as_size().unwrap_or(TYPICAL_SIDE);
        let width = self.output.shape[3].as_size().unwrap_or(TYPICAL_SIDE);
        let gemm = |rows: f64| rows.max(MEMORY_BOUND_ROWS) * (inputs * outputs) as f64;
        let cost = |tile: usize| {
            let tiles = height.div_ceil(tile) as f64 * width.div_ceil(tile) as f64;
            let transforms = tiles * (TRANSFORM_COST * (inputs + outputs)) as f64;
            Winograd::points(tile) as f64 * (gemm(tiles) + transforms)
        };
        let direct = 9.0 * gemm(height as f64 * width as f64) / direct.dot_type.per_word() as f64;
        Winograd::TILES
            .into_iter()
            .filter(|&tile| cost(tile) < direct)
            .min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
    }
}

impl Lowering<'_, '_> {
    pub(super) fn winograd(&mut self, conv: &Convolution, tile: usize, epilogue: Epilogue) {
        let x = with_channels_last(&conv.x);
        let output = with_channels_last(&conv.output);
        let patches = self.transformed_image(&output, tile, &x.shape[3]);
        let sums = self.transformed_image(&output, tile, &output.shape[3]);
        let filters = self.transform_filters(tile, &conv.filters);
        let filters_by_tap = self.builder.densify(&conv.filters.select(&[2, 3, 1, 0]));

        self.builder
            .emit(Compute::WinogradInput, vec![patches.clone(), x.clone()]);
        let by_point = |view: &View| view.select(&[3, 0, 1, 2, 4]);
        self.builder.emit(
            Compute::PackedMatMul(PackedMatMul::new("winograd_matmul", DotType::F32)),
            vec![by_point(&sums), by_point(&patches), filters],
        );
        let own = vec![output, sums, x, filters_by_tap];
        let (epilogue, operands) = epilogue.arranged(with_channels_last).attach(own);
        self.builder
            .emit(Compute::WinogradOutput(epilogue), operands);
    }

    /// A temporary `[batch, tiles down, tiles across, points, channels]` for the tiles of `output`.
    fn transformed_image(&mut self, output: &View, tile: usize, channels: &Dim) -> View {
        let points = Winograd::points(tile);
        let tiles =
            |axis: usize| (&output.shape[axis] + &(tile - 1).into()).floor_div(&tile.into());
        let batch = output.shape[0].clone();
        let ty = Type::new(
            DType::F32,
            [batch, tiles(1), tiles(2), points.into(), channels.clone()],
        );
        let order = row_major(ty.rank());
        let padding = self.builder.row_padding(&ty, &order, points);
        self.builder.padded_temporary(&ty, &order, padding)
    }

    /// From `[outputs, inputs, 3, 3]` to a packed `[inputs, outputs]` matrix for each point.
    fn transform_filters(&mut self, tile: usize, filters: &View) -> View {
        let outputs = &filters.shape[0];
        let inputs = &filters.shape[1];
        let points = Winograd::points(tile);
        let matrix =
            Tensor::from_floats(DType::F32, &[points, 9], Winograd::filter_transform(tile));
        let matrix = self.builder.constant(matrix).insert(0, inputs, Dim::ZERO);
        let taps = self.pack(&filters.select(&[1, 2, 3, 0]), 1);
        let ty = Type::new(DType::F32, [inputs.clone(), points.into(), outputs.clone()]);
        let transformed = self.builder.temporary(&ty);
        self.builder.emit(
            Compute::PackedMatMul(PackedMatMul::new("matmul", DotType::F32)),
            vec![transformed.clone(), matrix, taps],
        );
        self.pack(&transformed.select(&[1, 0, 2]), 1)
    }
}
