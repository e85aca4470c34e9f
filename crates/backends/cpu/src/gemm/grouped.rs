//! The grouped GEMM of a mixture of experts, whose rows are found at run time.
//!
//! A *run* is neighbouring rows of one group. The rows are cut into even parts, and a chunk has
//! some panels of the runs that start in one part. Each run goes to the ordinary GEMM for its
//! length, so a row has the same bits whatever the other rows are.

use std::ops::Range;

use schwann_ir::{DType, EvalError};

use super::Gemm;
use super::blocking::{ChunkRanges, MC};
use super::job::GemmJob;
use crate::gather::resolve_index;
use crate::loop_nest::Pointers;
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// The lengths of runs up to which the GEMM has an algorithm of its own.
const RUN_LENGTHS: [usize; 5] = [1, 3, 16, 48, MC];

/// Computes [`Compute::PackedGroupedMatMul`](schwann_plan::Compute::PackedGroupedMatMul).
#[derive(Debug)]
pub struct GroupedGemm(pub Gemm);

impl Kernel for GroupedGemm {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// Runs differ in length, so the threads need many chunks to stay even.
        const CHUNKS_PER_THREAD: usize = 16;
        let (row_groups, operands) = operands.split_last().expect("it has operands");
        let rows = operands[0].shape[0];
        let groups = operands[1].shape[0];
        assert!(row_groups.dtype == DType::I64 && row_groups.shape[..] == [rows]);
        let mut batched = operands.to_vec();
        batched[0].shape.insert(0, groups);
        batched[0].strides.insert(0, 0);

        let needed = RUN_LENGTHS.iter().take_while(|&&len| len < rows).count() + 1;
        let lengths = RUN_LENGTHS.into_iter().take(needed);
        let gemms = Vec::from_iter(lengths.map(|len| self.0.job(&batched, context, len)));
        let row_parts = Split::new(rows, groups);
        let panel_parts = (CHUNKS_PER_THREAD * context.threads).div_ceil(row_parts.parts);
        Box::new(GroupedJob {
            panel_parts: Split::new(gemms[0].size.panels, panel_parts),
            row_parts,
            rows,
            groups,
            group_operand: operands.len(),
            group_stride: row_groups.strides[0],
            gemms,
        })
    }
}

struct GroupedJob {
    /// From the one for the shortest runs to the one for the longest.
    gemms: Vec<GemmJob>,
    rows: usize,
    groups: usize,
    /// The operand with the group of each row, and the bytes between those.
    group_operand: usize,
    group_stride: isize,
    row_parts: Split,
    panel_parts: Split,
}

impl Job for GroupedJob {
    fn work(&self) -> Work {
        let scratch = self.gemms.iter().map(|gemm| gemm.work().scratch);
        Work {
            chunks: self.row_parts.parts * self.panel_parts.parts,
            scratch: scratch.max().unwrap_or(0),
            flops: self.gemms[0].flops / self.groups as u64,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let group_of = |row: usize| {
            let at =
                operands.0[self.group_operand].wrapping_offset(row as isize * self.group_stride);
            // SAFETY: only rows that exist are asked for.
            unsafe { at.cast::<i64>().read_unaligned() }
        };
        let panels = self.panel_parts.range(chunk % self.panel_parts.parts);
        for start in self.row_parts.range(chunk / self.panel_parts.parts) {
            let group = group_of(start);
            if start > 0 && group_of(start - 1) == group {
                continue;
            }
            let end = (start..self.rows).find(|&row| group_of(row) != group);
            let rows = start..end.unwrap_or(self.rows);
            let group = resolve_index(group, self.groups)?;
            // SAFETY: no other chunk has these panels of the run, and the scratch suits each GEMM.
            unsafe { self.multiply(group, rows, panels.clone(), operands, scratch)? };
        }
        Ok(())
    }
}

impl GroupedJob {
    /// # Safety
    /// As for [`Job::run`], with a part of the output that only this call has.
    unsafe fn multiply(
        &self,
        group: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        for part in Split::at_most(rows.len(), MC).ranges() {
            let gemm = self.gemms.iter().find(|gemm| gemm.size.m >= part.len());
            let ranges = ChunkRanges {
                batches: group..group + 1,
                rows: rows.start + part.start..rows.start + part.end,
                panels: panels.clone(),
            };
            let gemm = gemm.expect("the last takes any number of rows");
            // SAFETY: the caller vouches for the ranges, and the GEMM is for so many rows.
            unsafe { gemm.run_chunk(ranges, operands, scratch, false)? };
        }
        Ok(())
    }
}
