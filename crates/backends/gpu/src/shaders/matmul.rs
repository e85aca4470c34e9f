//! Matmuls and convolutions: tiled, on tensor cores, as matvecs, or with one dot product for each
//! thread.

use std::fmt::Write;

use schwann_ir::{DType, Dim};
use schwann_plan::{Contraction, Format, View};

use super::access::vector_width;
use super::dequantize::define_dequantized;
use super::elements::{register, rounded};
use super::rows::{RowLanes, define_lane_reduce};
use super::writer::{Writer, raw, wgsl};
use super::{Shader, Target, TensorCores, for_each, parts};

/// The rows and columns of the output tile that a workgroup computes.
const SIDE: usize = 64;
/// Up to this many rows, a tile would be mostly empty, so each row is a matvec.
const FEW_ROWS: usize = 8;
const FEW_COLUMNS: usize = 4;

/// A matmul, or a convolution as one, with its operands.
pub struct Gemm<'a> {
    target: Target,
    /// The kernel's name in profiles.
    label: &'static str,
    contraction: &'a Contraction,
    operands: &'a [View],
    /// How many of the output's axes are batches, rows and columns.
    axes: [usize; 3],
    /// The number of independent products.
    pub batches: Dim,
    /// The rows of each batch of the output.
    pub rows: Dim,
    /// The columns of the output.
    pub columns: Dim,
    /// The terms of each sum.
    pub k_len: Dim,
    /// The bits of each weight, if the right operand is quantized.
    weight_bits: Option<usize>,
}

/// The kernel for tensor cores. It is unrolled over a subgroup's fragments, so that each
/// accumulator stays in registers.
fn cooperative_kernel(fragment: usize) -> String {
    let columns = (0..SIDE / 2).step_by(fragment);
    let mut kernel = wgsl!("matmul_cooperative").to_owned();
    let mut sums = String::new();
    for (half, rows) in [("UPPER", 0..SIDE / 4), ("LOWER", SIDE / 4..SIDE / 2)] {
        let mut products = String::new();
        let mut stores = String::new();
        for i in rows.step_by(fragment) {
            _ = writeln!(
                products,
                "let left{i} = coopLoadT<Left>(&left_tile[(own.x + {i}u) * PITCH + k], PITCH);"
            );
            for j in columns.clone() {
                let sum = format!("sums{i}_{j}");
                _ = writeln!(sums, "var {sum} = Sums();");
                _ = writeln!(
                    products,
                    "{sum} = coopMultiplyAdd(left{i}, right{j}, {sum});"
                );
                _ = writeln!(
                    stores,
                    "coopStoreT({sum}, &output_tile[(own.x + {i}u) * SIDE + own.y + {j}u], SIDE);"
                );
            }
        }
        kernel = kernel
            .replace(&format!("ADD_{half}_PRODUCTS"), &products)
            .replace(&format!("STORE_{half}_SUMS"), &stores);
    }
    let mut loads = String::new();
    for j in columns {
        _ = writeln!(
            loads,
            "let right{j} = coopLoad<Right>(&right_tile[(own.y + {j}u) * PITCH + k], PITCH);"
        );
    }
    kernel
        .replace("DECLARE_SUMS", &sums)
        .replace("LOAD_RIGHT", &loads)
}

impl<'a> Gemm<'a> {
    /// The matmul of `operands`, whose first `batch_axes` are batches.
    pub fn new(
        target: Target,
        label: &'static str,
        contraction: &'a Contraction,
        batch_axes: usize,
        operands: &'a [View],
    ) -> Self {
        let shape = &operands[0].shape;
        let last = operands[0].rank() - 1;
        Self {
            target,
            label,
            contraction,
            operands,
            axes: [batch_axes, last - batch_axes, 1],
            batches: Dim::product(&shape[..batch_axes]),
            rows: Dim::product(&shape[batch_axes..last]),
            columns: shape[last].clone(),
            k_len: Dim::product(&operands[1].shape[last..]),
            weight_bits: contraction.weight_bits.filter(|&bits| bits < 16),
        }
    }

    /// How many of the output's axes are batches.
    pub fn batch_axes(&self) -> usize {
        self.axes[0]
    }

    /// The shaders for this matmul. If there are two, the first is for few rows.
    pub fn shaders(&self) -> Vec<Shader> {
        if self
            .columns
            .as_size()
            .is_some_and(|columns| columns <= FEW_COLUMNS)
        {
            return vec![self.direct(None)];
        }
        let rows = self.rows.as_size();
        let mut shaders = Vec::new();
        // A matvec rounds nothing, and in TF32 not even the weights come rounded.
        let needs_rounding =
            self.contraction.format == Format::Tf32 && self.contraction.weight_bits.is_none();
        if rows.is_none_or(|rows| rows <= FEW_ROWS)
            && !needs_rounding
            && self.operands[1].dtype == DType::F32
            && let Some(words) = self.words()
        {
            shaders.push(
                self.matvec(&words, None)
                    .limited(self.rows.clone(), FEW_ROWS.into()),
            );
        }
        if shaders.is_empty() || rows.is_none() {
            shaders.push(match self.target.tensor_cores {
                Some(cores) if self.contraction.format == Format::Fp16 => {
                    self.cooperative_tiles(cores)
                }
                _ => self.plain_tiles(),
            });
        }
        shaders
    }

    /// A writer that has defined the sizes, `left`, `right`, `finish` and `put`. The operands are
    /// rounded to the type `rounding`, if one is given.
    pub fn writer(&self, name: String, rounding: Option<DType>) -> Writer {
        let [output, left, right] = [0, 1, 2].map(|operand| &self.operands[operand]);
        let [batch_axes, row_axes, _] = self.axes;
        let mut writer = Writer::new(self.target, name, output);
        let sum = if left.dtype.is_float() {
            DType::F32
        } else {
            DType::I32
        };
        let sizes = [
            ("batches", &self.batches),
            ("rows", &self.rows),
            ("columns", &self.columns),
            ("k_len", &self.k_len),
        ];
        for (name, size) in sizes.iter() {
            writer.size(name, size);
        }
        writer.count_multiply_adds(Dim::product(sizes.map(|(_, size)| size)));
        writer.add(format!("alias Sum = {};", register(sum)));
        writer.output(output, &self.axes);
        writer.fused_expression(
            "finish",
            &self.contraction.epilogue,
            self.operands,
            Some(sum),
            &self.axes,
            None,
        );

        writer.reader(
            "stored_left",
            left,
            &[batch_axes, row_axes, left.rank() - batch_axes - row_axes],
        );
        let stored_right = match self.contraction.weight_codes() {
            Some(codes) => {
                define_dequantized(&mut writer, codes, &self.operands[2..]);
                "dequantized(i, k)"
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
            let value = match rounding {
                Some(narrow) if narrow != dtype => rounded(stored, narrow),
                _ if self.contraction.format == Format::Tf32 => format!("round_to_tf32({stored})"),
                _ => format!("Sum({stored})"),
            };
            writer.add(format!(
                "fn {name}(batch: u32, i: u32, k: u32) -> Sum {{ return {value}; }}"
            ));
        }
        writer
    }

    /// A writer for a kernel that rounds as the format says, and then multiplies in 32 bits.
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

    /// The shader for a grouped matmul, in which `groups` has the group of each row.
    pub(super) fn grouped(&self, groups: &View) -> Shader {
        match self.words() {
            Some(words) => self.matvec(&words, Some(groups)),
            None => self.direct(Some(groups)),
        }
    }

    /// Defines `first_column(row)`: where the matrix of a row starts in the right operand.
    fn define_first_column(&self, writer: &mut Writer, groups: Option<&View>) {
        let Some(groups) = groups else {
            return writer.add("fn first_column(row: u32) -> u32 { return 0u; }");
        };
        let columns = self.columns.larger(&Dim::ONE);
        writer.size("matrices", &self.operands[2].shape[0].floor_div(&columns));
        writer.reader("group_of", &raw(groups), &[1]);
        writer.add(wgsl!("matmul_groups"));
    }

    fn direct(&self, groups: Option<&View>) -> Shader {
        let mut writer = self.plain_writer();
        self.define_first_column(&mut writer, groups);
        for_each(
            writer,
            &Dim::product(&self.operands[0].shape),
            wgsl!("matmul_direct"),
        )
    }

    fn plain_tiles(&self) -> Shader {
        self.tiles(
            self.plain_writer(),
            16,
            wgsl!("matmul_plain"),
            SIDE * SIDE / 32,
        )
    }

    fn cooperative_tiles(
        &self,
        TensorCores {
            fragment,
            largest_subgroup,
        }: TensorCores,
    ) -> Shader {
        let mut writer = self.writer(self.contraction.name_as(self.label, "fp16_tensor"), None);
        writer.shader.is_cooperative = true;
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
        let kernel = cooperative_kernel(fragment);
        self.tiles(writer, 32, &kernel, 4 * largest_subgroup)
    }

    fn tiles(&self, mut writer: Writer, tile_k: usize, kernel: &str, threads: usize) -> Shader {
        let is_k_contiguous = |operand: &View| operand.strides[operand.rank() - 1].is(1);
        writer.flag("LEFT_K_CONTIGUOUS", is_k_contiguous(&self.operands[1]));
        writer.flag("RIGHT_K_CONTIGUOUS", is_k_contiguous(&self.operands[2]));
        writer.constant("SIDE", SIDE);
        writer.constant("TILE_K", tile_k);
        writer.add(wgsl!("matmul_tiles"));
        writer.add(kernel);
        writer.finish(
            threads,
            &self.batches * &(parts(&self.rows, SIDE) * parts(&self.columns, SIDE)),
        )
    }

    /// The right operand as `[columns, words..]`, if it is one matrix, of floats or quantized,
    /// whose columns are whole 32-bit words.
    fn words(&self) -> Option<View> {
        let right = &self.operands[2];
        let batch_axes = self.axes[0];
        let is_matrix =
            self.batches.is(1) && (self.weight_bits.is_some() || right.rank() == batch_axes + 2);
        let matrix = right.select(&(batch_axes..right.rank()).collect::<Vec<_>>());
        matrix.retyped(DType::U32).filter(|_| is_matrix)
    }

    /// The matvec. It is bound by memory, so the left operand is not rounded.
    fn matvec(&self, words: &View, groups: Option<&View>) -> Shader {
        let stored = self.operands[2].dtype;
        let label = if groups.is_some() {
            self.label
        } else {
            "matvec"
        };
        let mut writer = self.writer(self.contraction.name_as(label, Format::F32.name()), None);
        self.define_first_column(&mut writer, groups);
        let per_word = 32 / self.weight_bits.unwrap_or(stored.bits());
        let threads = if self
            .k_len
            .as_size()
            .is_some_and(|k_len| k_len / per_word <= 256)
        {
            32
        } else {
            64
        };
        let width = vector_width([words]);
        writer.vector_reader("packed", words, &[1, words.rank() - 1], width);
        writer.constant("WIDTH", width);
        writer.constant("PER_WORD", per_word);
        RowLanes {
            threads,
            lanes: threads,
            lane_stride: 1,
        }
        .declare(&mut writer);
        define_lane_reduce(&mut writer, "sum", "vec4f", "a + b");
        match self.weight_bits {
            Some(_) => writer.add(wgsl!("matvec_quantized")),
            None => writer.add(wgsl!("matvec_float").replace("DECODE", &format!("from_{stored}"))),
        }
        writer.add(wgsl!("matvec"));
        writer.finish(threads, &self.rows * &parts(&self.columns, 4))
    }
}
