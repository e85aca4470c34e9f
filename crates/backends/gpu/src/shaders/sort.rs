//! Argsort and top-k, as a stable merge sort.
//!
//! The first pass sorts tiles in workgroup memory, and each further pass merges pairs of sorted
//! runs. A top-k keeps only the first k entries of each run, so its merges have little to do.

use schwann_ir::{DType, Dim, Type};
use schwann_plan::View;

use super::rows::RowLanes;
use super::variant::{Scratch, Variant, by_length};
use super::writer::{Writer, raw, wgsl};
use super::{Shader, THREADS, Target, parts};

/// Whether there are kernels that sort elements of this type. They compare bits, and so need no
/// arithmetic on it.
pub fn can_sort(dtype: DType) -> bool {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    matches!(
        dtype,
        F16 | BF16 | F32 | F64 | I8 | I16 | I32 | I64 | Bool | U8 | U16 | U32 | U64
    )
}

struct Sort<'a> {
    target: Target,
    descending: bool,
    output: &'a View,
    x: &'a View,
    rows: Dim,
    len: &'a Dim,
    /// The length of the output's rows.
    kept: &'a Dim,
    /// The 32-bit words of an entry, which is an index with its key.
    words: usize,
    /// The entries of each thread. An odd number spreads the threads over the memory banks.
    items: usize,
}

pub(super) fn variants(
    target: Target,
    descending: bool,
    operands: &[View],
    scratch: Scratch,
) -> Vec<Variant> {
    let output = &operands[0];
    let x = &operands[1];
    let axis = x.rank() - 1;
    // Either way a tile fits the 16 KiB of workgroup memory that every GPU has.
    let (words, items) = if x.dtype.size() > 4 { (4, 3) } else { (2, 7) };
    let sort = Sort {
        target,
        descending,
        output,
        x,
        rows: Dim::product(&x.shape[..axis]),
        len: &x.shape[axis],
        kept: &output.shape[axis],
        words,
        items,
    };
    by_length(
        sort.len,
        sort.tile(),
        || sort.sort_tiles(&Dim::ONE, None),
        || sort.passes(scratch),
    )
}

impl Sort<'_> {
    /// The entries that a workgroup holds.
    fn tile(&self) -> usize {
        THREADS * self.items
    }

    /// The passes for rows of more than one tile.
    fn passes(&self, scratch: Scratch) -> Vec<Shader> {
        let tiles = parts(self.len, self.tile());
        let row_words = &tiles * &self.kept.smaller(&self.tile().into()) * self.words.into();
        // Each merge reads one half, and writes the other.
        let shape = [2_usize.into(), self.rows.clone(), row_words];
        let runs = scratch(&Type::new(DType::U32, shape.to_vec()));
        let mut passes = vec![self.sort_tiles(&tiles, Some(&runs))];

        // The longest row that a shader can count has this many tiles.
        let most_tiles = tiles.as_size().unwrap_or((1 << 31) / self.tile());
        let mut last_level = Dim::ZERO;
        let mut level: usize = 0;
        while 2 << level < most_tiles {
            let pair_tiles: usize = 2 << level;
            // 0 where the runs are a single pair, which the last pass merges.
            let is_needed = (&tiles - &Dim::ONE)
                .floor_div(&pair_tiles.into())
                .smaller(&Dim::ONE);
            let pairs = parts(&tiles, pair_tiles) * is_needed.clone();
            let chunks = parts(self.kept, self.tile()).smaller(&pair_tiles.into());
            passes.push(self.merge(&runs, &level.into(), [&pairs, &chunks], Some(&runs)));
            last_level = last_level + is_needed;
            level += 1;
        }
        let chunks = parts(self.kept, self.tile());
        passes.push(self.merge(&runs, &last_level, [&Dim::ONE, &chunks], None));
        passes
    }

    /// A writer for a pass that puts its entries into `runs`, or else their indices into the output.
    fn writer(&self, runs: Option<&View>) -> Writer {
        let mut writer = Writer::new(self.target, "argsort".into(), runs.unwrap_or(self.output));
        writer.constant("WORDS", self.words);
        writer.constant("ITEMS", self.items);
        writer.size("kept", self.kept);
        if let Some(runs) = runs {
            writer.vector_output(runs, &[1, 1, 1], self.words);
            writer.add(wgsl!("sort_into_runs"));
        } else {
            writer.output(&raw(self.output), &[self.output.rank() - 1, 1]);
            writer.add(wgsl!("sort_into_indices"));
        }
        writer.add(wgsl!("sort"));
        define_merge_path(&mut writer, "path_in_tile", "tile_entry");
        writer
    }

    fn sort_tiles(&self, tiles: &Dim, runs: Option<&View>) -> Shader {
        let mut writer = self.writer(runs);
        // Short rows share a workgroup.
        let lanes = self.len.as_size().map_or(THREADS, |len| {
            len.div_ceil(self.items).next_power_of_two().min(THREADS)
        });
        let lanes = RowLanes {
            threads: THREADS,
            lanes,
            lane_stride: 1,
        };
        lanes.declare(&mut writer);
        writer.size("tiles", tiles);
        self.define_keys(&mut writer);
        lanes.finish(writer, &(&self.rows * tiles), self.len, wgsl!("sort_tiles"))
    }

    /// Defines `bits(row, i)`, an element at the high end of 64 bits, and what gives them an order.
    fn define_keys(&self, writer: &mut Writer) {
        use DType::{BF16, F16, F32, F64, I8, I16, I32, I64};
        let dtype = self.x.dtype;
        writer.reader("x", &raw(self.x), &[self.x.rank() - 1, 1]);
        let bits = match dtype.size() {
            8 => "x(row, i)".into(),
            bytes => format!("vec2(0u, x(row, i) << {}u)", 32 - 8 * bytes),
        };
        writer.add(format!(
            "fn bits(row: u32, i: u32) -> vec2u {{ return {bits}; }}"
        ));
        let infinity = match dtype {
            F16 => 0x7c00_0000,
            BF16 | F32 => 0x7f80_0000,
            F64 => 0x7ff0_0000,
            _ => 0,
        };
        writer.constant("INFINITY_BITS", infinity);
        writer.flag("IS_FLOAT", dtype.is_float());
        writer.flag("IS_SIGNED", matches!(dtype, I8 | I16 | I32 | I64));
        writer.flag("DESCENDING", self.descending);
    }

    /// The pass that merges runs of `2^level` tiles. Each row has so many `pairs` of them, and so
    /// many workgroups, its `chunks`, share a pair.
    fn merge(
        &self,
        runs: &View,
        level: &Dim,
        [pairs, chunks]: [&Dim; 2],
        into: Option<&View>,
    ) -> Shader {
        let mut writer = self.writer(into);
        writer.vector_reader("stored", runs, &[1, 1, 1], self.words);
        writer.size("len", self.len);
        writer.uniform_size("level", level);
        writer.uniform_size("pairs", pairs);
        writer.uniform_size("chunks", chunks);
        define_merge_path(&mut writer, "path_in_runs", "run_entry");
        writer.add(wgsl!("sort_merge"));
        writer.finish(THREADS, Dim::product([&self.rows, pairs, chunks]))
    }
}

/// Defines `name`, the search for a merge path through the entries that the function `entry` reads.
fn define_merge_path(writer: &mut Writer, name: &str, entry: &str) {
    let code = wgsl!("sort_merge_path");
    writer.add(code.replace("PATH", name).replace("ENTRY", entry));
}
