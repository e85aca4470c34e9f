//! Matrix products and convolutions: in tiles, on tensor cores, as vectors, or one sum for each
//! thread.

use schwann_ir::{DType, Dim};
use schwann_plan::{Contraction, Format, View};

use super::elements::{register, rounded};
use super::rows::{Teams, team_total};
use super::writer::{Program, Writer, wgsl};
use super::{for_each, parts};
use crate::adapter::TensorCores;

/// Of the square that a workgroup computes.
const SIDE: usize = 64;
/// Up to this many rows, a tile would be mostly empty and each goes through the weights by itself.
const FEW_ROWS: usize = 8;
const FEW_COLUMNS: usize = 4;

/// A matmul, or a convolution as one, with its operands.
pub(super) struct Gemm<'a> {
    /// What profiles call it.
    label: &'static str,
    contraction: &'a Contraction,
    operands: &'a [View],
    /// How many of the output's axes are batches, rows and columns.
    axes: [usize; 3],
    batches: Dim,
    rows: Dim,
    columns: Dim,
    depth: Dim,
    /// The bits of each code, if the right factor is made of those.
    code_bits: Option<usize>,
}

/// Defines `decoded(row, k)` and its parts, for the operands of a dequantization.
pub(super) fn codes(writer: &mut Writer, bits: usize, operands: &[View]) {
    let rows = operands[1].rank() - 1;
    let bytes = operands[0].shape[operands[0].rank() - 1].as_size();
    writer.reader("codes", &operands[0], &[rows, 1, 1]);
    writer.reader("scales", &operands[1], &[rows, 1]);
    writer.reader("zeros", &operands[2], &[rows, 1]);
    writer.constant("BITS", bits);
    writer.constant("BLOCK", bytes.expect("a block has a fixed size") * 8 / bits);
    writer.add(wgsl!("codes"));
}

impl<'a> Gemm<'a> {
    pub fn new(
        label: &'static str,
        contraction: &'a Contraction,
        batch_axes: usize,
        operands: &'a [View],
    ) -> Self {
        let shape = &operands[0].shape;
        let last = operands[0].rank() - 1;
        Self {
            label,
            contraction,
            operands,
            axes: [batch_axes, last - batch_axes, 1],
            batches: Dim::product(&shape[..batch_axes]),
            rows: Dim::product(&shape[batch_axes..last]),
            columns: shape[last].clone(),
            depth: Dim::product(&operands[1].shape[last..]),
            code_bits: contraction.weight_bits.filter(|&bits| bits < 16),
        }
    }

    /// The ways to compute it. The first suits few rows, if there are two.
    pub fn programs(&self, tensor_cores: Option<TensorCores>) -> Vec<Program> {
        if self
            .columns
            .as_size()
            .is_some_and(|columns| columns <= FEW_COLUMNS)
        {
            return vec![self.direct()];
        }
        let rows = self.rows.as_size();
        let mut programs = Vec::new();
        if rows.is_none_or(|rows| rows <= FEW_ROWS)
            && let Some(words) = self.words()
        {
            programs.push(self.vector(&words));
        }
        if programs.is_empty() || rows.is_none() {
            programs.push(match tensor_cores {
                Some(cores) if self.contraction.format == Format::Fp16 => {
                    self.cooperative_tiles(cores)
                }
                _ => self.plain_tiles(),
            });
        }
        programs
    }

    /// With the sizes, `left`, `right`, `finish` and `put`. The factors are `rounded` to a type, if
    /// one is given.
    fn writer(&self, name: String, rounding: Option<DType>) -> Writer {
        let [output, left, right] = [0, 1, 2].map(|operand| &self.operands[operand]);
        let [batch_axes, row_axes, _] = self.axes;
        let mut writer = Writer::new(name, output);
        let sum = if left.dtype.is_float() {
            DType::F32
        } else {
            DType::I32
        };
        let sizes = [
            ("batches", &self.batches),
            ("rows", &self.rows),
            ("columns", &self.columns),
            ("depth", &self.depth),
        ];
        for (name, size) in sizes.iter() {
            writer.size(name, size);
        }
        writer.products = Dim::product(sizes.map(|(_, size)| size));
        writer.add(format!("alias Sum = {};", register(sum)));
        writer.output(output, &self.axes);
        writer.formula(
            "finish",
            &self.contraction.epilogue,
            self.operands,
            Some(sum),
            |_| self.axes.into(),
        );

        writer.reader(
            "stored_left",
            left,
            &[batch_axes, row_axes, left.rank() - batch_axes - row_axes],
        );
        let stored_right = match self.code_bits {
            Some(bits) => {
                codes(&mut writer, bits, &self.operands[2..]);
                "decoded(i, k)"
            }
            None => {
                writer.reader(
                    "stored_right",
                    right,
                    &[batch_axes, 1, right.rank() - batch_axes - 1],
                );
                "stored_right(batch, i, k)"
            }
        };
        for (name, stored, dtype) in [
            ("left", "stored_left(batch, i, k)", left.dtype),
            ("right", stored_right, right.dtype),
        ] {
            let value = rounding
                .filter(|&narrow| narrow != dtype)
                .map_or(format!("Sum({stored})"), |narrow| rounded(stored, narrow));
            writer.add(format!(
                "fn {name}(batch: u32, i: u32, k: u32) -> Sum {{ return {value}; }}"
            ));
        }
        writer
    }

    /// For a kernel that rounds as the format says, and then multiplies in 32 bits.
    fn plain_writer(&self) -> Writer {
        let rounding = match self.contraction.format {
            // Rounding gains nothing here, and could overflow.
            Format::Fp16 if self.contraction.keeps_range => None,
            Format::Fp16 => Some(DType::F16),
            Format::Bf16 => Some(DType::BF16),
            _ => None,
        };
        self.writer(
            self.contraction
                .name_as(self.label, self.contraction.format.name()),
            rounding,
        )
    }

    fn direct(&self) -> Program {
        for_each(
            self.plain_writer(),
            &Dim::product(&self.operands[0].shape),
            wgsl!("direct"),
        )
    }

    fn plain_tiles(&self) -> Program {
        self.tiles(
            self.plain_writer(),
            16,
            wgsl!("plain_tiles"),
            SIDE * SIDE / 32,
        )
    }

    fn cooperative_tiles(
        &self,
        TensorCores {
            fragment,
            largest_subgroup,
        }: TensorCores,
    ) -> Program {
        let mut writer = self.writer(self.contraction.name_as(self.label, "fp16_tensor"), None);
        writer.is_cooperative = true;
        writer.constant("FRAGMENT", fragment);
        writer.flag("KEEPS_RANGE", self.contraction.keeps_range);
        for (name, element, role) in [
            ("Left", "f16", "A"),
            ("Right", "f16", "B"),
            ("Sums", "f32", "C"),
        ] {
            writer.add(format!(
                "alias {name} = coop_mat{fragment}x{fragment}<{element}, {role}>;"
            ));
        }
        // Spelled out, so that each stays in registers.
        let starts = || (0..SIDE / 2).step_by(fragment);
        let for_each_sum = |line: &dyn Fn(usize, usize) -> String| -> String {
            starts()
                .flat_map(|row| starts().map(move |column| line(row, column) + "\n"))
                .collect()
        };
        let loads = starts().map(|start| {
            format!(
                "let left{start} = coopLoadT<Left>(&left_slab[(own.x + {start}u) * PITCH + k], PITCH);\n\
                 let right{start} = coopLoad<Right>(&right_slab[(own.y + {start}u) * PITCH + k], PITCH);\n"
            )
        });
        let products = for_each_sum(&|i, j| {
            format!("sums{i}_{j} = coopMultiplyAdd(left{i}, right{j}, sums{i}_{j});")
        });
        let store = |i, j| {
            format!("coopStoreT(sums{i}_{j}, &square[(own.x + {i}u) * SIDE + own.y + {j}u], SIDE);")
        };
        let kernel = wgsl!("cooperative_tiles")
            .replace(
                "DECLARE_SUMS",
                &for_each_sum(&|i, j| format!("var sums{i}_{j} = Sums();")),
            )
            .replace("ADD_PRODUCTS", &(loads.collect::<String>() + &products))
            .replace("STORE_SUMS", &for_each_sum(&store));
        self.tiles(writer, 32, &kernel, 4 * largest_subgroup)
    }

    fn tiles(&self, mut writer: Writer, slab: usize, kernel: &str, threads: usize) -> Program {
        let lies_along_depth = |factor: &View| factor.strides[factor.rank() - 1].is(1);
        writer.flag("LEFT_ALONG_DEPTH", lies_along_depth(&self.operands[1]));
        writer.flag("RIGHT_ALONG_DEPTH", lies_along_depth(&self.operands[2]));
        writer.constant("SIDE", SIDE);
        writer.constant("SLAB", slab);
        writer.add(wgsl!("tiles"));
        writer.add(kernel);
        writer.finish(
            threads,
            &self.batches * &(parts(&self.rows, SIDE) * parts(&self.columns, SIDE)),
        )
    }

    /// The right factor as `[columns, words..]`, if it is one matrix of floats or codes whose
    /// columns are whole words.
    fn words(&self) -> Option<View> {
        let right = &self.operands[2];
        let batch_axes = self.axes[0];
        let is_matrix =
            self.batches.is(1) && (self.code_bits.is_some() || right.rank() == batch_axes + 2);
        let matrix = right.select(&(batch_axes..right.rank()).collect::<Vec<_>>());
        matrix
            .retyped(DType::U32)
            .filter(|_| is_matrix && self.operands[1].dtype == DType::F32)
    }

    /// It waits for memory, so the left factor is not rounded.
    fn vector(&self, words: &View) -> Program {
        let stored = self.operands[2].dtype;
        let mut writer = self.writer(self.contraction.name_as("matvec", Format::F32.name()), None);
        let per_word = 32 / self.code_bits.unwrap_or(stored.bits());
        let threads = if self
            .depth
            .as_size()
            .is_some_and(|depth| depth / per_word <= 256)
        {
            32
        } else {
            64
        };
        writer.reader("packed", words, &[1, words.rank() - 1]);
        writer.constant("PER_WORD", per_word);
        Teams {
            threads,
            lanes: threads,
            lane_step: 1,
        }
        .declare(&mut writer);
        team_total(&mut writer, "sum", "vec4f", "a + b");
        match self.code_bits {
            Some(_) => writer.add(wgsl!("vector_of_codes")),
            None => {
                writer.add(wgsl!("vector_of_floats").replace("DECODE", &format!("from_{stored}")))
            }
        }
        writer.add(wgsl!("vector"));
        writer
            .finish(threads, &self.rows * &parts(&self.columns, 4))
            .limited([self.rows.clone(), FEW_ROWS.into()])
    }
}
