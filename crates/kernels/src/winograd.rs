//! The transforms of Winograd's F(4x4, 3x3), at the points 0, ±1, ±2 and infinity.
//!
//! A 6x6 patch of the input gives a 4x4 tile of a 3x3 convolution with 36 multiplications instead of 144. Between
//! the two transforms, those are 36 ordinary matrix products over the channels.
//!
//! Images are `[batch, height, width, channels]`, and transformed ones `[batch, tiles down, tiles across, 36,
//! channels]`, all `f32` with contiguous rows.

use std::sync::Arc;

use schwann_ir::EvalError;

use crate::simd::{Isa, Simd, Vector, dispatch};
use crate::space::{Axis, Pointers};
use crate::{Context, Formula, Job, Kernel, Layout, Split, Work};

const PATCH: usize = 6;
const TILE: usize = 4;

/// One of the two transforms. Operand 1 is its input.
#[derive(Clone, Debug)]
pub enum Winograd {
    /// From an image to its patches. What they cover beyond its edges counts as zero.
    Input,
    /// From the products to an image, with an epilogue whose operands follow in the shape of the image.
    Output(Arc<Formula>),
}

impl Winograd {
    /// The side of a tile of the output.
    pub const TILE: usize = TILE;
    /// The elements of a transformed patch.
    pub const POINTS: usize = PATCH * PATCH;

    /// The row-major `[36, 9]` matrix that transforms a filter.
    pub fn filter_transform() -> Vec<f64> {
        let sixths = [
            [1.5, 0.0, 0.0],
            [-1.0, -1.0, -1.0],
            [-1.0, 1.0, -1.0],
            [0.25, 0.5, 1.0],
            [0.25, -0.5, 1.0],
            [0.0, 0.0, 6.0],
        ];
        let pairs = sixths.into_iter().flat_map(|down| sixths.map(|across| (down, across)));
        pairs.flat_map(|(down, across)| down.into_iter().flat_map(move |a| across.map(|b| a * b / 36.0))).collect()
    }
}

#[inline(always)]
fn transform_patch<V: Vector>([a, b, c, d, e, f]: [V; PATCH]) -> [V; PATCH] {
    let (near_even, near_odd) = (c.mul_add(a.splat(-4.0), e), b.mul_add(a.splat(-4.0), d));
    let (far_even, far_odd) = (e - c, d - b);
    [
        (a - c).mul_add(a.splat(4.0), far_even),
        near_even + near_odd,
        near_even - near_odd,
        far_odd.mul_add(a.splat(2.0), far_even),
        far_odd.mul_add(a.splat(-2.0), far_even),
        far_odd.mul_add(a.splat(-4.0), f - d),
    ]
}

#[inline(always)]
fn transform_products<V: Vector>([a, b, c, d, e, f]: [V; PATCH]) -> [V; TILE] {
    let (near_even, near_odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
    [
        a + near_even + far_even,
        far_odd.mul_add(a.splat(2.0), near_odd),
        far_even.mul_add(a.splat(4.0), near_even),
        far_odd.mul_add(a.splat(8.0), near_odd + f),
    ]
}

impl Kernel for Winograd {
    fn name(&self) -> String {
        match self {
            Self::Input => "winograd_input".into(),
            Self::Output(epilogue) => epilogue.name_after("winograd_output"),
        }
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// The tiles side by side that share a call of the epilogue.
        const STRIP: usize = 4;
        operands[0].assert_word_rows();
        operands[1].assert_f32_rows();
        let (transformed, border) = match self {
            Self::Input => (0, PATCH - TILE),
            Self::Output(epilogue) => {
                epilogue.assert_fits(operands);
                (1, 0)
            }
        };
        let image = &operands[1 - transformed].shape;
        let tiles = |axis: usize| (image[axis] - border).div_ceil(TILE);
        assert_eq!(operands[transformed].shape[..], [image[0], tiles(1), tiles(2), Self::POINTS, image[3]]);

        let axis = |axis: usize| {
            let mut result = Axis { len: image[axis], ..Axis::UNIT };
            for (index, operand) in operands.iter().enumerate().filter(|&(index, _)| index != transformed) {
                assert_eq!(&operand.shape, image);
                result.strides[index] = operand.strides[axis];
            }
            result
        };
        let strips = Split::at_most(tiles(2), STRIP);
        let items = image[0] * tiles(1) * strips.parts;
        Box::new(WinogradJob {
            transform: self.clone(),
            isa: context.isa,
            pixels: std::array::from_fn(axis),
            tiles: std::array::from_fn(|axis| Axis::only(operands, transformed, axis)),
            chunks: Split::for_threads(items, strips.short * (100 + image[3] * 10), context.threads),
            strips,
        })
    }
}

struct WinogradJob {
    transform: Winograd,
    isa: Isa,
    /// The axes of the images.
    pixels: [Axis; 4],
    /// The axes of the transformed operand but its channels.
    tiles: [Axis; 4],
    /// Over a row of tiles.
    strips: Split,
    /// Over images, then rows of tiles, then strips.
    chunks: Split,
}

impl Job for WinogradJob {
    fn work(&self) -> Work {
        let scratch = if let Winograd::Output(epilogue) = &self.transform { epilogue.scratch() } else { 0 };
        Work { chunks: self.chunks.parts, scratch, flops: 0 }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        let [_, down, across, channels] = &self.pixels;
        for item in self.chunks.range(chunk) {
            let (row, strip) = (item / self.strips.parts, self.strips.range(item % self.strips.parts));
            let (image, row) = (row / self.tiles[1].len, row % self.tiles[1].len);
            let tile = |column: usize| {
                let moves =
                    [(image, 1), (row, TILE), (column, TILE)].into_iter().zip(self.pixels.iter().zip(&self.tiles));
                moves.fold(*operands, |at, ((index, side), (pixels, tiles))| {
                    at.advance(&pixels.strides, index * side).advance(&tiles.strides, index)
                })
            };
            let room = |column: usize| [down.len - row * TILE, across.len - column * TILE];
            // SAFETY: each tile exists, only the pixels within `room` are touched, and no other chunk has the strip.
            unsafe {
                for column in strip.clone() {
                    let (at, room) = (tile(column), room(column));
                    match &self.transform {
                        Winograd::Input => dispatch!(self.isa, |simd| self.input(simd, &at, room)),
                        Winograd::Output(_) => dispatch!(self.isa, |simd| self.output(simd, &at, room)),
                    }
                }
                if let Winograd::Output(epilogue) = &self.transform {
                    let (at, [height, width]) = (tile(strip.start), room(strip.start));
                    let line = Axis { len: width.min(strip.len() * TILE), ..*across };
                    for y in 0..height.min(TILE) {
                        epilogue.apply(self.isa, &at.advance(&down.strides, y), [&line, channels], scratch)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl WinogradJob {
    /// The channels of a pixel of image `operand`, counted from the corner of a tile.
    #[inline(always)]
    fn pixel(&self, at: &Pointers, operand: usize, y: usize, x: usize) -> *mut f32 {
        at.f32(operand).wrapping_byte_offset(
            y as isize * self.pixels[1].strides[operand] + x as isize * self.pixels[2].strides[operand],
        )
    }

    /// The channels of a point of transformed `operand`.
    #[inline(always)]
    fn point(&self, at: &Pointers, operand: usize, y: usize, x: usize) -> *mut f32 {
        at.f32(operand).wrapping_byte_offset((y * PATCH + x) as isize * self.tiles[3].strides[operand])
    }

    #[inline(always)]
    unsafe fn input<S: Simd>(&self, simd: S, at: &Pointers, [height, width]: [usize; 2]) {
        let (zero, channels) = (simd.splat(0.0), self.pixels[3].len);
        for channel in (0..channels).step_by(S::LANES) {
            let mut columns = [[zero; PATCH]; PATCH];
            for y in 0..PATCH.min(height) {
                let mut line = [zero; PATCH];
                for (x, vector) in line.iter_mut().enumerate() {
                    if x < width {
                        // SAFETY: the pixel lies within the image.
                        *vector = unsafe { simd.load_upto(self.pixel(at, 1, y, x).add(channel), channels - channel) };
                    }
                }
                for (column, vector) in columns.iter_mut().zip(transform_patch(line)) {
                    column[y] = vector;
                }
            }
            for (x, &column) in columns.iter().enumerate() {
                for (y, vector) in transform_patch(column).into_iter().enumerate() {
                    // SAFETY: a patch has all its points.
                    unsafe { simd.store_upto(self.point(at, 0, y, x).add(channel), channels - channel, vector) };
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn output<S: Simd>(&self, simd: S, at: &Pointers, [height, width]: [usize; 2]) {
        let (zero, channels) = (simd.splat(0.0), self.pixels[3].len);
        for channel in (0..channels).step_by(S::LANES) {
            let mut columns = [[zero; PATCH]; TILE];
            for y in 0..PATCH {
                let mut line = [zero; PATCH];
                for (x, vector) in line.iter_mut().enumerate() {
                    // SAFETY: a patch has all its points.
                    *vector = unsafe { simd.load_upto(self.point(at, 1, y, x).add(channel), channels - channel) };
                }
                for (column, vector) in columns.iter_mut().zip(transform_products(line)) {
                    column[y] = vector;
                }
            }
            for (x, &column) in columns.iter().enumerate().take(width) {
                for (y, vector) in transform_products(column).into_iter().enumerate() {
                    if y < height {
                        // SAFETY: the pixel lies within the image.
                        unsafe { simd.store_upto(self.pixel(at, 0, y, x).add(channel), channels - channel, vector) };
                    }
                }
            }
        }
    }
}
