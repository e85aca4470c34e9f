//! Rotary position embeddings. Frequencies and angles are rounded to `f32` where transformers
//! rounds them, since at long positions that rounding shows.

use std::f64::consts::TAU;

use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr, Tensor};
use serde_json::Value;

use schwann_checkpoint::Result;
use schwann_checkpoint::{Config, Field};

/// Which elements of a head turn together.
#[derive(Clone, Copy)]
pub enum Pairs {
    /// Each of the first half with its match in the second.
    Halves,
    Neighbours,
}

/// How many times faster the first pair turns than one after the last would.
#[derive(Clone, Copy)]
pub struct Theta(f64);

impl Theta {
    pub const USUAL: Self = Self(10_000.0);
}

impl Field<'_> for Theta {
    fn expected() -> String {
        "a number above 1, up to 1e15".into()
    }

    fn parse(value: &Value) -> Option<Self> {
        f64::parse(value).filter(|&theta| theta > 1.0).map(Self)
    }
}

/// Turns the first elements of each head, pair by pair.
pub struct Rope {
    /// In radians for each position.
    frequencies: Vec<f32>,
    theta: f64,
    /// Scales what is turned.
    gain: f64,
    pairs: Pairs,
}

/// Slows down only the pairs that turned few times within the context of training.
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    /// The number of turns from which a pair keeps its speed.
    pub beta_fast: f64,
    /// The number of turns up to which it is slowed by all of `factor`.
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
    pairs: Pairs,
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear,
    Llama3,
    Yarn,
}

impl Rope {
    /// The field for the part of a head that turns. Each family has its own rule for it.
    pub const SHARE: &str = "partial_rotary_factor";

    /// `width`, if a head of `head_size` has that many elements and they make pairs. It follows
    /// from the field `key`.
    pub fn checked_width(
        config: &Config,
        key: &str,
        width: usize,
        head_size: usize,
    ) -> Result<usize> {
        if width == 0 || width % 2 == 1 || width > head_size {
            let comment = format!(
                "so {width} of a head's {head_size} elements would rotate; they must make pairs"
            );
            return Err(config.error(key, comment));
        }
        Ok(width)
    }

    pub fn new(width: usize, Theta(theta): Theta, pairs: Pairs) -> Self {
        let period = |pair: usize| theta.powf(((2 * pair) as f32 / width as f32).into()) as f32;
        Self {
            frequencies: (0..width / 2).map(|pair| period(pair).recip()).collect(),
            theta,
            gain: 1.0,
            pairs,
        }
    }

    /// The object that holds the settings: `rope_parameters`, or the older `rope_scaling`.
    pub fn parameters(config: &Config) -> Result<Config> {
        config.object(if config.is_set("rope_scaling") {
            "rope_scaling"
        } else {
            "rope_parameters"
        })
    }

    /// With the scaling that the config asks for. `theta` holds unless the parameters have their
    /// own.
    pub fn read(config: &Config, width: usize, theta: Theta, context: usize) -> Result<Self> {
        let rope = Self::parameters(config)?;
        let mut this = Self::new(width, rope.or("rope_theta", theta)?, Pairs::Halves);
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original_context = config.or(ORIGINAL, rope.or(ORIGINAL, context)?)?;
        let kinds = [
            ("default", Scaling::None),
            ("linear", Scaling::Linear),
            ("llama3", Scaling::Llama3),
            ("yarn", Scaling::Yarn),
        ];
        match rope.choice(rope.either("type", "rope_type"), "default", &kinds)? {
            Scaling::None => {}
            Scaling::Linear => this.slow_down(std::iter::repeat(rope.required("factor")?)),
            Scaling::Llama3 => this.scale_as_llama3(&rope, original_context)?,
            Scaling::Yarn => this.read_yarn(&rope, original_context, context)?,
        }
        rope.refuse_unread(&["finetuned", Self::SHARE, "type"])?;
        Ok(this)
    }

    pub fn pair_count(&self) -> usize {
        self.frequencies.len()
    }

    /// Divides the frequency of each pair by its factor.
    pub fn slow_down(&mut self, factors: impl IntoIterator<Item = f64>) {
        for (frequency, factor) in self.frequencies.iter_mut().zip(factors) {
            *frequency /= factor as f32;
        }
    }

    pub fn scale_as_yarn(&mut self, yarn: &Yarn) {
        let width = 2.0 * self.pair_count() as f64;
        let pair_with = |turns: f64| {
            width * (yarn.original_context as f64 / (turns * TAU)).ln() / (2.0 * self.theta.ln())
        };
        let first = pair_with(yarn.beta_fast);
        let last = pair_with(yarn.beta_slow);
        let (first, last) = if yarn.truncate {
            (first.floor(), last.ceil())
        } else {
            (first, last)
        };
        let first = first.max(0.0);
        let last = last.min(width - 1.0);
        let span = if first == last {
            f64::EPSILON
        } else {
            last - first
        };
        self.blend(yarn.factor, |pair, _| (pair as f64 - first) / span);
        self.gain = yarn_gain(yarn.factor, 1.0);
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
        if [rope.is_set("mscale"), rope.is_set("mscale_all_dim")] == [true; 2] {
            self.gain = yarn_gain(factor, rope.required("mscale")?)
                / yarn_gain(factor, rope.required("mscale_all_dim")?);
        }
        self.gain = rope.or("attention_factor", self.gain)?;
        Ok(())
    }

    /// As YaRN, but the ramp is straight in the number of turns.
    fn scale_as_llama3(&mut self, rope: &Config, original_context: usize) -> Result<()> {
        let low: f64 = rope.required("low_freq_factor")?;
        let high: f64 = rope.required("high_freq_factor")?;
        if high < low {
            return Err(rope.invalid("high_freq_factor", "at least `low_freq_factor`"));
        }
        let turns = |frequency: f64| original_context as f64 * frequency / TAU;
        self.blend(rope.required("factor")?, |_, frequency| {
            (high - turns(frequency)) / (high - low)
        });
        Ok(())
    }

    /// Moves each frequency toward its `factor`th, by the part that `ramp` gives for the pair and
    /// that frequency.
    fn blend(&mut self, factor: f64, ramp: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let old = f64::from(*frequency);
            let slowed = ramp(pair, old).clamp(0.0, 1.0);
            *frequency = (old * (1.0 - slowed) + old / factor * slowed) as f32;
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
            cos: if self.gain == 1.0 {
                cos
            } else {
                cos * self.gain
            },
            signed_sin: angles.unary(UnaryFn::Sin) * constant(&[2, 1], vec![-self.gain, self.gain]),
            pairs: self.pairs,
        }
    }
}

fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl<'g> Rotation<'g> {
    /// Turns `[tokens, heads, size]`. Neighbours come out as halves, which changes no product of a
    /// query and a key.
    pub fn apply(self, x: Expr<'g>) -> Expr<'g> {
        x.builder().set_origin("rotary_emb");
        let tokens = x.dim(0);
        let heads = x.dim(1);
        let two = Dim::from(2_usize);
        let pairs = self.cos.dim(3);
        let width = &two * &pairs;
        let rest = &x.dim(2) - &width;
        let turning = if rest.is(0) {
            x
        } else {
            x.slice(2, &Dim::ZERO, &width, 1)
        };
        let halves = match self.pairs {
            Pairs::Halves => turning.reshape(&[tokens, heads, two.clone(), pairs]),
            Pairs::Neighbours => turning
                .reshape(&[tokens, heads, pairs, two.clone()])
                .transpose_matrix(),
        };
        let turned = (halves * self.cos + halves.slice(2, &Dim::ONE, &two, -1) * self.signed_sin)
            .reshape(&turning.shape());
        if rest.is(0) {
            turned
        } else {
            x.builder()
                .concat(&[turned, x.slice(2, &width, &rest, 1)], 2)
        }
    }
}
