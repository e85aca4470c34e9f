//! The sampling head: operators after the logits that sample on a device, so that an engine step
//! need not download a row of logits for each sequence.
//!
//! The head gives the token that the host's [`Sampler`] would, from the same random numbers, up to
//! rounding. Where it cannot be sure of that token it gives none, and the sequence's next engine
//! step fetches the logits.
//!
//! The head has a part for each [`Method`]. A part takes all rows of an engine step or none, so
//! that runs have few distinct shapes, and a part without rows costs nothing.

mod graph;

use graph::FIRST_QUANTILE;
pub use graph::with_sampling_head;
use schwann_ir::{DType, Tensor};

use super::Sampler;

/// How many times the head draws a token under top-p. All are rejected for at most 0.02% of the
/// tokens if `top_p` is 0.9, and 3% if it is 0.5.
pub const DRAWS: usize = 3;
/// The largest top-k that the head follows. Models recommend from 20 to 64.
pub const MAX_TOP_K: usize = 64;

/// `int64[rows]`: the rows whose logits are downloaded.
const WHOLE_ROWS: &str = "sampling.whole_rows";
/// `bool[0, rows]`: has no data. Its shape gives the rows of [`Method::Greedy`].
const GREEDY_ROWS: &str = "sampling.greedy_rows";
/// `float32[rows, 3 + DRAWS]`: the fields of each row's [`Draws`], in order.
const DRAW_SETTINGS: &str = "sampling.draws";
/// `bool[0, rows]`: its shape gives the rows that follow their top-k.
const TOP_K_ROWS: &str = "sampling.top_k_rows";
/// `bool[0, rows]`: its shape gives the rows that get all [`DRAWS`], and not only the first.
const NUCLEUS_ROWS: &str = "sampling.nucleus_rows";

/// How the head finds a sampler's token.
pub enum Method {
    /// The first token with the largest logit.
    Greedy,
    /// One draw from the inverse CDF.
    Draw(Draws),
    /// Top-p by rejection. Each draw is among the tokens that are likelier than the last one drawn.
    Nucleus(Draws),
}

impl Method {
    fn draws(&self) -> Option<&Draws> {
        match self {
            Self::Greedy => None,
            Self::Draw(draws) | Self::Nucleus(draws) => Some(draws),
        }
    }
}

/// The distribution to draw from, and the random numbers.
#[derive(Default)]
pub struct Draws {
    pub inverse_temperature: f32,
    /// The lowest logit that may be drawn, less the largest.
    pub floor: f32,
    /// At most [`MAX_TOP_K`].
    pub top_k: Option<usize>,
    pub quantiles: [f32; DRAWS],
}

/// The token that the head has sampled for a sequence.
#[derive(Clone)]
pub struct Sampled {
    pub(crate) token: u32,
    /// The sequence's sampler, after the random numbers that the token took.
    pub(crate) sampler: Sampler,
}

/// The inputs of the head, for a run whose rows of logits have these `methods`. The logits of
/// `whole_rows` are downloaded.
pub fn inputs(methods: &[Option<Method>], whole_rows: Vec<i64>) -> [(&'static str, Tensor); 5] {
    let rows_if = |is_for_part: fn(&Method) -> bool| {
        let is_used = methods.iter().flatten().any(is_for_part);
        if is_used { methods.len() } else { 0 }
    };
    let greedy_rows = rows_if(|method| matches!(method, Method::Greedy));
    let draw_rows = rows_if(|method| method.draws().is_some());
    let top_k_rows = rows_if(|method| method.draws().is_some_and(|draws| draws.top_k.is_some()));
    let nucleus_rows = rows_if(|method| matches!(method, Method::Nucleus(_)));

    let unused = Draws::default();
    let mut settings = Vec::new();
    for method in &methods[..draw_rows] {
        let draws = method.as_ref().and_then(Method::draws).unwrap_or(&unused);
        let top_k = draws.top_k.map_or(f32::MAX, |count| count as f32);
        settings.extend([draws.inverse_temperature, draws.floor, top_k]);
        settings.extend(draws.quantiles);
    }
    let settings =
        Tensor::new(&[draw_rows, FIRST_QUANTILE + DRAWS], settings).expect("all rows are filled");
    let whole_rows = Tensor::new(&[whole_rows.len()], whole_rows).expect("it is a vector");
    let size = |rows| Tensor::from_ints(DType::Bool, &[0, rows], []);
    [
        (WHOLE_ROWS, whole_rows),
        (GREEDY_ROWS, size(greedy_rows)),
        (DRAW_SETTINGS, settings),
        (TOP_K_ROWS, size(top_k_rows)),
        (NUCLEUS_ROWS, size(nucleus_rows)),
    ]
}

/// The outputs of the head, other than the logits. A token is negative where the head found none.
pub struct Outputs {
    /// One token for each row.
    greedy: Vec<i32>,
    /// One token for each row.
    first_draws: Vec<i32>,
    /// [`DRAWS`] tokens for each row.
    nucleus_draws: Vec<i32>,
    /// For each row, the weight of the tokens that top-k keeps, and of those that are likelier than
    /// each draw.
    nucleus_weights: Vec<f32>,
}

impl Outputs {
    /// `None` unless `tensors` are the head's outputs, in order.
    pub fn new(tensors: &[Tensor]) -> Option<Self> {
        let [greedy, first_draws, nucleus_draws, nucleus_weights] = tensors else {
            return None;
        };
        Some(Self {
            greedy: greedy.to_vec().ok()?,
            first_draws: first_draws.to_vec().ok()?,
            nucleus_draws: nucleus_draws.to_vec().ok()?,
            nucleus_weights: nucleus_weights.to_vec().ok()?,
        })
    }

    /// The token of `row`, which ran with `method` for `sampler`, if the head has found it.
    pub fn sample(&self, row: usize, method: &Method, mut sampler: Sampler) -> Option<Sampled> {
        let token = match method {
            Method::Greedy => u32::try_from(self.greedy[row]).ok()?,
            Method::Draw(_) => {
                sampler.quantile();
                u32::try_from(self.first_draws[row]).ok()?
            }
            Method::Nucleus(_) => self.first_in_nucleus(row, &mut sampler)?,
        };
        Some(Sampled { token, sampler })
    }

    fn first_in_nucleus(&self, row: usize, sampler: &mut Sampler) -> Option<u32> {
        let tokens = &self.nucleus_draws[row * DRAWS..][..DRAWS];
        let (&total, likelier) = self.nucleus_weights[row * (1 + DRAWS)..].split_first()?;
        for (&token, &likelier) in tokens.iter().zip(likelier) {
            sampler.quantile();
            let token = u32::try_from(token).ok()?;
            if sampler.is_in_nucleus(likelier.into(), total.into()) {
                return Some(token);
            }
        }
        None
    }
}
