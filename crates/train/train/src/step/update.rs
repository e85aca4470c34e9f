//! Builds the update of a step: unscaling, accumulation, clipping, the optimizer and the writes to
//! the variables.

use schwann_decompose::random::RandomSource;
use schwann_decompose::reduce::sum;
use schwann_decompose::{axes, widen};
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Name, Type};

use super::buckets::{Buckets, zero1_shard};
use super::{
    ACCUMULATOR, GRAD_NORM, GRADIENT_SAMPLE, ParamTensor, Phase, ROUNDING_KEY, scalar, state_name,
};
use crate::optimizer::{COEFFICIENTS, Coefficients, OptimizerState};
use crate::shard::element_count;
use crate::{MeshAxis, Objective};

/// The most elements in the sample of a gradient.
const SAMPLE_LEN: usize = 1024;

/// Turns the gradients of a step into the next values of its variables.
pub(super) struct Updater<'o, 'g> {
    pub objective: &'o Objective,
    pub phase: &'o Phase,
    builder: &'g Builder,
    /// The step's input of [scalars](scalar).
    scalars: Expr<'g>,
    /// Whether the step changes any variable. It is false if the loss or the gradient norm is not
    /// finite, and is the same on all ranks.
    pub is_applied: Expr<'g>,
}

fn element(vector: Expr<'_>, index: usize) -> Expr<'_> {
    vector.slice(0, &index.into(), &Dim::ONE, 1).reshape(&[])
}

impl<'o, 'g> Updater<'o, 'g> {
    pub fn new(objective: &'o Objective, phase: &'o Phase, scalars: Expr<'g>) -> Self {
        let skip = element(scalars, scalar::SKIP);
        Self {
            objective,
            phase,
            builder: scalars.builder(),
            scalars,
            is_applied: skip.compare(Comparison::Equal, scalars.scalar(0.0)),
        }
    }

    /// One of the step's [scalars](scalar).
    pub fn scalar(&self, index: usize) -> Expr<'g> {
        element(self.scalars, index)
    }

    /// Makes the writes that are built from now on depend on the scalar `x` being finite.
    pub fn require_finite(&mut self, x: Expr<'g>) {
        self.is_applied = self.is_applied.binary(BinaryFn::And, is_finite(x));
    }

    /// Replaces a variable by `next` of its last value, if the step is applied. Returns what the
    /// variable then holds.
    pub fn advance(
        &self,
        name: Name,
        ty: &Type,
        next: impl FnOnce(Expr<'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        let last = self.builder.variable(name.clone(), ty.clone());
        let next = self.if_applied(next(last), last).cast(ty.dtype);
        self.builder.output(name, next);
        next
    }

    fn if_applied(&self, next: Expr<'g>, last: Expr<'g>) -> Expr<'g> {
        // The kernels have no select for 16-bit types.
        self.is_applied.select(widen(next), widen(last))
    }

    /// Attributes the nodes that are built next to the update of `parameter`, and returns its name.
    fn enter(&self, parameter: usize) -> &'o Name {
        let name = &self.objective.parameters[parameter].name;
        self.builder.set_origin(format!("{name} (update)"));
        name
    }

    /// The `gradient` of `parameter` without the loss scale, plus what earlier steps have
    /// accumulated.
    pub fn total_gradient(&self, parameter: usize, gradient: Expr<'g>) -> ParamTensor<'g> {
        let accumulator = state_name(self.enter(parameter), ACCUMULATOR);
        let mut value = widen(gradient);
        if self.objective.scales_loss {
            value = value * self.scalar(scalar::UNSCALE).cast(value.dtype());
        }
        if let Phase::Accumulate
        | Phase::Update {
            has_accumulated: true,
            ..
        } = self.phase
        {
            value = self.builder.variable(accumulator, value.ty()) + value;
        }
        ParamTensor { parameter, value }
    }

    /// Updates a parameter by its total `gradient`, or stores that in the accumulator.
    pub fn apply(&self, gradient: ParamTensor<'g>) {
        let ParamTensor { parameter, value } = gradient;
        if let Phase::Update { .. } = self.phase {
            self.write_parameter(parameter, self.next_value(parameter, value));
        } else {
            let accumulator = state_name(self.enter(parameter), ACCUMULATOR);
            self.advance(accumulator, &value.ty(), |_| value);
        }
    }

    /// Applies the gradients that had to wait: those in `buckets` for the other replicas, or else
    /// the `deferred` ones for the norm or for other stages.
    pub fn finish(
        &mut self,
        mut buckets: Option<Buckets<'g>>,
        deferred: Vec<ParamTensor<'g>>,
        needs_norm: bool,
    ) {
        let mesh = &self.objective.config.mesh;
        let count = buckets.as_mut().map_or(1, Buckets::close);
        let read_bucket = |index: usize| match &buckets {
            Some(buckets) => buckets.reduced(index),
            None => deferred.clone(),
        };
        // Reading a bucket waits for its collective. So each is read only when it is applied,
        // unless all gradients are needed first.
        let mut read_early = Vec::new();
        if needs_norm || mesh.size(MeshAxis::Pipeline) > 1 {
            self.builder.set_origin("optimizer");
            read_early = (0..count).map(read_bucket).collect();
            self.sum_tied_gradients(&mut read_early);
        }
        let mut clip = None;
        if needs_norm {
            let norm = self.grad_norm(&read_early);
            self.builder.output(GRAD_NORM, norm);
            self.require_finite(norm);
            clip = self.clip_coefficient(norm);
        }

        let zero1_buckets = buckets.as_ref().filter(|_| mesh.zero1);
        let mut read_early = read_early.into_iter();
        let mut gathered = Vec::new();
        for index in 0..count {
            let mut shards = Vec::new();
            for mut gradient in read_early.next().unwrap_or_else(|| read_bucket(index)) {
                if let Some(clip) = clip {
                    gradient.value = gradient.value * clip.cast(gradient.value.dtype());
                }
                if zero1_buckets.is_some() {
                    shards.push(self.next_value(gradient.parameter, gradient.value));
                } else {
                    self.apply(gradient);
                }
            }
            if let Some(buckets) = zero1_buckets {
                gathered.push(buckets.all_gather(index, &shards));
            }
        }
        // The all-gathers are read last, so that they overlap with the updates of later buckets.
        if let Some(buckets) = zero1_buckets {
            for (index, gathered) in gathered.into_iter().enumerate() {
                for next in buckets.reassemble(index, gathered) {
                    self.write_parameter(next.parameter, next.value);
                }
            }
        }
    }

    /// All-reduces the gradients of the weights that several stages read. The order is that of
    /// their names, so that the stages agree on it.
    fn sum_tied_gradients(&self, buckets: &mut [Vec<ParamTensor<'g>>]) {
        if *self.phase == Phase::Accumulate {
            return;
        }
        let objective = self.objective;
        let mut gradients: Vec<_> = buckets.iter_mut().flatten().collect();
        gradients.sort_by_key(|gradient| gradient.parameter);
        for gradient in gradients {
            let name = &objective.parameters[gradient.parameter].name;
            let stages = &objective.shard.variables[name].stages;
            gradient.value = gradient
                .value
                .all_reduce(&objective.config.mesh.in_stages(stages));
        }
    }

    /// The L2 norm of all gradients on all ranks.
    fn grad_norm(&self, buckets: &[Vec<ParamTensor<'g>>]) -> Expr<'g> {
        let objective = self.objective;
        let mesh = &objective.config.mesh;
        let mut squares = Vec::new();
        for gradient in buckets.iter().flatten() {
            let name = &objective.parameters[gradient.parameter].name;
            let shard = objective.shard.optimizer_shard(name, mesh);
            // Replicated elements count once. While gradients accumulate they differ on every rank,
            // and the norm only has to show an overflow.
            if *self.phase == Phase::Accumulate || shard.is_some_and(|shard| shard.is_primary) {
                squares.push(sum_of_squares(gradient.value).cast(DType::F32).unsqueeze(0));
            }
        }
        // A rank may have nothing to count.
        squares.push(self.scalars.scalar(0.0).unsqueeze(0));
        sum(self.builder.concat(&squares, 0), &[0])
            .reshape(&[])
            .all_reduce(&mesh.world())
            .unary(UnaryFn::Sqrt)
    }

    /// What the gradients are multiplied by to clip their `norm`, as in `clip_grad_norm_`.
    fn clip_coefficient(&self, norm: Expr<'g>) -> Option<Expr<'g>> {
        if *self.phase == Phase::Accumulate {
            return None;
        }
        let limit = norm.scalar(self.objective.config.max_grad_norm?);
        Some((limit / (norm + 1e-6)).min(norm.scalar(1.0)))
    }

    /// The value of `parameter` after the step: all that this rank holds of it, or under ZeRO-1
    /// this replica's shard.
    fn next_value(&self, parameter: usize, gradient: Expr<'g>) -> Expr<'g> {
        let Phase::Update { rules, .. } = self.phase else {
            unreachable!("only an update has rules")
        };
        let name = self.enter(parameter);
        let parameter = &self.objective.parameters[parameter];
        let config = &self.objective.config;
        let mesh = &config.mesh;
        if config.samples_gradients {
            self.builder
                .output(state_name(name, GRADIENT_SAMPLE), sample(gradient));
        }
        let mut weight = self.builder.variable(name.clone(), parameter.ty.clone());
        let mut state = ParamState {
            updater: self,
            name,
            ty: gradient.ty(),
            sharded_along: Vec::new(),
        };
        if mesh.zero1 {
            weight = zero1_shard(
                weight,
                mesh.index(MeshAxis::Data),
                mesh.size(MeshAxis::Data),
            );
            state.sharded_along.push(MeshAxis::Data);
        }
        if self.objective.shard.variables[name].is_split {
            state.sharded_along.push(MeshAxis::Tensor);
        }

        let first = scalar::COUNT + parameter.group * COEFFICIENTS;
        let coefficients = Coefficients::from_array(std::array::from_fn(|index| {
            self.scalar(first + index).cast(gradient.dtype())
        }));
        let mut next = rules[parameter.group].apply(widen(weight), gradient, coefficients, &state);
        if parameter.ty.dtype == DType::BF16 {
            // The stream depends only on the name, so ranks that hold the same elements round
            // alike.
            let stream = config.groups.range(..name.clone()).count();
            next =
                round_stochastically(next, RandomSource::new(self.builder, ROUNDING_KEY, stream));
        }
        self.if_applied(next, weight)
    }

    /// Writes the `next` value of `parameter`, and clears its accumulator.
    fn write_parameter(&self, parameter: usize, next: Expr<'g>) {
        let name = self.enter(parameter);
        let dtype = self.objective.parameters[parameter].ty.dtype;
        self.builder.output(name.clone(), next.cast(dtype));
        if let Phase::Update {
            has_accumulated: true,
            ..
        } = self.phase
        {
            self.advance(state_name(name, ACCUMULATOR), &next.ty(), |sum| {
                sum.scalar(0.0).broadcast(&next.shape())
            });
        }
    }
}

/// The optimizer's state for one parameter.
struct ParamState<'u, 'g> {
    updater: &'u Updater<'u, 'g>,
    name: &'u Name,
    /// The type of each moment.
    ty: Type,
    /// The axes of the mesh along which ranks update different elements of the parameter.
    sharded_along: Vec<MeshAxis>,
}

impl<'g> OptimizerState<'g> for ParamState<'_, 'g> {
    fn advance(&self, moment: &str, next: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        self.updater
            .advance(state_name(self.name, moment), &self.ty, next)
    }

    fn norm(&self, x: Expr<'g>) -> Expr<'g> {
        let ranks = self
            .updater
            .objective
            .config
            .mesh
            .group(&self.sharded_along);
        sum_of_squares(x).all_reduce(&ranks).unary(UnaryFn::Sqrt)
    }
}

/// Rounds `x` to one of the two `bfloat16` values around it, so that the expected value is `x`.
/// Rounding to the nearest would lose every update below half an ulp.
fn round_stochastically<'g>(x: Expr<'g>, random: RandomSource<'g>) -> Expr<'g> {
    /// A value times this is 0.6 to 1.2 ulps, so adding or subtracting that and rounding gives the
    /// value's neighbour.
    const TO_NEIGHBOUR: f64 = 0.6 / 128.0;
    let round = |x: Expr<'g>| x.cast(DType::BF16).cast(DType::F32);
    let nearest = round(x);
    let abs = |x: Expr<'g>| x.unary(UnaryFn::Abs);
    let unit = abs(nearest) * TO_NEIGHBOUR;
    let other = round(nearest + x.compare(Comparison::Less, nearest).select(-unit, unit));
    (random.uniform(&x.shape()) * abs(other - nearest))
        .compare(Comparison::Less, abs(x - nearest))
        .select(other, nearest)
}

fn is_finite(x: Expr<'_>) -> Expr<'_> {
    let x = widen(x.reshape(&[]));
    x.unary(UnaryFn::Abs)
        .compare(Comparison::Less, x.scalar(f64::INFINITY))
}

fn sum_of_squares(x: Expr<'_>) -> Expr<'_> {
    // Rows are summed first, because threads can do that in parallel.
    let rows = sum(x * x, &(1..x.rank()).collect::<Vec<_>>());
    sum(axes::merge(rows, 0..rows.rank()), &[0]).reshape(&[])
}

/// At most [`SAMPLE_LEN`] evenly spaced elements of `x`.
fn sample(x: Expr<'_>) -> Expr<'_> {
    let count = element_count(&x.ty());
    // The stride is odd, so that the sample does not stay in one column.
    let stride = count.div_ceil(SAMPLE_LEN) | 1;
    x.reshape(&[count.into()])
        .slice(0, &Dim::ZERO, &count.div_ceil(stride).into(), stride as i64)
}
