//! Lowers 3x3 convolutions to Winograd's algorithm, where that saves time.

use schwann_cpu::{Factors, Formula, Product, Winograd};
use schwann_ir::ops::Conv;
use schwann_ir::{DType, Dim, Graph, Node, Op, Tensor, Type};

use super::Lowering;
use super::elementwise::Epilogue;
use super::narrow::Arithmetic;
use super::placement::with_channels_last;
use crate::view::row_major;
use crate::{Storage, View};

/// The operands that the output transform has beyond those of a product, if `node` might get one.
pub(super) fn extra_operands(graph: &Graph, node: &Node) -> usize {
    let window = graph.ty(node.operands[1]).shape.get(2..);
    usize::from(
        matches!((&node.op, window), (Op::Conv(_), Some([height, width])) if height.is(3) && width.is(3)),
    )
}

impl Lowering<'_> {
    /// The cheapest tile, if the transforms and the larger filters cost less than the
    /// multiplications that they save over a product in the arithmetic `direct`. The batch has no
    /// say, so that an image's result does not depend on it.
    pub(super) fn winograd_tile(
        &self,
        conv: &Conv,
        filters: &View,
        output: &View,
        direct: Arithmetic,
    ) -> Option<usize> {
        /// With fewer rows than this, a product waits for its weights to come from memory.
        const MEMORY_BOUND_ROWS: usize = 20;
        /// Transforming one element, and moving it through the caches, takes as long as this many
        /// multiply-adds.
        const TRANSFORM_COST: usize = 40;
        /// What a size that is known only at run time is taken to be.
        const TYPICAL_SIDE: usize = 64;
        let sizes: Vec<usize> = filters.shape.iter().filter_map(Dim::as_size).collect();
        let is_plain = filters.dtype == DType::F32
            && conv.groups == 1
            && conv.strides == [1, 1]
            && conv.dilations == [1, 1];
        let (&[outputs, inputs, 3, 3], true) = (&sizes[..], is_plain) else {
            return None;
        };

        let [height, width] =
            [2, 3].map(|axis| output.shape[axis].as_size().unwrap_or(TYPICAL_SIDE));
        let product = |rows: f64| rows.max(MEMORY_BOUND_ROWS as f64) * (inputs * outputs) as f64;
        let cost = |tile: usize| {
            let tiles = height.div_ceil(tile) as f64 * width.div_ceil(tile) as f64;
            Winograd::points(tile) as f64
                * (product(tiles) + tiles * (TRANSFORM_COST * (inputs + outputs)) as f64)
        };
        let direct = 9.0 * product(height as f64 * width as f64) / direct.factors.per_word() as f64;
        Winograd::TILES
            .into_iter()
            .filter(|&tile| cost(tile) < direct)
            .min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
    }

    pub(super) fn winograd(
        &mut self,
        tile: usize,
        x: &View,
        filters: &View,
        output: &View,
        epilogue: Epilogue,
    ) {
        let [x, output] = [x, output].map(with_channels_last);
        let tiles =
            |axis: usize| (&output.shape[axis] + &(tile - 1).into()).floor_div(&tile.into());
        let [patches, products] = [&x, &output].map(|image| {
            let shape = [
                output.shape[0].clone(),
                tiles(1),
                tiles(2),
                Winograd::points(tile).into(),
                image.shape[3].clone(),
            ];
            let order = row_major(shape.len());
            let ty = Type::new(DType::F32, shape);
            self.spaced(&ty, &order, self.gap(&ty, &order, Winograd::points(tile)))
        });
        let by_point = |view: &View| view.select(&[3, 0, 1, 2, 4]);
        let transformed = self.transform_filters(tile, filters);
        let by_tap = self.densify(&filters.select(&[2, 3, 1, 0]));

        self.emit(Winograd::Input, vec![patches.clone(), x.clone()]);
        self.emit(
            Product::new("winograd_matmul", Factors::F32, &Formula::default()),
            vec![by_point(&products), by_point(&patches), transformed],
        );
        let (formula, operands) = epilogue
            .arranged(with_channels_last)
            .attach(vec![output, products, x, by_tap]);
        self.emit(Winograd::Output(formula.into()), operands);
    }

    /// From `[outputs, inputs, 3, 3]` to a packed `[inputs, outputs]` matrix for each point.
    /// Hoisting does it once.
    fn transform_filters(&mut self, tile: usize, filters: &View) -> View {
        let outputs = &filters.shape[0];
        let inputs = &filters.shape[1];
        let points = Dim::from(Winograd::points(tile));
        let matrix = Tensor::from_floats(
            DType::F32,
            &[Winograd::points(tile), 9],
            Winograd::filter_transform(tile),
        );
        let matrix = self
            .whole(Storage::Constant(matrix.clone()), &matrix.ty())
            .insert(0, inputs, Dim::ZERO);
        let taps = self.pack(&filters.select(&[1, 2, 3, 0]), 1);
        let transformed = self.whole(
            Storage::Temporary,
            &Type::new(DType::F32, [inputs.clone(), points, outputs.clone()]),
        );
        self.emit(
            Product::new("matmul", Factors::F32, &Formula::default()),
            vec![transformed.clone(), matrix, taps],
        );
        self.pack(&transformed.select(&[1, 0, 2]), 1)
    }
}
