//! Chooses among the hand-written kernels for attention and its gradient, and their tiles.

use schwann_gpu::shaders::{
    SizeLimit, Writer, define_attention, has_aligned_rows, is_multiple, parts, sequence_count,
};
use schwann_ir::ops::{Attention, Sequences};
use schwann_ir::{DType, Dim, Type};
use schwann_plan::{Compute, View};

use super::{CHUNK, ExtraBuffer, Generator, HandWritten, TARGET, Variant, WARP};

/// The rows of one `mma`, and the keys that are copied together, which must share a page.
const RUN: usize = 16;
/// The 16-bit elements of a chunk.
const CHUNK_ELEMENTS: usize = CHUNK / 2;
/// The most queries that a sequence has on average in a step that counts as decode.
const DECODE_QUERIES: usize = 4;
/// The most blocks that share the keys of a sequence in decode. Their results are loaded at once.
const MOST_SPLITS: usize = 16;

/// Whether attention has a kernel on tensor cores, given the types of its operands.
pub(crate) fn suits_tensor_cores(attention: &Attention, operands: &[Type]) -> bool {
    operands[1].dtype.is_float()
        && has_head_dims(&operands[..3], 256)
        && has_whole_runs(attention, &operands[1].shape)
}

/// Whether the gradient of attention has a kernel, given the types of its operands. Wider heads
/// would not fit the registers.
pub(crate) fn gradient_suits_tensor_cores(operands: &[Type]) -> bool {
    has_head_dims(&operands[..4], 128)
}

/// Whether the last axis of each of the `operands` is whole chunks, of at most `most` elements.
fn has_head_dims(operands: &[Type], most: usize) -> bool {
    operands.iter().all(|ty| {
        let len = ty.shape[ty.rank() - 1].as_size();
        len.is_some_and(|len| (1..=most).contains(&len) && len.is_multiple_of(CHUNK_ELEMENTS))
    })
}

/// Whether the pages of keys with this shape, if there are any, hold whole runs.
fn has_whole_runs(attention: &Attention, keys: &[Dim]) -> bool {
    attention.sequences != Sequences::Paged || is_multiple(&keys[keys.len() - 2], RUN)
}

/// The bytes of a row of `len` elements in shared memory: `Tile::PITCH`.
fn pitch(len: usize) -> usize {
    2 * len.next_multiple_of(RUN) + CHUNK
}

/// How a block divides its own tokens, and streams the others past them.
#[derive(Clone, Copy)]
struct Tiling {
    warps: usize,
    /// The runs of tokens that each warp owns.
    runs: usize,
    /// The streamed tokens in one stage.
    tile: usize,
    /// The streamed tokens that a warp takes at once.
    step: usize,
    /// Whether a warp keeps its own tokens in registers.
    is_resident: bool,
    /// The blocks whose registers should fit a multiprocessor.
    blocks: usize,
}

impl Tiling {
    const STAGES: usize = 2;

    fn new(runs: usize, step: usize, is_resident: bool, blocks: usize) -> Self {
        Self {
            warps: 4,
            runs,
            tile: 64,
            step,
            is_resident,
            blocks,
        }
    }

    fn rows(&self) -> usize {
        self.warps * self.runs * RUN
    }
}

/// An attention whose head dimensions are static.
struct Problem<'a> {
    attention: &'a Attention,
    /// The output, and then the operands of the forward operator.
    operands: &'a [View],
    /// The axis of the queries' tokens. Those before it are the heads.
    axis: usize,
    head_dim: usize,
    value_dim: usize,
    /// The neighbouring heads that have the same keys and values, and that a block takes together.
    group: usize,
}

/// A kernel that is being put together.
struct Draft {
    writer: Writer,
    kernel: HandWritten,
}

impl<'a> Problem<'a> {
    fn new(attention: &'a Attention, operands: &'a [View], largest_group: usize) -> Option<Self> {
        let [output, q, k, v] = [0, 1, 2, 3].map(|operand| &operands[operand]);
        let axis = q.rank() - 2;
        let sharing = axis
            .checked_sub(1)
            .filter(|&last| k.repeats(last) && v.repeats(last))
            .and_then(|last| q.shape[last].as_size());
        let divides = |group: &usize| sharing.unwrap_or(1).is_multiple_of(*group);
        Some(Self {
            attention,
            operands,
            axis,
            head_dim: q.shape[axis + 1].as_size()?,
            value_dim: output.shape[axis + 1].as_size()?,
            group: (1..=largest_group).rfind(divides)?,
        })
    }

    fn queries(&self) -> &Dim {
        &self.operands[1].shape[self.axis]
    }

    fn groups(&self) -> Dim {
        Dim::product(&self.operands[1].shape[..self.axis]).floor_div(&self.group.into())
    }

    fn sequences(&self) -> Dim {
        sequence_count(self.attention, self.operands)
    }

    /// The most keys that a sequence can have.
    fn keys(&self) -> Dim {
        let keys = &self.operands[2].shape[self.axis..];
        match self.attention.sequences {
            Sequences::Paged => &self.operands[6].shape[1] * &keys[1],
            _ => keys[0].clone(),
        }
    }

    /// The bytes of a key and its value in shared memory.
    fn pair_bytes(&self) -> usize {
        pitch(self.head_dim) + pitch(self.value_dim)
    }

    /// Whether the queries, keys and values are in one 16-bit type, in whole chunks.
    fn is_ready_for_tensor_cores(&self) -> bool {
        let types = Vec::from_iter(self.operands[1..].iter().map(View::ty));
        let half = types[0].dtype;
        let is_ready = |view: &View| view.dtype == half && has_aligned_rows(view, CHUNK_ELEMENTS);
        matches!(half, DType::BF16 | DType::F16)
            && suits_tensor_cores(self.attention, &types)
            && self.operands[1..4].iter().all(is_ready)
    }

    /// Whether the kernel for decode in `float32` can hold a run of keys and values in registers.
    fn suits_float_decode(&self) -> bool {
        [self.head_dim, self.value_dim]
            .iter()
            .all(|len| (1..=128).contains(len))
            && self.value_dim.is_multiple_of(2)
            && self.operands[2].dtype.is_float()
            && has_whole_runs(self.attention, &self.operands[2].shape)
    }

    /// Begins a kernel that is the template `function` of `files`.
    fn draft(&self, name: &str, function: &str, files: &[&'static str], warps: usize) -> Draft {
        let output = &self.operands[0];
        let mut writer = Writer::new(TARGET, name.into(), output);
        define_attention(&mut writer, self.attention, self.operands);
        writer.vector_output(output, &[self.axis, 1, 1], 2);
        writer.size("groups", &self.groups());
        writer.constant("HEAD_DIM", self.head_dim);
        writer.constant("VALUE_DIM", self.value_dim);
        writer.constant("GROUP", self.group);
        writer.constant("WARPS", warps);

        let bias = self.operands.get(4 + self.attention.sequences.tables());
        // The arithmetic without a bias takes the largest product for the largest score.
        let has_bias = bias.is_some() || self.attention.scale as f32 <= 0.0;
        let is_per_key = bias.is_none_or(|bias| {
            let is_same = |axis: usize| bias.shape[axis].is(1) || bias.repeats(axis);
            is_same(self.axis) && (self.group == 1 || is_same(self.axis - 1))
        });
        writer.flag("HAS_BIAS", has_bias);
        writer.flag("BIAS_IS_PER_KEY", has_bias && is_per_key);

        let shared = [
            include_str!("cu/attention_tiles.cu"),
            include_str!("cu/attention_scores.cu"),
        ];
        let kernel = HandWritten {
            files: [&shared, files].concat(),
            call: format!("{function}(*this, block, thread);"),
            ..HandWritten::default()
        };
        Draft { writer, kernel }
    }

    /// The name, the view and the axes of each index, for the queries, the keys and the values.
    fn inputs(&self) -> [(&'static str, &View, Vec<usize>); 3] {
        let pages = usize::from(self.attention.sequences == Sequences::Paged);
        [
            ("query", &self.operands[1], vec![self.axis, 1, 1]),
            ("key", &self.operands[2], vec![self.axis, pages, 1, 1]),
            ("value", &self.operands[3], vec![self.axis, pages, 1, 1]),
        ]
    }

    /// Gives a kernel on tensor cores the addresses of its inputs.
    fn define_addresses(&self, draft: &mut Draft) {
        draft.kernel.half_type(self.operands[1].dtype);
        for (name, view, axes) in self.inputs() {
            draft.kernel.address(&mut draft.writer, name, view, &axes);
        }
    }
}

impl Generator<'_> {
    /// The variants for attention. The generic kernel serves what the others do not.
    pub(super) fn attention(&mut self, attention: &Attention, operands: &[View]) -> Vec<Variant> {
        let on_tensor_cores = Problem::new(attention, operands, RUN);
        if let Some(problem) = on_tensor_cores.filter(Problem::is_ready_for_tensor_cores) {
            let mut variants = self.decode_variants(&problem, true);
            variants.extend(self.flash_variants(&problem));
            return variants;
        }
        // More heads at once would leave too few threads for their arithmetic.
        let in_float = Problem::new(attention, operands, 4).filter(Problem::suits_float_decode);
        let mut variants = match in_float {
            Some(problem) => self.decode_variants(&problem, false),
            None => Vec::new(),
        };
        variants.extend(self.generic(&Compute::Attention(attention.clone()), operands));
        variants
    }

    /// The variant for the gradient of attention, whose operands are ready for tensor cores.
    pub(super) fn attention_backward(
        &mut self,
        attention: &Attention,
        operands: &[View],
    ) -> Variant {
        let forward = [&operands[..1], &operands[2..]].concat();
        let problem = Problem::new(attention, &forward, 1).expect("the head dimension is static");
        let rows = problem.groups() * problem.queries().clone();
        let statistics = self.scratch(&Type::new(DType::U8, [rows * CHUNK.into()]));
        let [by_query, by_key] = if problem.head_dim <= 64 {
            [Tiling::new(2, 32, false, 2), Tiling::new(1, 32, true, 2)]
        } else {
            [Tiling::new(1, 32, true, 2), Tiling::new(1, 16, false, 2)]
        };
        let launches = [
            (
                "attention_query_gradient",
                by_query,
                problem.queries().clone(),
            ),
            ("attention_key_gradient", by_key, problem.keys()),
        ];
        let [mut first, second] = launches.map(|(function, tiling, tokens)| {
            let files = [include_str!("cu/attention_backward.cu")];
            let mut draft = problem.draft("attention_backward", function, &files, tiling.warps);
            let Draft { writer, kernel } = &mut draft;
            kernel.address(writer, "gradient", &operands[1], &[problem.axis, 1, 1]);
            kernel.address(writer, "scratch", &statistics, &[]);
            let tiles = parts(&tokens, tiling.rows());
            self.tiled(&problem, draft, tiling, problem.pair_bytes(), &tiles)
        });
        first.operations.extend(second.operations);
        // Five products, where the forward pass has two.
        first.multiply_adds = (first.multiply_adds * 5_usize.into()).floor_div(&2_usize.into());
        first
    }

    /// The variants of flash attention: small tiles while those leave multiprocessors idle, and
    /// otherwise two runs for each warp, which halves the reads of shared memory.
    fn flash_variants(&self, problem: &Problem) -> Vec<Variant> {
        let widest = problem.head_dim.max(problem.value_dim);
        // Longer steps, or two runs of wider heads, would spill registers.
        let [small, large] = match widest {
            0..=64 => [Tiling::new(1, 32, true, 3), Tiling::new(2, 32, true, 2)],
            65..=128 => return vec![self.flash(problem, Tiling::new(1, 64, true, 2))],
            _ => return vec![self.flash(problem, Tiling::new(1, 16, false, 1))],
        };
        let rows = problem.queries() * &problem.group.into();
        let mut variants = vec![self.flash(problem, small), self.flash(problem, large)];
        // Large tiles would also be half empty if the sequences are short.
        let enough = self.card.multiprocessors as usize * large.blocks * large.rows();
        let few = Dim::from(enough).floor_div(&problem.groups().larger(&Dim::ONE));
        let short = problem.sequences() * small.rows().into();
        variants[0].limit = Some(SizeLimit {
            size: rows,
            max: few.larger(&short),
        });
        variants
    }

    fn flash(&self, problem: &Problem, tiling: Tiling) -> Variant {
        let files = [include_str!("cu/attention_forward.cu")];
        let draft = problem.draft("attention_flash", "flash_attention", &files, tiling.warps);
        let rows = problem.queries() * &problem.group.into();
        let tiles = match problem.attention.sequences {
            Sequences::Dense => parts(&rows, tiling.rows()),
            _ => rows.floor_div(&tiling.rows().into()) + problem.sequences(),
        };
        let row_bytes = pitch(problem.head_dim.max(problem.value_dim));
        self.tiled(problem, draft, tiling, row_bytes, &tiles)
    }

    /// Completes a kernel with a block for each of the `tiles` in each group of heads. A block keeps
    /// `row_bytes` for each of its own tokens.
    fn tiled(
        &self,
        problem: &Problem,
        mut draft: Draft,
        mut tiling: Tiling,
        row_bytes: usize,
        tiles: &Dim,
    ) -> Variant {
        let bytes = |own: &Tiling| {
            own.rows() * row_bytes + Tiling::STAGES * own.tile * problem.pair_bytes()
        };
        while bytes(&tiling) > self.card.shared_memory_per_block as usize && tiling.tile > RUN {
            tiling.tile /= 2;
        }
        problem.define_addresses(&mut draft);
        let Draft {
            mut writer,
            mut kernel,
        } = draft;
        writer.size("tiles", tiles);
        writer.constant("M", tiling.runs);
        writer.constant("TILE", tiling.tile);
        writer.constant("STEP", tiling.step.min(tiling.tile));
        writer.constant("STAGES", Tiling::STAGES);
        writer.flag("IS_RESIDENT", tiling.is_resident);
        let output = &problem.operands[0];
        let is_half = output.dtype == problem.operands[1].dtype
            && has_aligned_rows(output, CHUNK_ELEMENTS)
            && !self.is_state(output.buffer);
        writer.flag("OUTPUT_IS_HALF", is_half);
        kernel.address(&mut writer, "output", output, &[problem.axis, 1, 1]);
        kernel.shared_bytes = bytes(&tiling);
        kernel.resident_blocks = tiling.blocks;
        let shader = writer.finish(tiling.warps * WARP, tiles * &problem.groups());
        self.variant(shader, Some(kernel))
    }

    /// The variants for decode: large blocks while there are few, since then latency is everything,
    /// and otherwise small ones, which balance the load.
    fn decode_variants(&mut self, problem: &Problem, on_tensor_cores: bool) -> Vec<Variant> {
        let few = problem.sequences() * DECODE_QUERIES.into();
        if (&few + &Dim::ONE).is_at_most(problem.queries()) {
            return Vec::new();
        }
        let multiprocessors = Dim::from(self.card.multiprocessors as usize);
        let fewer = multiprocessors.floor_div(&problem.groups().larger(&Dim::ONE));
        let shapes = [(8, 1, fewer.smaller(&few)), (4, 4, few)];
        let mut variants = Vec::new();
        for (warps, blocks, max) in shapes {
            let mut variant = self.decode(problem, on_tensor_cores, warps, blocks);
            let size = problem.queries().clone();
            variant.limit = Some(SizeLimit { size, max });
            variants.push(variant);
        }
        variants
    }

    /// The kernel for decode, which splits the keys until each multiprocessor has so many `blocks`.
    fn decode(
        &mut self,
        problem: &Problem,
        on_tensor_cores: bool,
        mut warps: usize,
        blocks: usize,
    ) -> Variant {
        const STAGES: usize = 2;
        // A row of `PARTIAL_PITCH` partial results.
        let partial_bytes = (problem.value_dim.next_multiple_of(RUN) / 2 + 4) * CHUNK;
        let (file, warp_bytes, query_bytes) = if on_tensor_cores {
            let warp_bytes = RUN * partial_bytes.max(STAGES * problem.pair_bytes());
            let file = include_str!("cu/attention_decode_half.cu");
            (file, warp_bytes, RUN * pitch(problem.head_dim))
        } else {
            let file = include_str!("cu/attention_decode_float.cu");
            (file, problem.group * partial_bytes, 0)
        };
        while warps > 1
            && warps * warp_bytes + query_bytes > self.card.shared_memory_per_block as usize
        {
            warps /= 2;
        }

        let files = [include_str!("cu/attention_decode.cu"), file];
        let mut draft = problem.draft("attention_decode", "decode_attention", &files, warps);
        if on_tensor_cores {
            problem.define_addresses(&mut draft);
            draft.writer.constant("STAGES", STAGES);
            draft.writer.flag("IS_RESIDENT", problem.head_dim <= 128);
        } else {
            for (name, view, axes) in problem.inputs() {
                draft.writer.reader(name, view, &axes);
            }
        }
        let Draft {
            mut writer,
            mut kernel,
        } = draft;

        // Keys are split only if there are fewer tasks than blocks wanted, and so than counters.
        let tasks = problem.queries() * &problem.groups();
        let wanted = Dim::from(blocks * self.card.multiprocessors as usize);
        let splits = wanted
            .floor_div(&tasks.larger(&Dim::ONE))
            .smaller(&parts(&problem.keys(), warps * RUN))
            .smaller(&MOST_SPLITS.into())
            .larger(&Dim::ONE);
        let task_bytes = problem.group * problem.value_dim / 2 * CHUNK;
        let scratch_bytes = (&tasks * &splits).smaller(&wanted) * task_bytes.into();
        let scratch = self.scratch(&Type::new(DType::U8, [scratch_bytes]));
        let counters = View::dense(self.extra(ExtraBuffer::Counters), DType::U32, &[wanted]);
        kernel.address(&mut writer, "scratch", &scratch, &[]);
        kernel.address(&mut writer, "counter", &counters, &[1]);
        writer.size("splits", &splits);
        writer.constant("UNSPLIT_KEYS", STAGES * warps * RUN);
        writer.constant("WARP_BYTES", warp_bytes);
        kernel.shared_bytes = warps * warp_bytes + query_bytes;
        // Otherwise the compiler spills a few registers to fit one more block.
        kernel.resident_blocks = 1;
        self.variant(writer.finish(warps * WARP, tasks * splits), Some(kernel))
    }
}
