//! Matrix products, and with them convolutions: a convolution is a product whose left operand is a strided view of
//! overlapping windows.
//!
//! A chunk is a block of rows times some panels. The panel stays in the second cache while all rows go past it, and
//! meanwhile the next one is fetched, so weights stream from memory without a stall.

mod epilogue;
pub(crate) mod tile;

use std::ops::Range;
use std::sync::Arc;

use epilogue::Epilogue;
use schwann_ir::EvalError;
use tile::{LEFT, Panel, Run, TILE_ROWS};

use crate::simd::{Isa, Simd, dispatch};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, F32, Formula, Job, Kernel, Layout, Split, Work};

const RIGHT: usize = 2;

pub(crate) fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

/// Multiplies `f32` matrices. The operands are:
///
/// - the output, `[batch.., rows.., columns]`, with contiguous rows;
/// - the left factor, `[batch.., rows.., depth..]`, with any strides;
/// - the right factor in panels, `[batch.., panels, depth, width]`, each dense. The width is a whole number of
///   vectors, at most [`Target::panel_width`](crate::Target::panel_width); the last panel's spare columns may hold
///   anything;
/// - the operands of the epilogue, in the shape of the output.
#[derive(Debug)]
pub struct Product {
    label: &'static str,
    epilogues: Vec<Arc<Epilogue>>,
}

impl Product {
    /// A product that profiles call `label`, and that applies `epilogue` to its result.
    pub fn new(label: &'static str, epilogue: &Formula) -> Self {
        Self { label, epilogues: Epilogue::divisions(epilogue).into_iter().map(Arc::new).collect() }
    }
}

impl Kernel for Product {
    fn name(&self) -> String {
        self.epilogues[0].tail.name_after(self.label)
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, left, right, ..] = operands else { panic!("a product has at least three operands") };
        output.assert_f32_rows();
        right.assert_f32_rows();
        self.epilogues[0].tail.assert_fits(operands);
        let (batch_axes, column_axis, target) = (right.rank() - 3, output.rank() - 1, context.isa.target());
        let depth = Space::new((column_axis..left.rank()).map(|axis| Axis::only(operands, LEFT, axis)));
        let columns = Axis::of(operands, column_axis, |operand| operand > RIGHT);
        let width = right.size_from_end(1);
        assert!(left.dtype == output.dtype && width.is_multiple_of(target.lanes()) && width <= target.panel_width());
        assert_eq!(right.shape[batch_axes..][..2], [columns.len.div_ceil(width), depth.len()]);
        assert!(depth.len() <= 1 || right.stride_from_end(2) == width as isize * F32);

        let mut panels = Axis::only(operands, RIGHT, batch_axes);
        panels.strides.iter_mut().zip(columns.strides).for_each(|(stride, column)| *stride += column * width as isize);
        let batches = Space::of(operands, 0..batch_axes);
        let rows =
            Space::new((batch_axes..column_axis).map(|axis| Axis::of(operands, axis, |operand| operand != RIGHT)));
        let size = Size { batches: batches.len(), rows: rows.len(), panels: panels.len, depth: depth.len(), width };
        Box::new(ProductJob {
            isa: context.isa,
            epilogue: self
                .epilogues
                .iter()
                .rfind(|epilogue| epilogue.fits(operands))
                .expect("one has no stages")
                .clone(),
            layers: Layer::cover(&depth, knob("KB", 196608) / (width * F32 as usize)),
            blocking: size.blocking(context.threads),
            flops: 2 * (output.count() as u64).saturating_mul(size.depth as u64),
            batches,
            rows,
            columns,
            panels,
            width,
        })
    }
}

/// A part of the depth that is finished for all rows of a block before the next begins.
struct Layer {
    runs: Vec<Run>,
    depth: usize,
}

impl Layer {
    /// Even layers of at most `most` elements; one, even if the depth is empty.
    fn cover(depth: &Space, most: usize) -> Vec<Layer> {
        let layer = |span: Range<usize>| {
            let mut runs = Vec::new();
            for (at, len) in depth.runs(Pointers::NULL, span.clone()) {
                let (offset, stride) = (at.0[LEFT] as isize, depth.inner.strides[LEFT]);
                if stride == F32 {
                    runs.push(Run { offset, len });
                } else {
                    runs.extend((0..len as isize).map(|step| Run { offset: offset + step * stride, len: 1 }));
                }
            }
            Layer { runs, depth: span.len() }
        };
        Split::at_most(depth.len(), most).ranges().map(layer).collect()
    }
}

struct Size {
    batches: usize,
    rows: usize,
    panels: usize,
    depth: usize,
    width: usize,
}

/// How a product is cut into chunks: by batch, then by block of rows, then by group of panels.
struct Blocking {
    /// Over whole tiles.
    blocks: Split,
    groups: Split,
    batches: Split,
}

impl Size {
    fn blocking(&self, threads: usize) -> Blocking {
        let tiles = self.rows.div_ceil(TILE_ROWS);
        let tile_cycles = (self.depth + 8) * 12;
        let most_rows =
            (knob("AB", 400_000) / (self.depth.max(1) * F32 as usize)).clamp(knob("MINR", 96), knob("MAXR", 256));
        let mut blocks = if self.rows <= knob("ONE", 256) { 1 } else { self.rows.div_ceil(most_rows) };
        let wanted =
            Split::for_threads(self.batches * tiles * self.panels, tile_cycles, threads).parts.div_ceil(self.batches);
        let sharers = threads.div_ceil(self.batches).min(wanted);
        // Threads share out the larger operand, so that each reads only its part of it.
        if blocks > 1 || self.rows > self.panels * self.width || self.panels < sharers {
            blocks = blocks.next_multiple_of(sharers);
        }
        let blocks = Split::new(tiles, blocks);
        let groups = if threads == 1 { 1 } else { blocks.short * tile_cycles * self.panels / knob("GC", 20_000) };
        let groups = Split::new(self.panels, if groups < self.panels { wanted.div_ceil(blocks.parts) } else { groups });
        let is_whole = blocks.parts * groups.parts == 1;
        let batches = Split::for_threads(self.batches, tiles * self.panels * tile_cycles, threads);
        Blocking { blocks, groups, batches: if is_whole { batches } else { Split::new(self.batches, self.batches) } }
    }
}

struct ProductJob {
    isa: Isa,
    epilogue: Arc<Epilogue>,
    batches: Space,
    rows: Space,
    columns: Axis,
    panels: Axis,
    width: usize,
    layers: Vec<Layer>,
    blocking: Blocking,
    flops: u64,
}

impl Job for ProductJob {
    fn work(&self) -> Work {
        let Blocking { blocks, groups, batches } = self.blocking;
        let chunks = batches.parts * blocks.parts * groups.parts;
        Work { chunks, scratch: self.epilogue.tail.scratch(), flops: self.flops }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        let Blocking { blocks, groups, batches } = self.blocking;
        let tiles = blocks.range(chunk / groups.parts % blocks.parts);
        let rows = tiles.start * TILE_ROWS..self.rows.len().min(tiles.end * TILE_ROWS);
        for batch in batches.range(chunk / groups.parts / blocks.parts) {
            let origin = self.batches.at(operands, batch);
            for panel in groups.range(chunk % groups.parts) {
                let columns = Axis { len: self.width.min(self.columns.len - panel * self.width), ..self.columns };
                let at = origin.advance(&self.panels.strides, panel);
                let next = origin.advance(&self.panels.strides, (panel + 1) % self.panels.len).f32(RIGHT);
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    dispatch!(self.isa, |simd| self.block(simd, &at, rows.clone(), columns.len, next));
                    for (at, len) in self.rows.runs(at, rows.clone()) {
                        self.epilogue.tail.apply(
                            self.isa,
                            &at,
                            [&Axis { len, ..self.rows.inner }, &columns],
                            scratch,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl ProductJob {
    /// Multiplies `rows` by the panel at `at`, while fetching the start of the panel at `next`.
    #[inline(always)]
    unsafe fn block<S: Simd>(&self, simd: S, at: &Pointers, rows: Range<usize>, columns: usize, next: *const f32) {
        let tiles = Split::at_most(rows.len(), TILE_ROWS);
        let ahead_step = (self.width * F32 as usize).div_ceil(tiles.parts).min(64);
        let mut right = at.f32(RIGHT).cast_const();
        for (index, layer) in self.layers.iter().enumerate() {
            let (is_last, end) = (index + 1 == self.layers.len(), right.wrapping_add(layer.depth * self.width));
            let mut panel = Panel {
                runs: &layer.runs,
                right,
                width: self.width,
                columns,
                resumes: index > 0,
                stages: if is_last { &self.epilogue.stages } else { &[] },
                ahead: if is_last { next } else { end }.cast(),
                ahead_step,
            };
            let mut cursor = self.rows.cursor(*at, rows.start);
            let mut pointers = [Pointers::NULL; TILE_ROWS];
            for tile in tiles.ranges() {
                let pointers = &mut pointers[..tile.len()];
                for row in pointers.iter_mut() {
                    *row = cursor.step();
                }
                // SAFETY: the rows, the runs and the panel are those of the layouts that `bind` checked.
                unsafe { tile::multiply(simd, pointers, &panel) };
                panel.ahead = panel.ahead.wrapping_add(ahead_step * layer.depth);
            }
            right = end;
        }
    }
}
