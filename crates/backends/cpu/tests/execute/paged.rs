//! Paged attention gives a token the same bits in any step, which speculation and the prefix cache
//! rely on.

use std::ops::Range;

use schwann_compiler::Format;
use schwann_cpu::Isa;
use schwann_ir::ops::{self, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Tensor};

use crate::harness::{Case, Sample, for_each_adjusted_case};
use crate::kv_cache::{paged_attention, stored};

const PAGE_SIZE: usize = 16;
const PAGES: usize = 50;
const TOKENS: usize = PAGES * PAGE_SIZE;

/// One KV head of one long sequence.
struct Model {
    dtype: DType,
    format: Format,
    group: usize,
    dim: usize,
    /// The queries, keys and values of all tokens.
    tokens: [Vec<f32>; 3],
}

impl Model {
    fn new(dtype: DType, format: Format, group: usize, dim: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random =
            |heads| Vec::from_iter((0..heads * TOKENS * dim).map(|_| rng.f32() * 4.0 - 2.0));
        Self {
            dtype,
            format,
            group,
            dim,
            tokens: [random(group), random(1), random(1)],
        }
    }

    /// A step that has each of the `parts` of the tokens as a sequence. The rest of the cache holds
    /// NaN.
    fn step(&self, parts: &[Range<usize>]) -> Sample {
        let Self { group, dim, .. } = *self;
        let case = Case::new(0);
        let given = |tensor: Tensor| {
            let shape: Vec<Dim> = tensor.shape().iter().map(|&size| size.into()).collect();
            case.given(&shape, tensor)
        };
        let mut queries = Vec::new();
        let mut query_offsets = vec![0];
        let mut key_offsets = vec![0];
        for (index, part) in parts.iter().enumerate() {
            queries.extend(&self.tokens[0][part.start * group * dim..part.end * group * dim]);
            query_offsets.push(query_offsets[index] + part.len() as i64);
            key_offsets.push(key_offsets[index] + part.end as i64);
        }
        let count = query_offsets[parts.len()] as usize;
        let queries = Tensor::new::<f32>(&[count, group, dim], queries).unwrap();
        let mut operands = vec![given(queries).move_axis(0, 1)];
        let known = parts.iter().map(|part| part.end).max().unwrap();
        for tokens in &self.tokens[1..] {
            let mut tokens = tokens.clone();
            tokens[known * dim..].fill(f32::NAN);
            let pages = Tensor::new(&[1, PAGES, PAGE_SIZE, dim], tokens).unwrap();
            let pages = stored(given(pages), self.dtype);
            operands.push(pages.broadcast(&[&[group.into()], &pages.shape()[1..]].concat()));
        }
        for offsets in [query_offsets, key_offsets] {
            operands.push(given(Tensor::new(&[offsets.len()], offsets).unwrap()));
        }
        let table = (0..PAGES as i64)
            .cycle()
            .take(parts.len() * PAGES)
            .collect();
        operands.push(given(
            Tensor::new::<i64>(&[parts.len(), PAGES], table).unwrap(),
        ));
        let op = ops::Attention {
            scale: 0.3,
            causal: true,
            masking: false,
            empty_rows: EmptyRows::Nan,
            sequences: Sequences::Paged,
        };
        let result = case.builder.apply(op, &operands);
        case.builder.output("y", result.move_axis(1, 0));
        let mut sample = case.finish();
        sample.precision.weighted = self.format;
        sample
    }

    /// The bits of the result of [`Model::step`], token by token.
    fn run(&self, parts: &[Range<usize>], isa: Isa, threads: usize) -> Vec<u32> {
        let sample = self.step(parts);
        let executable = sample.executable(isa.machine(threads));
        let outputs = executable.run(&sample.inputs, &sample.sizes).unwrap();
        let result = outputs[0].tensor().unwrap().to_vec::<f32>().unwrap();
        assert!(result.iter().all(|value| value.is_finite()));
        result.into_iter().map(f32::to_bits).collect()
    }
}

#[test]
#[expect(
    clippy::single_range_in_vec_init,
    reason = "a step may have one sequence"
)]
fn prefill_decode_and_verification_give_the_same_bits() {
    let steps = [
        vec![0..1],
        vec![256..257],
        vec![770..771],
        vec![511..513],
        vec![254..257],
        vec![760..776],
        vec![16..17, 200..300, 790..791, 510..515],
    ];
    let caches = [
        (DType::F32, Format::F32),
        (DType::BF16, Format::F32),
        (DType::BF16, Format::Auto),
        (DType::I8, Format::F32),
    ];
    for (dtype, format) in caches {
        for (group, dim) in [(1, 64), (2, 80), (7, 20)] {
            let model = Model::new(dtype, format, group, dim);
            for isa in Isa::available() {
                let prefill = model.run(&[0..TOKENS], isa, 1);
                for parts in &steps {
                    let rows =
                        |part: &Range<usize>| part.start * group * dim..part.end * group * dim;
                    let expected = parts.iter().flat_map(|part| &prefill[rows(part)]);
                    for threads in [1, 5] {
                        assert!(
                            model.run(parts, isa, threads).iter().eq(expected.clone()),
                            "{dtype} in {format:?}, {group} heads of {dim}, on {isa:?} with \
                             {threads} threads: {parts:?}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn products_in_bfloat16_stay_close() {
    for_each_adjusted_case(
        "attention",
        24,
        |case| paged_attention(case, DType::BF16),
        |sample| {
            sample.precision.weighted = Format::Auto;
            sample.tolerance = 1e-2;
        },
    );
}
