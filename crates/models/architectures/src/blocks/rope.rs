//! Rotary position embeddings (RoPE). Frequencies and angles are rounded to `f32` where
//! transformers rounds them, since at long positions that rounding shows.

use std::f64::consts::TAU;

use schwann_checkpoint::{Config, Field, Result};
use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr, Tensor};
use serde_json::Value;

/// Which elements of a head rotate as a pair.
#[derive(Clone, Copy)]
pub enum RopeStyle {
    /// Each element of the first half with its match in the second, as in GPT-NeoX and Llama.
    NeoX,
    /// Neighbouring elements, as in GPT-J.
    Interleaved,
}

/// The base of the RoPE frequencies: `rope_theta`.
#[derive(Clone, Copy)]
pub struct Theta(f64);

impl Theta {
    pub const DEFAULT: Self = Self(10_000.0);
}

impl Field<'_> for Theta {
    fn expected() -> String {
        "a number above 1, up to 1e15".into()
    }

    fn parse(value: &Value) -> Option<Self> {
        f64::parse(value).filter(|&theta| theta > 1.0).map(Self)
    }
}

/// Rotates the first `rotary_dim` elements of each head, pair by pair.
pub struct Rope {
    /// The frequency of each pair, in radians per position.
    frequencies: Vec<f32>,
    theta: f64,
    /// Multiplies the rotated elements.
    attention_factor: f64,
    style: RopeStyle,
    /// The most tokens for which these frequencies hold, if they do not for all.
    max_context: Option<usize>,
}

/// YaRN scaling: divides only the frequencies that made few rotations within the original context.
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    /// A pair that made at least this many rotations keeps its frequency.
    pub beta_fast: f64,
    /// A pair that made at most this many rotations has its frequency divided by all of `factor`.
    pub beta_slow: f64,
    /// Whether the ramp between those starts and ends at whole pairs.
    pub truncate: bool,
}

/// The cosines and sines for the tokens of a run, which all layers share.
#[derive(Clone, Copy)]
pub struct Rotation<'g> {
    cos: Expr<'g>,
    /// `[tokens, 1, 2, pairs]`: negated for the first of a pair.
    signed_sin: Expr<'g>,
    style: RopeStyle,
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear,
    Llama3,
    Yarn,
    LongRope,
}

impl Rope {
    /// The field for the fraction of a head that rotates. Each family has its own rule for it.
    pub const PARTIAL_ROTARY_FACTOR: &str = "partial_rotary_factor";

    /// The field for the length of the context before any scaling.
    pub const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

    /// Returns `rotary_dim` if it is even and fits `head_dim`. Errors name the field `key`, which
    /// it was derived from.
    pub fn checked_rotary_dim(
        config: &Config,
        key: &str,
        rotary_dim: usize,
        head_dim: usize,
    ) -> Result<usize> {
        if rotary_dim == 0 || rotary_dim % 2 == 1 || rotary_dim > head_dim {
            let comment = format!(
                "so {rotary_dim} of a head's {head_dim} elements would rotate; they must make pairs"
            );
            return Err(config.error(key, comment));
        }
        Ok(rotary_dim)
    }

    pub fn new(rotary_dim: usize, Theta(theta): Theta, style: RopeStyle) -> Self {
        let period =
            |pair: usize| theta.powf(((2 * pair) as f32 / rotary_dim as f32).into()) as f32;
        Self {
            frequencies: (0..rotary_dim / 2)
                .map(|pair| period(pair).recip())
                .collect(),
            theta,
            attention_factor: 1.0,
            max_context: None,
            style,
        }
    }

    /// The object that holds the RoPE parameters: `rope_parameters`, or the older `rope_scaling`.
    pub fn parameters(config: &Config) -> Result<Config> {
        config.object(if config.is_set("rope_scaling") {
            "rope_scaling"
        } else {
            "rope_parameters"
        })
    }

    /// RoPE with the scaling that the config asks for. `theta` applies unless the parameters have
    /// their own.
    pub fn read(config: &Config, rotary_dim: usize, theta: Theta, context: usize) -> Result<Self> {
        Self::read_from(
            config,
            &Self::parameters(config)?,
            rotary_dim,
            theta,
            context,
        )
    }

    /// As [`Self::read`], with the parameters in `rope`.
    pub fn read_from(
        config: &Config,
        rope: &Config,
        rotary_dim: usize,
        theta: Theta,
        context: usize,
    ) -> Result<Self> {
        let mut this = Self::new(rotary_dim, rope.or("rope_theta", theta)?, RopeStyle::NeoX);
        let original_context = config.or(
            Self::ORIGINAL_CONTEXT,
            rope.or(Self::ORIGINAL_CONTEXT, context)?,
        )?;
        let kinds = [
            ("default", Scaling::None),
            ("linear", Scaling::Linear),
            ("llama3", Scaling::Llama3),
            ("longrope", Scaling::LongRope),
            ("yarn", Scaling::Yarn),
        ];
        match rope.choice(rope.either("type", "rope_type"), "default", &kinds)? {
            Scaling::None => {}
            Scaling::Linear => this.divide_frequencies(std::iter::repeat(rope.required("factor")?)),
            Scaling::Llama3 => this.scale_as_llama3(rope, original_context)?,
            Scaling::Yarn => this.read_yarn(rope, original_context, context)?,
            Scaling::LongRope => this.read_long_rope(rope, original_context, context)?,
        }
        let harmless = [
            "finetuned",
            "max_position_embeddings",
            Self::PARTIAL_ROTARY_FACTOR,
            "type",
        ];
        rope.refuse_unread(&harmless)?;
        Ok(this)
    }

    /// The part of a model's `context` for which these frequencies hold.
    pub fn usable(&self, context: usize) -> usize {
        self.max_context.map_or(context, |max| max.min(context))
    }

    pub fn pair_count(&self) -> usize {
        self.frequencies.len()
    }

    /// Divides the frequency of each pair by its factor.
    pub fn divide_frequencies(&mut self, factors: impl IntoIterator<Item = f64>) {
        for (frequency, factor) in self.frequencies.iter_mut().zip(factors) {
            *frequency /= factor as f32;
        }
    }

    pub fn scale_as_yarn(&mut self, yarn: &Yarn) {
        let rotary_dim = 2.0 * self.pair_count() as f64;
        let pair_with = |rotations: f64| {
            rotary_dim * (yarn.original_context as f64 / (rotations * TAU)).ln()
                / (2.0 * self.theta.ln())
        };
        let mut first = pair_with(yarn.beta_fast);
        let mut last = pair_with(yarn.beta_slow);
        if yarn.truncate {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(rotary_dim - 1.0);
        let span = if first == last {
            f64::EPSILON
        } else {
            last - first
        };
        self.blend(yarn.factor, |pair, _| (pair as f64 - first) / span);
        self.attention_factor = yarn_attention_factor(yarn.factor, 1.0);
    }

    fn read_yarn(&mut self, rope: &Config, original_context: usize, context: usize) -> Result<()> {
        let factor = rope.or("factor", context as f64 / original_context as f64)?;
        let beta_fast = rope.or("beta_fast", 32.0)?;
        let beta_slow = rope.or("beta_slow", 1.0)?;
        self.scale_as_yarn(&Yarn {
            factor,
            original_context,
            beta_fast,
            beta_slow,
            truncate: rope.or("truncate", true)?,
        });
        // Both are looked up, so that neither is later refused as unread.
        let has_mscale = rope.is_set("mscale");
        let has_mscale_all_dim = rope.is_set("mscale_all_dim");
        if has_mscale && has_mscale_all_dim {
            self.attention_factor = yarn_attention_factor(factor, rope.required("mscale")?)
                / yarn_attention_factor(factor, rope.required("mscale_all_dim")?);
        }
        self.attention_factor = rope.or("attention_factor", self.attention_factor)?;
        Ok(())
    }

    /// LongRoPE within the original context. Beyond it, the keys of all earlier tokens would have to
    /// be computed again with the long factors.
    fn read_long_rope(
        &mut self,
        rope: &Config,
        original_context: usize,
        context: usize,
    ) -> Result<()> {
        const FACTORS: &str = "short_factor";
        let factors: Vec<f64> = rope.required(FACTORS)?;
        if factors.len() != self.pair_count() {
            return Err(rope.invalid(FACTORS, format!("a list of {}", self.pair_count())));
        }
        rope.required::<Vec<f64>>("long_factor")?;
        self.divide_frequencies(factors);
        let original = original_context.max(2) as f64;
        let factor: f64 = rope.or("factor", context as f64 / original)?;
        let usual = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        self.attention_factor = rope.or("attention_factor", usual)?;
        self.max_context = Some(original_context);
        Ok(())
    }

    /// Llama 3's scaling: like YaRN, but its ramp is linear in the number of rotations.
    fn scale_as_llama3(&mut self, rope: &Config, original_context: usize) -> Result<()> {
        let low: f64 = rope.required("low_freq_factor")?;
        let high: f64 = rope.required("high_freq_factor")?;
        if high < low {
            return Err(rope.invalid("high_freq_factor", "at least `low_freq_factor`"));
        }
        let rotations = |frequency: f64| original_context as f64 * frequency / TAU;
        self.blend(rope.required("factor")?, |_, frequency| {
            (high - rotations(frequency)) / (high - low)
        });
        Ok(())
    }

    /// Interpolates each frequency toward itself divided by `factor`. `ramp` gives the weight of
    /// the divided one, from the index of the pair and its frequency.
    fn blend(&mut self, factor: f64, ramp: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let old = f64::from(*frequency);
            let interpolation = ramp(pair, old).clamp(0.0, 1.0);
            *frequency = (old * (1.0 - interpolation) + old / factor * interpolation) as f32;
        }
    }

    pub fn at<'g>(&self, positions: Expr<'g>) -> Rotation<'g> {
        let builder = positions.builder();
        builder.set_origin("rotary_emb");
        let constant = |shape: &[usize], values: Vec<f64>| {
            builder.constant(Tensor::from_floats(DType::F32, shape, values))
        };
        let frequencies = constant(
            &[self.pair_count()],
            self.frequencies.iter().copied().map(f64::from).collect(),
        );
        let angles = (positions.cast(DType::F32).unsqueeze(1) * frequencies)
            .unsqueeze(1)
            .unsqueeze(1);
        let cos = angles.unary(UnaryFn::Cos);
        Rotation {
            cos: if self.attention_factor == 1.0 {
                cos
            } else {
                cos * self.attention_factor
            },
            signed_sin: angles.unary(UnaryFn::Sin)
                * constant(&[2, 1], vec![-self.attention_factor, self.attention_factor]),
            style: self.style,
        }
    }
}

fn yarn_attention_factor(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}

impl<'g> Rotation<'g> {
    /// Rotates `[tokens, heads, head dim]`. Interleaved pairs come out in the NeoX layout, which
    /// changes no dot product of a query and a key.
    pub fn apply(self, x: Expr<'g>) -> Expr<'g> {
        x.builder().set_origin("rotary_emb");
        let tokens = x.dim(0);
        let heads = x.dim(1);
        let two = Dim::from(2_usize);
        let pairs = self.cos.dim(3);
        let rotary_dim = &two * &pairs;
        let rest = &x.dim(2) - &rotary_dim;
        let rotary_part = if rest.is(0) {
            x
        } else {
            x.slice(2, &Dim::ZERO, &rotary_dim, 1)
        };
        let halves = match self.style {
            RopeStyle::NeoX => rotary_part.reshape(&[tokens, heads, two.clone(), pairs]),
            RopeStyle::Interleaved => rotary_part
                .reshape(&[tokens, heads, pairs, two.clone()])
                .transpose_matrix(),
        };
        let rotated = (halves * self.cos + halves.slice(2, &Dim::ONE, &two, -1) * self.signed_sin)
            .reshape(&rotary_part.shape());
        if rest.is(0) {
            rotated
        } else {
            x.builder()
                .concat(&[rotated, x.slice(2, &rotary_dim, &rest, 1)], 2)
        }
    }
}
