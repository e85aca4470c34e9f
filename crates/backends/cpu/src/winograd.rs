//! The transforms of Winograd's F(4x4, 3x3), at the points 0, ±1, ±2 and infinity; and of F(2x2,
//! 3x3), without ±2.
//!
//! A 6x6 patch of the input gives a 4x4 tile of a 3x3 convolution with 36 multiplications instead
//! of 144. Between the two transforms, those are 36 ordinary GEMMs over the channels. The
//! smaller tile takes 16 instead of 36, and has smaller filters, which suits images of a few tiles.
//!
//! The transforms mix all pixels of a patch, and only cancellation keeps a pixel out of the results
//! whose window does not hold it. That fails for a pixel that is huge or not finite. The input
//! transform marks such a patch with a NaN, which the GEMMs pass on, and the output transform
//! then computes the tile by direct convolution.
//!
//! Images are `[batch, height, width, channels]`, and transformed ones
//! `[batch, tiles down, tiles across, points, channels]`, all `f32` with contiguous rows. The
//! number of points tells the tile.

use std::sync::Arc;

use schwann_ir::EvalError;

use crate::loop_nest::{Axis, Pointers};
use crate::simd::{Isa, Simd, Vector, dispatch, with_subnormals_flushed};
use crate::{Context, FusedExpression, Job, Kernel, Layout, Split, Work};

/// How much wider a patch is than its tile.
const BORDER: usize = 2;
const MAX_PATCH: usize = 6;
/// The side of a filter.
const WINDOW: usize = 3;

/// The operands that only the output transform has.
const SOURCE: usize = 2;
const FILTERS: usize = 3;

/// One of the two transforms. Operand 1 is its input.
#[derive(Clone, Debug)]
pub enum Winograd {
    /// From an image to its patches. What they cover beyond its edges counts as zero.
    Input,
    /// From the results of the GEMMs to an image. The convolution's own input follows, then its
    /// filters as `[3, 3, inputs, outputs]`, and then the operands of an epilogue, in the shape of
    /// the image.
    Output(Arc<FusedExpression>),
}

impl Winograd {
    /// The sides that a tile of the output may have.
    pub const TILES: [usize; 2] = [2, 4];

    /// The elements of a transformed patch.
    pub fn points(tile: usize) -> usize {
        (tile + BORDER).pow(2)
    }

    /// The row-major `[points, 9]` matrix that transforms a filter.
    pub fn filter_transform(tile: usize) -> Vec<f64> {
        let sixths: &[[f64; 3]] = match tile {
            2 => &[
                [6.0, 0.0, 0.0],
                [3.0, 3.0, 3.0],
                [3.0, -3.0, 3.0],
                [0.0, 0.0, 6.0],
            ],
            _ => &[
                [1.5, 0.0, 0.0],
                [-1.0; 3],
                [-1.0, 1.0, -1.0],
                [0.25, 0.5, 1.0],
                [0.25, -0.5, 1.0],
                [0.0, 0.0, 6.0],
            ],
        };
        let mut matrix = Vec::new();
        for down in sixths {
            for across in sixths {
                for a in down {
                    matrix.extend(across.map(|b| a * b / 36.0));
                }
            }
        }
        matrix
    }
}

/// The input transform along one axis. The smaller tile uses only the first entries of the arrays.
#[inline(always)]
fn transform_patch<V: Vector, const TILE: usize>(
    [a, b, c, d, e, f]: [V; MAX_PATCH],
) -> [V; MAX_PATCH] {
    if TILE == 2 {
        return [a - c, b + c, c - b, b - d, e, f];
    }
    let near_even = c.mul_add(a.splat(-4.0), e);
    let near_odd = b.mul_add(a.splat(-4.0), d);
    let far_even = e - c;
    let far_odd = d - b;
    [
        (a - c).mul_add(a.splat(4.0), far_even),
        near_even + near_odd,
        near_even - near_odd,
        far_odd.mul_add(a.splat(2.0), far_even),
        far_odd.mul_add(a.splat(-2.0), far_even),
        far_odd.mul_add(a.splat(-4.0), f - d),
    ]
}

/// The output transform along one axis. The smaller tile uses only the first entries of the arrays.
#[inline(always)]
fn transform_products<V: Vector, const TILE: usize>(
    [a, b, c, d, e, f]: [V; MAX_PATCH],
) -> [V; MAX_PATCH - BORDER] {
    let near_even = b + c;
    let near_odd = b - c;
    let far_even = d + e;
    let far_odd = d - e;
    if TILE == 2 {
        return [a + near_even, near_odd - d, e, f];
    }
    [
        a + near_even + far_even,
        far_odd.mul_add(a.splat(2.0), near_odd),
        far_even.mul_add(a.splat(4.0), near_even),
        far_odd.mul_add(a.splat(8.0), near_odd + f),
    ]
}

impl Kernel for Winograd {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// The tiles side by side that share a call of the epilogue.
        const STRIP: usize = 4;
        operands[0].assert_word_rows();
        operands[1].assert_f32_rows();
        let (transformed, border) = match self {
            Self::Input => (0, BORDER),
            Self::Output(epilogue) => {
                epilogue.assert_fits(operands);
                (1, 0)
            }
        };
        let image = &operands[1 - transformed].shape;
        let tile = Self::TILES
            .into_iter()
            .find(|&tile| Self::points(tile) == operands[transformed].shape[3])
            .expect("a known tile");
        let tiles = |axis: usize| (image[axis] - border).div_ceil(tile);
        assert_eq!(
            operands[transformed].shape[..],
            [image[0], tiles(1), tiles(2), Self::points(tile), image[3]]
        );

        let direct = matches!(self, Self::Output(_))
            .then(|| Direct::new(image, &operands[SOURCE], &operands[FILTERS]));
        let is_image = |operand: usize| ![transformed, SOURCE, FILTERS].contains(&operand);
        let axis = |axis: usize| {
            let mut result = Axis {
                len: image[axis],
                ..Axis::UNIT
            };
            if direct.is_some() {
                result.strides[SOURCE] = operands[SOURCE].strides[axis];
            }
            for (index, operand) in operands
                .iter()
                .enumerate()
                .filter(|&(index, _)| is_image(index))
            {
                assert_eq!(&operand.shape, image);
                result.strides[index] = operand.strides[axis];
            }
            result
        };
        let strips = Split::at_most(tiles(2), STRIP);
        let items = image[0] * tiles(1) * strips.parts;
        Box::new(WinogradJob {
            transform: self.clone(),
            tile,
            isa: context.isa,
            pixels: std::array::from_fn(axis),
            tiles: std::array::from_fn(|axis| Axis::only(operands, transformed, axis)),
            chunks: Split::for_threads(
                items,
                strips.short * (100 + image[3] * 10),
                context.threads,
            ),
            strips,
            direct,
        })
    }
}

/// What it takes to compute a tile by direct convolution.
struct Direct {
    inputs: usize,
    /// In bytes: along a filter's height and width, and between input channels.
    filter_strides: [isize; 3],
}

impl Direct {
    fn new(output: &[usize], source: &Layout, filters: &Layout) -> Self {
        source.assert_f32_rows();
        filters.assert_f32_rows();
        let inputs = source.shape[3];
        assert_eq!(
            source.shape[..],
            [output[0], output[1] + BORDER, output[2] + BORDER, inputs]
        );
        assert_eq!(filters.shape[..], [WINDOW, WINDOW, inputs, output[3]]);
        Self {
            inputs,
            filter_strides: [filters.strides[0], filters.strides[1], filters.strides[2]],
        }
    }
}

struct WinogradJob {
    transform: Winograd,
    tile: usize,
    isa: Isa,
    /// The axes of the images.
    pixels: [Axis; 4],
    /// The axes of the transformed operand but its channels.
    tiles: [Axis; 4],
    /// Cuts a row of tiles into strips.
    strips: Split,
    /// Over images, then rows of tiles, then strips.
    chunks: Split,
    /// The fallback of the output transform; `None` for the input transform.
    direct: Option<Direct>,
}

impl Job for WinogradJob {
    fn work(&self) -> Work {
        let scratch = if let Winograd::Output(epilogue) = &self.transform {
            epilogue.scratch()
        } else {
            0
        };
        Work {
            chunks: self.chunks.parts,
            scratch,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let [_, down, across, channels] = &self.pixels;
        for item in self.chunks.range(chunk) {
            let row = item / self.strips.parts;
            let strip = self.strips.range(item % self.strips.parts);
            let image = row / self.tiles[1].len;
            let row = row % self.tiles[1].len;
            let tile = |column: usize| self.tile_at(operands, image, row, column);
            let extent = |column: usize| Extent {
                height: down.len - row * self.tile,
                width: across.len - column * self.tile,
            };
            // SAFETY: each tile exists, only the pixels within `extent` are touched, and no other
            // chunk has the strip.
            unsafe {
                with_subnormals_flushed(|| {
                    for column in strip.clone() {
                        match self.tile {
                            2 => self.transform_tile::<2>(&tile(column), extent(column)),
                            _ => self.transform_tile::<4>(&tile(column), extent(column)),
                        }
                    }
                });
                if let Winograd::Output(epilogue) = &self.transform {
                    let at = tile(strip.start);
                    let Extent { height, width } = extent(strip.start);
                    let line = Axis {
                        len: width.min(strip.len() * self.tile),
                        ..*across
                    };
                    for y in 0..height.min(self.tile) {
                        epilogue.apply(
                            self.isa,
                            &at.advance(&down.strides, y),
                            &line,
                            channels,
                            scratch,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The pixels from the corner of a tile to the edges of the image.
#[derive(Clone, Copy)]
struct Extent {
    height: usize,
    width: usize,
}

impl WinogradJob {
    /// The start of a tile, in the images and in the transformed operand.
    fn tile_at(&self, operands: &Pointers, image: usize, row: usize, column: usize) -> Pointers {
        operands
            .advance(&self.pixels[0].strides, image)
            .advance(&self.pixels[1].strides, row * self.tile)
            .advance(&self.pixels[2].strides, column * self.tile)
            .advance(&self.tiles[0].strides, image)
            .advance(&self.tiles[1].strides, row)
            .advance(&self.tiles[2].strides, column)
    }

    /// Transforms the tile at `at`, from whose corner the image extends by `extent`.
    unsafe fn transform_tile<const TILE: usize>(&self, at: &Pointers, extent: Extent) {
        // SAFETY: the caller vouches for the tile, and a tile that is not empty has a first point
        // and channel.
        unsafe {
            match &self.direct {
                None => {
                    dispatch!(self.isa, |simd| self.input::<_, TILE>(simd, at, extent));
                    if !dispatch!(self.isa, |simd| self
                        .is_well_conditioned::<_, TILE>(simd, at, extent))
                    {
                        self.point(at, 0, 0).write_unaligned(f32::NAN);
                    }
                }
                Some(direct) if self.point(at, 1, 0).read_unaligned().is_nan() => {
                    dispatch!(self.isa, |simd| self
                        .convolve::<_, TILE>(simd, direct, at, extent));
                }
                Some(_) => dispatch!(self.isa, |simd| self.output::<_, TILE>(simd, at, extent)),
            }
        }
    }

    /// Whether the patch is finite, and none of its windows has a much smaller norm than the whole.
    /// The rounding errors of all results grow with the norm of the patch, and should be small
    /// beside the norm of each one's own window.
    #[inline(always)]
    unsafe fn is_well_conditioned<S: Simd, const TILE: usize>(
        &self,
        simd: S,
        at: &Pointers,
        Extent { height, width }: Extent,
    ) -> bool {
        /// The largest ratio of the patch's sum of squares to a window's. A uniform patch has at
        /// most 4, so errors may be 32 times the usual.
        const LARGEST_RATIO: f32 = 4096.0;
        let channels = self.pixels[3].len;
        let height = height.min(TILE + BORDER);
        let width = width.min(TILE + BORDER);
        let mut squares = [[0.0; MAX_PATCH]; MAX_PATCH];
        for (y, squares) in squares[..height].iter_mut().enumerate() {
            let mut sums = [simd.splat(0.0); MAX_PATCH];
            for channel in (0..channels).step_by(S::LANES) {
                for (x, sum) in sums[..TILE + BORDER].iter_mut().enumerate() {
                    let pixel = self.pixel(at, 1, y, x.min(width - 1));
                    // SAFETY: the pixel lies within the image, since the last stands in for those
                    // beyond it.
                    let vector = unsafe { simd.load_upto(pixel.add(channel), channels - channel) };
                    *sum = vector.mul_add(vector, *sum);
                }
            }
            for (square, &sum) in squares.iter_mut().zip(&sums[..TILE + BORDER]) {
                *square = simd.sum_lanes(sum);
            }
        }

        let mut total = 0.0;
        let mut lines = [[0.0; TILE]; MAX_PATCH];
        for (line, squares) in lines.iter_mut().zip(&squares) {
            total += squares.iter().sum::<f32>();
            *line = std::array::from_fn(|x| squares[x] + squares[x + 1] + squares[x + 2]);
        }
        let mut is_well_conditioned = total.is_finite();
        for lines in lines[..height].windows(WINDOW) {
            let windows: [f32; TILE] =
                std::array::from_fn(|x| lines[0][x] + lines[1][x] + lines[2][x]);
            for window in &windows[..width - BORDER] {
                is_well_conditioned &= total <= LARGEST_RATIO * window;
            }
        }
        is_well_conditioned
    }

    /// Computes the tile by direct convolution.
    #[inline(always)]
    unsafe fn convolve<S: Simd, const TILE: usize>(
        &self,
        simd: S,
        direct: &Direct,
        at: &Pointers,
        Extent { height, width }: Extent,
    ) {
        let outputs = self.pixels[3].len;
        let [down, across, between_inputs] = direct.filter_strides;
        for output in (0..outputs).step_by(S::LANES) {
            let mut sums = [[simd.splat(0.0); TILE]; TILE];
            for tap in 0..WINDOW * WINDOW {
                let dy = tap / WINDOW;
                let dx = tap % WINDOW;
                let filters = at
                    .f32(FILTERS)
                    .wrapping_byte_offset(dy as isize * down + dx as isize * across);
                // The last pixel stands in for those beyond the image.
                let pixels: [[*mut f32; TILE]; TILE] = std::array::from_fn(|y| {
                    std::array::from_fn(|x| {
                        self.pixel(at, SOURCE, y.min(height - 1) + dy, x.min(width - 1) + dx)
                    })
                });
                for input in 0..direct.inputs {
                    // SAFETY: the window of a pixel of the image lies within the source, and both
                    // have this channel.
                    unsafe {
                        let row = filters.byte_offset(input as isize * between_inputs);
                        let weights = simd.load_upto(row.add(output), outputs - output);
                        for (sum, pixel) in sums
                            .as_flattened_mut()
                            .iter_mut()
                            .zip(pixels.as_flattened())
                        {
                            *sum = simd
                                .splat(pixel.add(input).read_unaligned())
                                .mul_add(weights, *sum);
                        }
                    }
                }
            }
            for (y, line) in sums.iter().enumerate().take(height) {
                for (x, &sum) in line.iter().enumerate().take(width) {
                    // SAFETY: the pixel lies within the image.
                    unsafe {
                        simd.store_upto(self.pixel(at, 0, y, x).add(output), outputs - output, sum)
                    };
                }
            }
        }
    }

    /// The channels of a pixel of image `operand`, counted from the corner of a tile.
    #[inline(always)]
    fn pixel(&self, at: &Pointers, operand: usize, y: usize, x: usize) -> *mut f32 {
        at.f32(operand).wrapping_byte_offset(
            y as isize * self.pixels[1].strides[operand]
                + x as isize * self.pixels[2].strides[operand],
        )
    }

    /// The channels of a point of transformed `operand`.
    #[inline(always)]
    fn point(&self, at: &Pointers, operand: usize, index: usize) -> *mut f32 {
        at.f32(operand)
            .wrapping_byte_offset(index as isize * self.tiles[3].strides[operand])
    }

    /// The input transform of one patch.
    #[inline(always)]
    unsafe fn input<S: Simd, const TILE: usize>(
        &self,
        simd: S,
        at: &Pointers,
        Extent { height, width }: Extent,
    ) {
        let zero = simd.splat(0.0);
        let channels = self.pixels[3].len;
        for channel in (0..channels).step_by(S::LANES) {
            let mut columns = [[zero; MAX_PATCH]; MAX_PATCH];
            for y in 0..(TILE + BORDER).min(height) {
                let mut line = [zero; MAX_PATCH];
                for (x, vector) in line[..TILE + BORDER].iter_mut().enumerate() {
                    if x < width {
                        // SAFETY: the pixel lies within the image.
                        *vector = unsafe {
                            simd.load_upto(self.pixel(at, 1, y, x).add(channel), channels - channel)
                        };
                    }
                }
                for (column, vector) in columns.iter_mut().zip(transform_patch::<_, TILE>(line)) {
                    column[y] = vector;
                }
            }
            for (x, &column) in columns[..TILE + BORDER].iter().enumerate() {
                let points = transform_patch::<_, TILE>(column);
                for (y, vector) in points.into_iter().take(TILE + BORDER).enumerate() {
                    let point = self.point(at, 0, y * (TILE + BORDER) + x);
                    // SAFETY: a patch has all its points.
                    unsafe { simd.store_upto(point.add(channel), channels - channel, vector) };
                }
            }
        }
    }

    /// The output transform of one tile.
    #[inline(always)]
    unsafe fn output<S: Simd, const TILE: usize>(
        &self,
        simd: S,
        at: &Pointers,
        Extent { height, width }: Extent,
    ) {
        let zero = simd.splat(0.0);
        let channels = self.pixels[3].len;
        for channel in (0..channels).step_by(S::LANES) {
            let mut columns = [[zero; MAX_PATCH]; TILE];
            for y in 0..TILE + BORDER {
                let mut line = [zero; MAX_PATCH];
                for (x, vector) in line[..TILE + BORDER].iter_mut().enumerate() {
                    let point = self.point(at, 1, y * (TILE + BORDER) + x);
                    // SAFETY: a patch has all its points.
                    *vector = unsafe { simd.load_upto(point.add(channel), channels - channel) };
                }
                for (column, vector) in columns.iter_mut().zip(transform_products::<_, TILE>(line))
                {
                    column[y] = vector;
                }
            }
            for (x, &column) in columns.iter().enumerate().take(width) {
                let pixels = transform_products::<_, TILE>(column);
                for (y, vector) in pixels.into_iter().take(TILE).enumerate() {
                    if y < height {
                        let pixel = self.pixel(at, 0, y, x);
                        // SAFETY: the pixel lies within the image.
                        unsafe { simd.store_upto(pixel.add(channel), channels - channel, vector) };
                    }
                }
            }
        }
    }
}
