//! From gradients to the next values of the variables.

use schwann_decompose::random::RandomSource;
use schwann_decompose::reduce::sum;
use schwann_decompose::{axes, widen};
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Name, Type};

use crate::buckets::{Buckets, piece_of};
use crate::optimizer::COEFFICIENTS;
use crate::step::{NORM, Phase, ROUNDING, SAMPLED, SUM, companion, setting};
use crate::{Axis, Objective};

/// The most elements of a gradient that are given out as a sample.
const SAMPLE: usize = 1024;

/// Each with the place of its parameter.
type Gradients<'g> = Vec<(usize, Expr<'g>)>;

pub(crate) struct Updater<'o, 'g> {
    pub objective: &'o Objective,
    pub phase: &'o Phase,
    builder: &'g Builder,
    settings: Expr<'g>,
    /// Whether anything changes. All ranks agree on it.
    pub is_taken: Expr<'g>,
}

impl<'o, 'g> Updater<'o, 'g> {
    pub fn new(objective: &'o Objective, phase: &'o Phase, settings: Expr<'g>) -> Self {
        let this = Self {
            objective,
            phase,
            builder: settings.builder(),
            settings,
            is_taken: settings,
        };
        Self {
            is_taken: this
                .setting(setting::VETO)
                .compare(Comparison::Equal, settings.scalar(0.0)),
            ..this
        }
    }

    pub fn setting(&self, place: usize) -> Expr<'g> {
        self.settings
            .slice(0, &place.into(), &Dim::ONE, 1)
            .reshape(&[])
    }

    /// Updates a variable, if the step is taken, and gives what it then holds.
    pub fn advance(
        &self,
        name: Name,
        ty: &Type,
        next: impl FnOnce(Expr<'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        let last = self.builder.variable(name.clone(), ty.clone());
        let next = self.if_taken(next(last), last).cast(ty.dtype);
        self.builder.output(name, next);
        next
    }

    fn if_taken(&self, next: Expr<'g>, last: Expr<'g>) -> Expr<'g> {
        // Kernels choose only between whole words.
        self.is_taken.select(widen(next), widen(last))
    }

    fn name(&self, place: usize) -> &'o Name {
        let name = &self.objective.parameters[place].name;
        self.builder.set_origin(format!("{name} (update)"));
        name
    }

    /// The gradient of parameter `place` without the loss scale, and with the sum of any earlier
    /// ones.
    pub fn whole(&self, place: usize, gradient: Expr<'g>) -> Expr<'g> {
        let name = companion(self.name(place), SUM);
        let mut gradient = widen(gradient);
        if self.objective.scales_loss {
            gradient = gradient * self.setting(setting::UNSCALE).cast(gradient.dtype());
        }
        let has_sum = matches!(
            self.phase,
            Phase::Accumulate | Phase::Update { has_sums: true, .. }
        );
        if has_sum {
            self.builder.variable(name, gradient.ty()) + gradient
        } else {
            gradient
        }
    }

    /// Saves up the `gradient` of a parameter, or updates that.
    pub fn apply(&self, place: usize, gradient: Expr<'g>) {
        match self.phase {
            Phase::Update { .. } => self.replace(place, self.next(place, gradient)),
            _ => {
                _ = self.advance(companion(self.name(place), SUM), &gradient.ty(), |_| {
                    gradient
                })
            }
        }
    }

    /// Applies the gradients that had to wait: for other ranks, or because it `measures` them
    /// first.
    pub fn finish(
        &mut self,
        mut buckets: Option<Buckets<'g>>,
        waiting: Gradients<'g>,
        measures: bool,
    ) {
        let recipe = &self.objective.recipe;
        let mesh = &self.objective.recipe.mesh;
        let count = buckets.as_mut().map_or(1, Buckets::close);
        let lot = |lot: usize| {
            buckets
                .as_ref()
                .map_or_else(|| waiting.clone(), |buckets| buckets.sums(lot))
        };
        // As long as it can, each bucket is read only when it is applied.
        let mut lots: Vec<Option<Gradients>> = vec![None; count];
        if measures || mesh.size(Axis::Pipeline) > 1 {
            self.builder.set_origin("optimizer");
            lots = (0..count).map(|index| Some(lot(index))).collect();
            self.add_ties(lots.iter_mut().flatten().flatten().collect());
        }
        let mut factor = None;
        if measures {
            let norm = self.norm(lots.iter().flatten().flatten());
            self.builder.output(NORM, norm);
            self.is_taken = self.is_taken.binary(BinaryFn::And, is_finite(norm));
            let clip = recipe.clip.filter(|_| *self.phase != Phase::Accumulate);
            factor = clip.map(|most| (norm.scalar(most) / (norm + 1e-6)).min(norm.scalar(1.0)));
        }

        let pieces = buckets.as_ref().filter(|_| mesh.divides_optimizer);
        let mut gathered = Vec::new();
        for (index, own) in lots.into_iter().enumerate() {
            let clipped = own
                .unwrap_or_else(|| lot(index))
                .into_iter()
                .map(|(place, gradient)| {
                    (
                        place,
                        factor.map_or(gradient, |factor| gradient * factor.cast(gradient.dtype())),
                    )
                });
            match pieces {
                Some(buckets) => gathered.push(
                    buckets.share(
                        index,
                        &clipped
                            .map(|(place, own)| self.next(place, own))
                            .collect::<Vec<_>>(),
                    ),
                ),
                None => {
                    for (place, gradient) in clipped {
                        self.apply(place, gradient);
                    }
                }
            }
        }
        for (buckets, (index, own)) in pieces
            .into_iter()
            .cycle()
            .zip(gathered.into_iter().enumerate())
        {
            for (place, next) in buckets.reassemble(index, own) {
                self.replace(place, next);
            }
        }
    }

    /// Sums the gradients of the weights that several stages read, in an order that those agree on.
    fn add_ties(&self, mut gradients: Vec<&mut (usize, Expr<'g>)>) {
        gradients.sort_by_key(|(place, _)| *place);
        for (place, gradient) in gradients
            .into_iter()
            .filter(|_| *self.phase != Phase::Accumulate)
        {
            let stages =
                &self.objective.portion.variables[&self.objective.parameters[*place].name].stages;
            *gradient = gradient.all_reduce(&self.objective.recipe.mesh.in_stages(stages));
        }
    }

    /// The length of the gradients of all ranks, as one vector.
    fn norm<'a>(&self, gradients: impl Iterator<Item = &'a (usize, Expr<'g>)>) -> Expr<'g>
    where
        'g: 'a,
    {
        let objective = self.objective;
        let mesh = &self.objective.recipe.mesh;
        // What is being saved up differs between all ranks, and only has to be finite.
        let counts = |place: usize| {
            let holding = objective
                .portion
                .holding(&objective.parameters[place].name, true, mesh);
            *self.phase == Phase::Accumulate || holding.is_some_and(|own| own.is_first)
        };
        let squares = gradients
            .filter(|&&(place, _)| counts(place))
            .map(|&(_, gradient)| square(gradient).cast(DType::F32));
        let squares: Vec<Expr> = squares
            .chain([self.settings.scalar(0.0)])
            .map(|own| own.unsqueeze(0))
            .collect();
        sum(self.builder.concat(&squares, 0), &[0])
            .reshape(&[])
            .all_reduce(&mesh.all())
            .unary(UnaryFn::Sqrt)
    }

    /// What this rank computes of a parameter after the step: all that it has, or under ZeRO-1 its
    /// piece of that.
    fn next(&self, place: usize, gradient: Expr<'g>) -> Expr<'g> {
        let Phase::Update { rules, .. } = self.phase else {
            unreachable!("only an update has rules")
        };
        let name = self.name(place);
        let own = &self.objective.parameters[place];
        let wide = gradient.ty();
        let recipe = &self.objective.recipe;
        let mesh = &self.objective.recipe.mesh;
        if recipe.samples {
            self.builder
                .output(companion(name, SAMPLED), sample(gradient));
        }
        let mut weight = self.builder.variable(name.clone(), own.ty.clone());
        let mut apart = Vec::new();
        if mesh.divides_optimizer {
            weight = piece_of(weight, mesh.place(Axis::Data), &mesh.group(&[Axis::Data]));
            apart.push(Axis::Data);
        }
        if self.objective.portion.variables[name].is_split {
            apart.push(Axis::Tensor);
        }

        let rule = rules[own.group];
        let first = setting::COUNT + own.group * COEFFICIENTS;
        let coefficients =
            std::array::from_fn(|index| self.setting(first + index).cast(wide.dtype));
        let length = |x: Expr<'g>| {
            square(x)
                .all_reduce(&mesh.group(&apart))
                .unary(UnaryFn::Sqrt)
        };
        let next = rule.apply(
            [widen(weight), gradient],
            coefficients,
            &length,
            &mut |moment, next| self.advance(companion(name, rule.moments()[moment]), &wide, next),
        );
        // Ranks that have the same elements draw the same numbers.
        let draws = || {
            RandomSource::new(
                self.builder,
                ROUNDING,
                recipe.groups.range(..name.clone()).count(),
            )
        };
        self.if_taken(
            if own.ty.dtype == DType::BF16 {
                rounded_at_random(next, draws())
            } else {
                next
            },
            weight,
        )
    }

    /// Gives a parameter its `next` value, and clears its sum.
    fn replace(&self, place: usize, next: Expr<'g>) {
        let name = self.name(place);
        self.builder.output(
            name.clone(),
            next.cast(self.objective.parameters[place].ty.dtype),
        );
        if let Phase::Update { has_sums: true, .. } = self.phase {
            self.advance(companion(name, SUM), &next.ty(), |sum| {
                sum.scalar(0.0).broadcast(&next.shape())
            });
        }
    }
}

/// One of the two `bfloat16` around `x`, with `x` as the expected value. Rounding to the nearest
/// would lose every update that is below half a unit.
fn rounded_at_random<'g>(x: Expr<'g>, draws: RandomSource<'g>) -> Expr<'g> {
    /// Times a number, this is 0.6 to 1.2 of the distance to either neighbour, and so rounds to
    /// that neighbour.
    const TO_NEIGHBOUR: f64 = 0.6 / 128.0;
    let round = |x: Expr<'g>| x.cast(DType::BF16).cast(DType::F32);
    let nearest = round(x);
    let abs = |x: Expr<'g>| x.unary(UnaryFn::Abs);
    let unit = abs(nearest) * TO_NEIGHBOUR;
    let other = round(nearest + x.compare(Comparison::Less, nearest).select(-unit, unit));
    (draws.uniform(&x.shape()) * abs(other - nearest))
        .compare(Comparison::Less, abs(x - nearest))
        .select(other, nearest)
}

pub(crate) fn is_finite(x: Expr<'_>) -> Expr<'_> {
    let x = widen(x.reshape(&[]));
    x.unary(UnaryFn::Abs)
        .compare(Comparison::Less, x.scalar(f64::INFINITY))
}

/// The sum of the squares.
fn square(x: Expr<'_>) -> Expr<'_> {
    // Rows first, which the threads can share.
    let rows = sum(x * x, &(1..x.rank()).collect::<Vec<_>>());
    sum(axes::merge(rows, 0..rows.rank()), &[0]).reshape(&[])
}

/// Evenly spaced elements.
fn sample(x: Expr<'_>) -> Expr<'_> {
    let count = x.ty().count().as_size().expect("a weight has a fixed size");
    // An odd step, so that it does not stay in one column.
    let step = count.div_ceil(SAMPLE) | 1;
    x.reshape(&[count.into()])
        .slice(0, &Dim::ZERO, &count.div_ceil(step).into(), step as i64)
}
