//! Measures a choice of types on samples, and widens layers until the error is within a budget.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use schwann_compiler::{Format, Layer, Precision};
use schwann_ir::{Dim, Graph, Name, Op, Sizes};

use super::accuracy::{Accuracy, ErrorStats, LayerError};
use super::samples::{Feed, run};
use super::with_precision;
use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, value};

/// The share of a budget that the samples may use up. The rest is for inputs that are worse than
/// all of them.
const MARGIN: f64 = 0.8;
/// The number of samples on which layers are compared and time is taken.
const PROBES: usize = 2;

pub(super) struct Tuner<'a> {
    /// The reference: the model in `f32`.
    pub exact: &'a Model,
    /// The model with the weights as they will be stored, and all arithmetic in `f32`.
    pub wide: &'a Model,
    pub samples: Feed<'a>,
}

/// A layer that is to be narrow.
struct Candidate {
    name: Name,
    format: Format,
    /// The layer's number of multiplications, roughly.
    work: f64,
    /// The model's error with only this layer narrow.
    error: f64,
}

impl Tuner<'_> {
    /// Compiles the model at `precision`, or as close to it as `budget` allows, and measures it.
    pub(crate) fn tune(
        &self,
        precision: Precision,
        budget: Option<f64>,
    ) -> Result<(Model, Accuracy), Error> {
        if self.samples.count() == 0 {
            return Err(Cause::NoSamples.into());
        }
        self.expect_usable_reference()?;
        let mut layers = self.candidates(&precision)?;
        let (model, stats) = match budget {
            Some(budget) => self.within(budget, precision, &mut layers)?,
            None => self.attempt(precision, f64::INFINITY)?,
        };
        layers.sort_by(|a, b| b.error.total_cmp(&a.error));
        let worst = layers.iter().take(5).map(|layer| LayerError {
            layer: layer.name.to_string(),
            error: layer.error,
        });
        let accuracy = Accuracy {
            samples: self.samples.count(),
            error: stats.error,
            mismatch_rate: stats.mismatch_rate,
            top1_agreement: stats.top1_agreement(),
            kl_divergence: None,
            speedup: self.speedup(&model)?,
            worst_layers: worst.collect(),
            max_error: budget,
            isa: model.context.processor(),
            release: crate::VERSION.into(),
        };
        Ok((model, accuracy))
    }

    /// An error means nothing against answers that change by themselves, or that hold no number but
    /// zero.
    fn expect_usable_reference(&self) -> Result<(), Error> {
        let [first, second] = self.samples.run(0, [self.exact; 2])?;
        let mut stats = ErrorStats::default();
        stats.add(&self.exact.usual.graph, first, second);
        if stats.worst() > 0.0 {
            return Err(Cause::Unrepeatable.into());
        }
        for index in 0..self.samples.count() {
            let [outputs] = self.samples.run(index, [self.exact])?;
            let tensors = outputs
                .into_values()
                .flat_map(|(_, value)| value.into_tensors());
            if tensors
                .flat_map(|tensor| tensor.0.floats())
                .any(f64::is_normal)
            {
                return Ok(());
            }
        }
        Err(Cause::BlankSamples.into())
    }

    /// Compiles the model at `precision`.
    fn compile(&self, precision: Precision) -> Result<Model, Error> {
        Model::assemble(
            with_precision(&self.wide.definition, precision),
            self.wide.store(),
            &self.wide.context,
        )
    }

    /// Measures the model at `precision`. It stops at the first sample whose error is above
    /// `limit`.
    fn attempt(&self, precision: Precision, limit: f64) -> Result<(Model, ErrorStats), Error> {
        let model = self.compile(precision)?;
        let mut stats = ErrorStats::default();
        for index in 0..self.samples.count() {
            let [actual, expected] = self.samples.run(index, [&model, self.exact])?;
            stats.add(&self.exact.usual.graph, actual, expected);
            if stats.worst() > limit {
                break;
            }
        }
        Ok((model, stats))
    }

    /// The indices of a few samples, spread over all of them.
    fn probes(&self) -> impl Iterator<Item = usize> {
        (0..self.samples.count()).step_by(self.samples.count().div_ceil(PROBES))
    }

    /// The layers that `precision` makes narrow, each with the error that it causes alone.
    fn candidates(&self, precision: &Precision) -> Result<Vec<Candidate>, Error> {
        let expected = self
            .probes()
            .map(|index| self.samples.run(index, [self.wide]))
            .collect::<Result<Vec<_>, _>>()?;
        let sample = self.samples.read(0)?;
        let mut layers = BTreeMap::new();
        // A size that depends on data is most likely a number of tokens.
        let unknown = sample
            .iter()
            .map(|(_, tensor)| tensor.0.len())
            .min()
            .unwrap_or(1);
        let inputs = value::from_tensors(sample.iter().map(|(name, tensor)| (name, tensor)));
        let sizes = Signature(&self.wide.definition)
            .bind(&self.wide.inputs, inputs)
            .map_or_else(|_| Sizes::default(), |(_, sizes)| sizes);
        let size = |dim: &Dim| dim.eval(&sizes).map_or(unknown as f64, |size| size as f64);
        let format =
            |layer: &Layer| precision.format_of(layer, self.wide.context.backends().primary());
        list_layers(&self.wide.usual.graph, &format, &size, &mut layers);

        for layer in layers.values_mut() {
            let alone = self.compile(Precision {
                exceptions: [(layer.name.clone(), layer.format)].into(),
                ..Precision::default()
            })?;
            let mut stats = ErrorStats::default();
            for (index, [expected]) in self.probes().zip(&expected) {
                let [actual] = self.samples.run(index, [&alone])?;
                stats.add(&self.exact.usual.graph, actual, expected.clone());
            }
            layer.error = stats.worst();
        }
        Ok(layers.into_values().collect())
    }

    /// Widens as few layers as will do, first those that remove the most error for their work.
    fn within(
        &self,
        budget: f64,
        mut precision: Precision,
        layers: &mut [Candidate],
    ) -> Result<(Model, ErrorStats), Error> {
        // A layer that did no harm at all to a float was not really tried, as in a branch that was
        // not taken.
        let graph = &self.exact.usual.graph;
        let gives_floats = graph
            .outputs()
            .iter()
            .any(|port| graph.ty(port.value).dtype.is_float());
        for layer in layers
            .iter_mut()
            .filter(|layer| gives_floats && layer.error == 0.0)
        {
            layer.format = Format::F32;
            precision.exceptions.insert(layer.name.clone(), Format::F32);
        }
        // The errors of layers add up as squares.
        let gain = |layer: &Candidate| layer.error.powi(2) / layer.work.max(1.0);
        layers.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
        let to_int16 = layers
            .iter()
            .filter(|layer| layer.format == Format::Int8)
            .map(|layer| (layer, Format::Int16));
        let moves: Vec<_> = to_int16
            .chain(layers.iter().map(|layer| (layer, Format::F32)))
            .collect();
        let after = |count: usize| {
            let mut widened = precision.clone();
            widened.exceptions.extend(
                moves[..count]
                    .iter()
                    .map(|(layer, format)| (layer.name.clone(), *format)),
            );
            self.attempt(widened, MARGIN * budget)
        };

        // Bisects the number of moves, after a first try with none. `enough` is the fewest that are
        // known to keep to the budget.
        let mut least = 0;
        let mut enough = moves.len() + 1;
        let mut count = 0;
        let mut best = None;
        loop {
            let (model, stats) = after(count)?;
            if stats.worst() <= MARGIN * budget {
                enough = count;
                best = Some((model, stats));
            } else if count == moves.len() {
                return Err(Cause::OverBudget {
                    budget,
                    error: stats.worst(),
                    weights: model.definition.weights,
                }
                .into());
            } else {
                least = count + 1;
            }
            if least == enough {
                return Ok(best.expect("the last move is never too few"));
            }
            count = least.midpoint(enough);
        }
    }

    fn speedup(&self, model: &Model) -> Result<f64, Error> {
        const ROUNDS: usize = 3;
        let mut exact_total = Duration::from_nanos(1);
        let mut narrow_total = Duration::from_nanos(1);
        for index in self.probes() {
            let sample = self.samples.read(index)?;
            let time = |model| {
                let start = Instant::now();
                run(model, &sample).map(|_| start.elapsed())
            };
            let mut exact_best = Duration::MAX;
            let mut narrow_best = Duration::MAX;
            for _ in 0..ROUNDS {
                exact_best = exact_best.min(time(self.exact)?);
                narrow_best = narrow_best.min(time(model)?);
            }
            exact_total += exact_best;
            narrow_total += narrow_best;
        }
        Ok(exact_total.div_duration_f64(narrow_total))
    }
}

/// Adds each layer of `graph` that `format` makes narrow to `layers`, with its work.
fn list_layers(
    graph: &Graph,
    format: &dyn Fn(&Layer) -> Format,
    size: &dyn Fn(&Dim) -> f64,
    layers: &mut BTreeMap<Name, Candidate>,
) {
    for node in graph.nodes() {
        for region in node.op.regions() {
            list_layers(region, format, size, layers);
        }
        let Some(layer) = Layer::of(graph, node).filter(|layer| format(layer) != Format::F32)
        else {
            continue;
        };
        let result = &graph.ty(node.results[0]).shape;
        let right = &graph.ty(node.operands[1]).shape;
        let reduced = if let Op::Conv(_) = node.op {
            &right[1..]
        } else {
            &right[right.len() - 2..][..1]
        };
        let new = Candidate {
            name: layer.name.clone(),
            format: format(&layer),
            work: 0.0,
            error: 0.0,
        };
        layers.entry(layer.name).or_insert(new).work +=
            result.iter().chain(reduced).map(size).product::<f64>();
    }
}
