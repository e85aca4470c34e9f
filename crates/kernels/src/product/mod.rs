//! Matrix products, and with them convolutions: a convolution is a product whose left operand is a strided view of
//! overlapping windows.
//!
//! A layer of a panel stays in the second cache while a block of rows goes past it, and meanwhile the next one is
//! fetched, so weights stream from memory without a stall.

mod blocking;
mod compression;
mod pairs;
pub(crate) mod tile;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use blocking::{BAND, Blocking, LAYER_DEPTH, Layer, MAX_ROWS, Size};
pub use compression::Compression;
use compression::Expander;
use schwann_ir::EvalError;
use tile::{LEFT, Panel, RowTable, Rows, Stream, TILE_ROWS};

use crate::epilogue::{Divisions, Epilogue, Stage};
use crate::simd::{Dot, Factors, Isa, dispatch};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, F32, Formula, Job, Kernel, Layout, MAX_OPERANDS, Split, Work};

const RIGHT: usize = 2;
/// A layer of the widest panel then takes 24 kB.
const SHALLOW_LAYER: usize = 96;

type Table = RowTable<MAX_ROWS, MAX_OPERANDS>;

/// Multiplies matrices of 32-bit words. The operands are:
///
/// - the output, `[batch.., rows.., columns]`, of `f32` or `i32` with contiguous rows;
/// - the left factor, `[batch.., rows.., depth..]`, with any strides;
/// - the right factor in panels, `[batch.., panels, depth, width]`, each dense. The width is a whole number of
///   vectors, at most [`Target::panel_width`](crate::Target::panel_width); the last panel's spare columns may hold
///   anything;
/// - what a [`Compression`] of the right factor adds;
/// - the operands of the epilogue, in the shape of the output.
#[derive(Debug)]
pub struct Product {
    label: &'static str,
    factors: Factors,
    compression: Option<Compression>,
    epilogue: Divisions,
    unnamed: usize,
}

impl Product {
    /// A product that profiles call `label`, and that applies `epilogue` to its result.
    pub fn new(label: &'static str, factors: Factors, epilogue: &Formula) -> Self {
        Self { label, factors, compression: None, epilogue: Divisions::new(epilogue), unnamed: 0 }
    }

    /// Leaves the first `count` instructions of the epilogue out of its name, since they only finish the product.
    #[must_use]
    pub fn with_unnamed(self, count: usize) -> Self {
        Self { unnamed: count, ..self }
    }

    /// A product whose right factor is compressed.
    pub fn compressed(label: &'static str, compression: Compression, epilogue: &Formula) -> Self {
        Self { compression: Some(compression), ..Self::new(label, compression.factors(), epilogue) }
    }
}

impl Kernel for Product {
    fn name(&self) -> String {
        let suffix = match (self.compression, self.factors) {
            (Some(Compression::Bf16), _) => "_w16",
            (Some(Compression::Codes { bits, .. }), _) => &format!("_w{bits}"),
            (Some(Compression::Pairs { bits, .. }), _) => &format!("_int16_w{bits}"),
            (None, Factors::F32) => "",
            (None, Factors::Bf16) => "_bf16",
            (None, Factors::I16) => "_int16",
            (None, Factors::Bytes | Factors::SignedBytes) => "_int8",
        };
        self.epilogue.name_after(&format!("{}{suffix}", self.label), self.unnamed)
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, left, right, ..] = operands else { panic!("a product has at least three operands") };
        output.assert_word_rows();
        let rights = RIGHT..=RIGHT + self.compression.map_or(0, Compression::extra_operands);
        let (batch_axes, column_axis, target) = (right.rank() - 3, output.rank() - 1, context.isa.target());
        let depth = Space::new((column_axis..left.rank()).map(|axis| Axis::only(operands, LEFT, axis)));
        let columns = Axis::of(operands, column_axis, |operand| operand > *rights.end());
        let width = right.size_from_end(1);
        assert!(left.dtype.size() == 4 && width.is_multiple_of(target.lanes()) && width <= target.panel_width());
        let expander = self.compression.map(|compression| Expander::new(compression, operands, depth.len()));
        if expander.is_some() {
            assert_eq!(width, target.panel_width());
        } else {
            right.assert_word_rows();
            assert_eq!(right.size_from_end(2), depth.len());
            assert!(depth.len() <= 1 || right.stride_from_end(2) == width as isize * F32);
        }

        let mut panels =
            Axis { len: columns.len.div_ceil(width), strides: columns.strides.map(|column| column * width as isize) };
        for operand in rights.clone() {
            assert_eq!(operands[operand].shape[batch_axes], panels.len);
            panels.strides[operand] = operands[operand].strides[batch_axes];
        }
        let batches = Space::of(operands, 0..batch_axes);
        let rows = Space::new(
            (batch_axes..column_axis).map(|axis| Axis::of(operands, axis, |operand| !rights.contains(&operand))),
        );
        let epilogue = self.epilogue.best_for(operands);
        let varying = epilogue.stages.iter().filter_map(|stage| match *stage {
            Stage::Add(operand) | Stage::Mul(operand) if rows.inner.strides[operand] != 0 => Some(operand),
            _ => None,
        });
        let size = Size { batches: batches.len(), rows: rows.len(), panels: panels.len, depth: depth.len(), width };
        let is_contiguous = depth.outer.is_empty() && depth.inner.strides[LEFT] == F32;
        let is_direct =
            is_contiguous && expander.as_ref().is_some_and(|expander| (1..=expander.most_rows()).contains(&size.rows));
        let deepest = match expander {
            Some(_) if is_direct => usize::MAX,
            // What few rows are multiplied by is not worth a trip through the second cache.
            Some(_) if size.rows <= 8 * TILE_ROWS => SHALLOW_LAYER,
            _ => LAYER_DEPTH,
        };
        let blocking = Blocking::new(size, context.threads);
        Box::new(ProductJob {
            isa: context.isa,
            dot: target.dot(self.factors).expect("the plan was made for this target"),
            operands: operands.len(),
            layers: Layer::cover(&depth, deepest, varying.collect()),
            expanded: match &expander {
                Some(expander) if is_direct => expander.row_scratch(size.rows, size.depth),
                Some(expander) => expander.layer_scratch(deepest),
                None => 0,
            },
            weight_bits: self.compression.map_or(32, Compression::bits),
            expander,
            is_direct,
            epilogue,
            is_one_pass: size.batches == 1 && blocking.chunk(0)[1].len() == size.rows,
            blocking,
            flops: 2 * (output.count() as u64).saturating_mul((size.depth * self.factors.per_word()) as u64),
            went_forth: AtomicBool::new(false),
            batches,
            rows,
            columns,
            panels,
            width,
        })
    }
}

struct ProductJob {
    isa: Isa,
    dot: Dot,
    epilogue: Epilogue,
    operands: usize,
    batches: Space,
    rows: Space,
    columns: Axis,
    panels: Axis,
    width: usize,
    layers: Vec<Layer>,
    /// In each entry of a panel.
    weight_bits: usize,
    expander: Option<Expander>,
    /// Whether the expander multiplies the few rows itself, which leaves only the stages to the tile.
    is_direct: bool,
    /// The bytes of scratch for an expanded layer, or for those rows.
    expanded: usize,
    blocking: Blocking,
    /// Whether each chunk has all rows, so that each panel is read once.
    is_one_pass: bool,
    went_forth: AtomicBool,
    flops: u64,
}

impl Job for ProductJob {
    fn work(&self) -> Work {
        let scratch = size_of::<Table>() + self.expanded + self.epilogue.tail.scratch();
        Work { chunks: self.blocking.chunks(), scratch, flops: self.flops }
    }

    fn streamed(&self, chunks: Range<usize>) -> Option<(usize, Range<usize>)> {
        let ([.., first], [.., last]) =
            (self.blocking.chunk(chunks.clone().next()?), self.blocking.chunk(chunks.end - 1));
        let stride = usize::try_from(self.panels.strides[RIGHT]).ok()?;
        self.is_one_pass.then(|| (RIGHT, first.start * stride..last.end * stride))
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the chunk, and nothing is taken from the scratch.
        unsafe { self.compute(chunk, operands, scratch, false) }
    }

    unsafe fn resume(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        // SAFETY: if all chunks have the same rows, the earlier one has left these.
        unsafe { self.compute(chunk, operands, scratch, self.is_one_pass) }
    }
}

impl ProductJob {
    /// [`Job::run`]. If it `has_rows`, the scratch already holds their table, and their prepared form if they need one.
    unsafe fn compute(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
        has_rows: bool,
    ) -> Result<(), EvalError> {
        let [batches, rows, panels] = self.blocking.chunk(chunk);
        // SAFETY: the scratch is aligned, initialized and this call's own, and begins with room for a table.
        let (table, expanded) = unsafe { (&mut *scratch.cast::<Table>(), scratch.add(size_of::<Table>())) };
        let scratch = expanded.wrapping_add(self.expanded);
        if !has_rows {
            dispatch!(self.isa, |_simd| table.fill(&self.rows, rows.clone(), self.operands));
        }

        // A recurrent cell multiplies one row by the same weights again and again. Going through them back and forth
        // finds the latest still in the cache, even if they do not all fit.
        let goes_back = rows.len() == 1
            && !self.is_direct
            && self.blocking.chunks() == 1
            && self.went_forth.fetch_not(Ordering::Relaxed);

        for batch in batches {
            let origin = self.batches.at(operands, batch);
            let prepared = self.expander.as_ref().filter(|_| self.is_direct).map(|expander| {
                let (rows, depth) = (table.rows(&origin, rows.len()), self.layers[0].span.end);
                // SAFETY: the one layer spans the rows, which are contiguous.
                unsafe {
                    if !has_rows {
                        dispatch!(self.isa, |_simd| expander.prepare(rows, depth, expanded));
                    }
                    expander.prepared(rows, depth, expanded)
                }
            });
            // What the next chunk, which this thread is likely to take, begins with.
            let sequel = match self.panels.len - panels.end {
                0 => self.batches.at(operands, batch + usize::from(rows.end == self.rows.len())),
                _ => origin.advance(&self.panels.strides, panels.end),
            };
            let mirrored =
                |(panel, layer)| (if goes_back { panels.start + panels.end - 1 - panel } else { panel }, layer);
            let mut passes = self.passes(panels.clone()).map(mirrored).peekable();
            while let Some((panel, layer)) = passes.next() {
                let weights = |panel, layer| self.start_of(&origin.advance(&self.panels.strides, panel), layer);
                let next = passes.peek().map_or(sequel.0[RIGHT], |&(panel, layer)| weights(panel, layer));
                let at = origin.advance(&self.panels.strides, panel);
                let columns = Axis { len: self.width.min(self.columns.len - panel * self.width), ..self.columns };
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    let mut right = weights(panel, layer);
                    let block = table.rows(&at, rows.len());
                    match (&self.expander, prepared) {
                        (Some(expander), Some(left)) => {
                            dispatch!(self.isa, |simd| expander.multiply(
                                simd,
                                self.dot,
                                left,
                                block,
                                &at,
                                columns.len
                            ));
                        }
                        (Some(expander), None) => {
                            let (span, scratch) = (layer.span.clone(), expanded.cast());
                            right = dispatch!(self.isa, |simd| expander.expand(simd, &at, span, scratch)).cast();
                        }
                        (None, _) => {}
                    }
                    self.multiply(block, layer, [right, next], columns.len);
                    if layer.is_last && !self.epilogue.tail.is_empty() {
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
        }
        Ok(())
    }

    /// Each layer of each panel. Within a band the layers are outermost, so that the left rows are read once.
    fn passes(&self, panels: Range<usize>) -> impl Iterator<Item = (usize, &Layer)> {
        Split::at_most(panels.len(), BAND / self.width).ranges().flat_map(move |band| {
            let band = panels.start + band.start..panels.start + band.end;
            self.layers.iter().flat_map(move |layer| band.clone().map(move |panel| (panel, layer)))
        })
    }

    /// Where `layer` is stored, in the panel at `at`.
    fn start_of(&self, at: &Pointers, layer: &Layer) -> *mut u8 {
        at.0[RIGHT].wrapping_add(layer.span.start * self.width * self.weight_bits / 8)
    }

    /// Multiplies `rows` by a layer of a panel at `right`, while fetching the one at `next`.
    unsafe fn multiply(&self, rows: Rows, layer: &Layer, [right, next]: [*mut u8; 2], columns: usize) {
        let panel = Panel {
            dot: self.dot,
            runs: if self.is_direct { &[] } else { &layer.runs },
            right: right.cast(),
            width: self.width,
            columns,
            resumes: self.is_direct || layer.span.start > 0,
            stages: if layer.is_last { &self.epilogue.stages } else { &[] },
            fetched: &layer.fetched,
            fetched_len: columns,
        };
        // The pace that finishes the next layer with the last tile. One tile alone leaves half to the hardware.
        let step = (self.width * self.weight_bits / 8).div_ceil(rows.count.div_ceil(TILE_ROWS).max(2));
        // SAFETY: the rows, the runs and the panel are those of the layouts that `bind` checked, as it did `dot`.
        dispatch!(self.isa, |simd| unsafe { tile::multiply(simd, rows, &panel, Stream { next, step }) });
    }
}
