//! Matrix products, and with them convolutions: a convolution is a product whose left operand is a
//! strided view of overlapping windows.
//!
//! A layer of a panel stays in the second cache while a block of rows goes past it, and meanwhile
//! the next one is fetched, so weights stream from memory without a stall.

mod blocking;
mod compression;
mod pairs;
pub(crate) mod tile;
mod unpacked;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use blocking::{BAND, Blocking, LAYER_DEPTH, Layer, MAX_ROWS, Size};
pub use compression::Compression;
use compression::Expander;
use schwann_ir::EvalError;
use tile::{LEFT, Panel, RowTable, Rows, Stream, TILE_ROWS};
use unpacked::Unpacked;

use crate::epilogue::{Divisions, Epilogue, Stage};
use crate::simd::{Dot, Factors, Isa, dispatch, unless_subnormal, with_subnormals_flushed};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, F32, Formula, Job, Kernel, Layout, MAX_OPERANDS, Split, Work};

const RIGHT: usize = 2;
/// A layer of the widest panel then takes 24 kB.
const SHALLOW_LAYER: usize = 96;
const STREAMED_ROWS: usize = 32;
/// Narrow panels go in groups at least this wide, which share a pass over the left rows.
const GROUP_COLUMNS: usize = 64;
/// The same for a factor that is read along its rows, where a short stretch of each would waste the
/// prefetchers.
const STREAMED_COLUMNS: usize = 2048;

type Table = RowTable<MAX_ROWS, MAX_OPERANDS>;

/// Multiplies matrices of 32-bit words. The operands are:
///
/// - the output, `[batch.., rows.., columns]`, of `f32` or `i32` with contiguous rows;
/// - the left factor, `[batch.., rows.., depth..]`, with any strides;
/// - the right factor in panels, `[batch.., panels, depth, width]`, each dense. The width is a
///   whole number of vectors, at most [`Target::panel_width`](crate::Target::panel_width); the last
///   panel's spare columns may hold anything. Or, for [`Product::packing`], as
///   `[batch.., depth, columns]` with any strides;
/// - what a [`Compression`] of the right factor adds;
/// - the operands of the epilogue, in the shape of the output.
///
/// Subnormal floats may count as zero in the sums, but not in the epilogue.
#[derive(Debug)]
pub struct Product {
    label: &'static str,
    factors: Factors,
    compression: Option<Compression>,
    packs_right: bool,
    epilogue: Divisions,
    unnamed: usize,
}

impl Product {
    /// A product that profiles call `label`, and that applies `epilogue` to its result.
    pub fn new(label: &'static str, factors: Factors, epilogue: &Formula) -> Self {
        Self {
            label,
            factors,
            compression: None,
            packs_right: false,
            epilogue: Divisions::new(epilogue),
            unnamed: 0,
        }
    }

    /// Leaves the first `count` instructions of the epilogue out of its name, since they only
    /// finish the product.
    #[must_use]
    pub fn with_unnamed(self, count: usize) -> Self {
        Self {
            unnamed: count,
            ..self
        }
    }

    /// A product of `f32` that packs its right factor itself.
    pub fn packing(label: &'static str, epilogue: &Formula) -> Self {
        Self {
            packs_right: true,
            ..Self::new(label, Factors::F32, epilogue)
        }
    }

    /// A product whose right factor is compressed.
    pub fn compressed(label: &'static str, compression: Compression, epilogue: &Formula) -> Self {
        Self {
            compression: Some(compression),
            ..Self::new(label, compression.factors(), epilogue)
        }
    }
}

impl Kernel for Product {
    fn name(&self) -> String {
        let suffix = match (self.compression, self.factors) {
            (Some(Compression::Bf16 | Compression::F16), _) => "_w16",
            (Some(Compression::Codes { bits, .. }), _) => &format!("_w{bits}"),
            (Some(Compression::Pairs { bits, .. }), _) => &format!("_int16_w{bits}"),
            (None, Factors::F32) => "",
            (None, Factors::Bf16) => "_bf16",
            (None, Factors::I16) => "_int16",
            (None, Factors::Bytes | Factors::SignedBytes) => "_int8",
        };
        self.epilogue
            .name_after(&format!("{}{suffix}", self.label), self.unnamed)
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, left, right, ..] = operands else {
            panic!("a product has at least three operands")
        };
        output.assert_word_rows();
        let rights = RIGHT..=RIGHT + self.compression.map_or(0, Compression::extra_operands);
        let unpacked = self.packs_right.then(|| Unpacked::new(right));
        let batch_axes = right.rank() - if self.packs_right { 2 } else { 3 };
        let column_axis = output.rank() - 1;
        let target = context.isa.target();
        let depth =
            Space::new((column_axis..left.rank()).map(|axis| Axis::only(operands, LEFT, axis)));
        let columns = Axis::of(operands, column_axis, |operand| operand > *rights.end());
        let width = if self.packs_right {
            target.panel_width()
        } else {
            right.size_from_end(1)
        };
        assert!(
            left.dtype.size() == 4
                && width.is_multiple_of(target.lanes())
                && width <= target.panel_width()
        );
        let expander = self
            .compression
            .map(|compression| Expander::new(compression, operands, depth.len()));
        if expander.is_some() {
            assert_eq!(width, target.panel_width());
        } else if self.packs_right {
            assert_eq!(right.shape[batch_axes..], [depth.len(), columns.len]);
        } else {
            right.assert_word_rows();
            assert_eq!(right.size_from_end(2), depth.len());
            assert!(depth.len() <= 1 || right.stride_from_end(2) == width as isize * F32);
        }

        let mut panels = Axis {
            len: columns.len.div_ceil(width),
            strides: columns.strides.map(|column| column * width as isize),
        };
        if let Some(unpacked) = unpacked {
            panels.strides[RIGHT] = unpacked.column * width as isize;
        } else {
            for operand in rights.clone() {
                assert_eq!(operands[operand].shape[batch_axes], panels.len);
                panels.strides[operand] = operands[operand].strides[batch_axes];
            }
        }
        let batches = Space::of(operands, 0..batch_axes);
        let rows = Space::new(
            (batch_axes..column_axis)
                .map(|axis| Axis::of(operands, axis, |operand| !rights.contains(&operand))),
        );
        let epilogue = self.epilogue.best_for(operands);
        let varying = epilogue.stages.iter().filter_map(|stage| match *stage {
            Stage::Add(operand) | Stage::Mul(operand) if rows.inner.strides[operand] != 0 => {
                Some(operand)
            }
            _ => None,
        });
        let size = Size {
            batches: batches.len(),
            rows: rows.len(),
            panels: panels.len,
            depth: depth.len(),
            width,
        };
        let is_contiguous = depth.outer.is_empty() && depth.inner.strides[LEFT] == F32;
        let is_direct = is_contiguous
            && match (&expander, unpacked) {
                (Some(expander), _) => (1..=expander.most_rows()).contains(&size.rows),
                (None, Some(unpacked)) => unpacked.lies_along_rows() && size.rows <= TILE_ROWS,
                (None, None) => false,
            };
        let deepest = match expander {
            _ if is_direct => usize::MAX,
            // What few rows are multiplied by is not worth a trip through the second cache.
            Some(_) if size.rows <= 8 * TILE_ROWS => SHALLOW_LAYER,
            // Few rows of the factor at a time, so that the hardware can prefetch along each.
            None if unpacked.is_some_and(|right| !right.lies_along_depth())
                && size.rows <= 8 * TILE_ROWS =>
            {
                STREAMED_ROWS
            }
            _ => LAYER_DEPTH,
        };
        let group_columns = if unpacked.is_some_and(Unpacked::lies_along_rows) {
            STREAMED_COLUMNS
        } else {
            GROUP_COLUMNS
        };
        let blocking = Blocking::new(size, group_columns, context.threads);
        Box::new(ProductJob {
            isa: context.isa,
            dot: target
                .dot(self.factors)
                .expect("the plan was made for this target"),
            operands: operands.len(),
            layers: Layer::cover(&depth, deepest, varying.collect()),
            expanded: match &expander {
                Some(expander) if is_direct => expander.row_scratch(size.rows, size.depth),
                Some(expander) => expander.layer_scratch(deepest),
                None if self.packs_right && !is_direct => deepest * width * F32 as usize,
                None => 0,
            },
            weight_bits: self.compression.map_or(32, Compression::bits),
            expander,
            unpacked,
            is_direct,
            epilogue,
            is_one_pass: size.batches == 1 && blocking.chunk(0)[1].len() == size.rows,
            blocking,
            flops: 2
                * (output.count() as u64)
                    .saturating_mul((size.depth * self.factors.per_word()) as u64),
            went_forth: AtomicBool::new(false),
            has_met_subnormals: AtomicBool::new(false),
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
    unpacked: Option<Unpacked>,
    /// Whether the few rows are multiplied as the right factor is read, which leaves only the
    /// stages to the tile.
    is_direct: bool,
    /// The bytes of scratch for an expanded or packed layer, or for those rows.
    expanded: usize,
    blocking: Blocking,
    /// Whether each chunk has all rows, so that each panel is read once.
    is_one_pass: bool,
    went_forth: AtomicBool,
    /// Whether any chunk has, so that the next ones probably will. It changes no result.
    has_met_subnormals: AtomicBool,
    flops: u64,
}

impl Job for ProductJob {
    fn work(&self) -> Work {
        let scratch = size_of::<Table>() + self.expanded + self.epilogue.tail.scratch();
        Work {
            chunks: self.blocking.chunks(),
            scratch,
            flops: self.flops,
        }
    }

    fn streamed(&self, chunks: Range<usize>) -> Option<(usize, Range<usize>)> {
        let [.., first] = self.blocking.chunk(chunks.clone().next()?);
        let [.., last] = self.blocking.chunk(chunks.end - 1);
        let stride = usize::try_from(self.panels.strides[RIGHT]).ok()?;
        let is_in_order = self.unpacked.is_none_or(Unpacked::lies_along_depth);
        (self.is_one_pass && is_in_order).then(|| (RIGHT, first.start * stride..last.end * stride))
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the chunk, and nothing is taken from the scratch.
        unsafe { self.chunk(chunk, operands, scratch, false) }
    }

    unsafe fn resume(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: if all chunks have the same rows, the earlier one has left these.
        unsafe { self.chunk(chunk, operands, scratch, self.is_one_pass) }
    }
}

impl ProductJob {
    /// [`Job::run`]. If it `has_rows`, the scratch already holds their table, and their prepared
    /// form if they need one.
    ///
    /// Flushing subnormals in the sums alone takes a second pass for the stages. So a chunk is
    /// first tried in one pass.
    unsafe fn chunk(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
        has_rows: bool,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the chunk. No input is overwritten, so it may be computed
        // twice.
        let compute =
            |flushes| unsafe { self.compute(chunk, operands, scratch, has_rows, flushes) };
        if self.dot != Dot::Floats {
            return compute(false);
        }
        if !self.has_met_subnormals.load(Ordering::Relaxed) {
            if let Some(outcome) = unless_subnormal(|| compute(false)) {
                return outcome;
            }
            self.has_met_subnormals.store(true, Ordering::Relaxed);
        }
        compute(true)
    }

    /// [`Self::chunk`], in the thread's own mode unless it `flushes` the subnormals in its sums.
    unsafe fn compute(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
        has_rows: bool,
        flushes: bool,
    ) -> Result<(), EvalError> {
        let [batches, rows, panels] = self.blocking.chunk(chunk);
        // SAFETY: the scratch is aligned, initialized and this call's own, and begins with room for
        // a table.
        let (table, expanded) = unsafe {
            (
                &mut *scratch.cast::<Table>(),
                scratch.add(size_of::<Table>()),
            )
        };
        let scratch = expanded.wrapping_add(self.expanded);
        if !has_rows {
            dispatch!(self.isa, |_simd| table.fill(
                &self.rows,
                rows.clone(),
                self.operands
            ));
        }

        // A recurrent cell multiplies one row by the same weights again and again. Going through
        // them back and forth finds the latest still in the cache, even if they do not all fit.
        let goes_back = rows.len() == 1
            && !self.is_direct
            && self.blocking.chunks() == 1
            && self.went_forth.fetch_not(Ordering::Relaxed);

        for batch in batches {
            let origin = self.batches.at(operands, batch);
            let prepared = self
                .expander
                .as_ref()
                .filter(|_| self.is_direct)
                .map(|expander| {
                    let rows = table.rows(&origin, rows.len());
                    let depth = self.layers[0].span.end;
                    // SAFETY: the one layer spans the rows, which are contiguous.
                    unsafe {
                        if !has_rows {
                            dispatch!(self.isa, |_simd| expander.prepare(rows, depth, expanded));
                        }
                        expander.prepared(rows, depth, expanded)
                    }
                });
            if let Some(unpacked) = self.unpacked.filter(|_| self.is_direct) {
                let at = origin.advance(&self.panels.strides, panels.start);
                let block = table.rows(&at, rows.len());
                let depth = self.layers[0].span.end;
                let columns =
                    self.columns.len.min(panels.end * self.width) - panels.start * self.width;
                // SAFETY: the one layer spans the rows, which are contiguous, and no other chunk
                // has these columns.
                let add_up = || unsafe {
                    dispatch!(self.isa, |simd| unpacked
                        .multiply(simd, block, &at, depth, columns))
                };
                if flushes {
                    with_subnormals_flushed(add_up)
                } else {
                    add_up()
                }
            }
            // What the next chunk, which this thread is likely to take, begins with.
            let sequel = match self.panels.len - panels.end {
                0 => self
                    .batches
                    .at(operands, batch + usize::from(rows.end == self.rows.len())),
                _ => origin.advance(&self.panels.strides, panels.end),
            };
            let mirrored = |(panel, layer)| {
                (
                    if goes_back {
                        panels.start + panels.end - 1 - panel
                    } else {
                        panel
                    },
                    layer,
                )
            };
            let mut passes = self.passes(panels.clone()).map(mirrored).peekable();
            while let Some((panel, layer)) = passes.next() {
                let weights = |panel, layer| {
                    self.start_of(&origin.advance(&self.panels.strides, panel), layer)
                };
                let next = passes
                    .peek()
                    .map_or(sequel.0[RIGHT], |&(panel, layer)| weights(panel, layer));
                let at = origin.advance(&self.panels.strides, panel);
                let columns = Axis {
                    len: self.width.min(self.columns.len - panel * self.width),
                    ..self.columns
                };
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    let block = table.rows(&at, rows.len());
                    let stages = if layer.is_last {
                        &self.epilogue.stages[..]
                    } else {
                        &[]
                    };
                    let add_up = |stages: &[Stage]| {
                        if let Some((expander, left)) = self.expander.as_ref().zip(prepared) {
                            dispatch!(self.isa, |simd| expander.multiply(
                                simd,
                                self.dot,
                                left,
                                block,
                                &at,
                                columns.len
                            ));
                        }
                        if self.is_direct {
                            self.apply_stages(block, stages, columns.len);
                        } else {
                            let right = self.packed_layer(&at, layer, columns.len, expanded);
                            self.multiply(block, layer, stages, [right, next], columns.len);
                        }
                    };
                    if flushes {
                        with_subnormals_flushed(|| add_up(&[]));
                        self.apply_stages(block, stages, columns.len);
                    } else {
                        add_up(stages);
                    }
                    if layer.is_last && !self.epilogue.tail.is_empty() {
                        for (at, len) in self.rows.runs(at, rows.clone()) {
                            self.epilogue.tail.apply(
                                self.isa,
                                &at,
                                [
                                    &Axis {
                                        len,
                                        ..self.rows.inner
                                    },
                                    &columns,
                                ],
                                scratch,
                            )?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Each layer of each panel. Within a band the layers are outermost, so that the left rows are
    /// read once.
    fn passes(&self, panels: Range<usize>) -> impl Iterator<Item = (usize, &Layer)> {
        Split::at_most(panels.len(), BAND / self.width)
            .ranges()
            .flat_map(move |band| {
                let band = panels.start + band.start..panels.start + band.end;
                self.layers
                    .iter()
                    .flat_map(move |layer| band.clone().map(move |panel| (panel, layer)))
            })
    }

    /// Where `layer` is stored, in the panel at `at`.
    fn start_of(&self, at: &Pointers, layer: &Layer) -> *mut u8 {
        match self.unpacked {
            Some(unpacked) => {
                at.0[RIGHT].wrapping_offset(layer.span.start as isize * unpacked.depth)
            }
            None => at.0[RIGHT].wrapping_add(layer.span.start * self.width * self.weight_bits / 8),
        }
    }

    /// `layer` of the panel at `at` in the form that the tile reads, which may have to be made in
    /// `scratch`.
    unsafe fn packed_layer(
        &self,
        at: &Pointers,
        layer: &Layer,
        columns: usize,
        scratch: *mut u8,
    ) -> *mut u8 {
        let span = layer.span.clone();
        // SAFETY: the panel has the layer and these columns, and `bind` made the scratch large
        // enough for them.
        unsafe {
            if let Some(expander) = &self.expander {
                dispatch!(self.isa, |simd| expander.expand(
                    simd,
                    at,
                    span,
                    scratch.cast()
                ))
                .cast()
            } else if let Some(unpacked) = self.unpacked {
                unpacked.pack(self.isa, scratch, self.width, at.0[RIGHT], span, columns);
                scratch
            } else {
                self.start_of(at, layer)
            }
        }
    }

    /// Multiplies `rows` by a layer of a panel at `right` and applies `stages`, while fetching the
    /// layer at `next`.
    unsafe fn multiply(
        &self,
        rows: Rows,
        layer: &Layer,
        stages: &[Stage],
        [right, next]: [*mut u8; 2],
        columns: usize,
    ) {
        let panel = Panel {
            dot: self.dot,
            runs: &layer.runs,
            right: right.cast(),
            width: self.width,
            columns,
            resumes: layer.span.start > 0,
            stages,
            fetched: &layer.fetched,
            fetched_len: columns,
        };
        // The pace that finishes the next layer with the last tile. One tile alone leaves half to
        // the hardware.
        let step =
            (self.width * self.weight_bits / 8).div_ceil(rows.count.div_ceil(TILE_ROWS).max(2));
        let is_in_order = self.unpacked.is_none_or(Unpacked::lies_along_depth);
        let stream = if is_in_order {
            Stream { next, step }
        } else {
            Stream::IDLE
        };
        // SAFETY: the rows, the runs and the panel are those of the layouts that `bind` checked, as
        // it did `dot`.
        unsafe { self.tiles(rows, &panel, stream) };
    }

    /// Applies `stages` to the finished sums in the output.
    unsafe fn apply_stages(&self, rows: Rows, stages: &[Stage], columns: usize) {
        if stages.is_empty() {
            return;
        }
        let panel = Panel {
            dot: self.dot,
            runs: &[],
            right: std::ptr::null(),
            width: self.width,
            columns,
            resumes: true,
            stages,
            fetched: &[],
            fetched_len: 0,
        };
        // SAFETY: the rows are those of the layouts that `bind` checked, and without runs no factor
        // is read.
        unsafe { self.tiles(rows, &panel, Stream::IDLE) };
    }

    /// The one instance of [`tile::multiply`] for products, since its code is large.
    unsafe fn tiles(&self, rows: Rows, panel: &Panel, stream: Stream) {
        // SAFETY: the caller vouches for the same.
        dispatch!(self.isa, |simd| unsafe {
            tile::multiply(simd, rows, panel, stream)
        });
    }
}
