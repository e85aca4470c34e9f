//! Narrow arithmetic: what was asked for, and what a model ends up with.

mod accuracy;
mod samples;
mod tuning;

use std::collections::BTreeMap;

pub use accuracy::{Accuracy, LayerError};
pub use samples::Samples;
use schwann_artifact::Definition;
use schwann_compiler::{Format, Layer, Precision, QuantizationPlan, WeightFormat};
use schwann_cpu::{Target, quantize_weights};
use schwann_ir::{DType, Graph, Node, Op};
use schwann_plan::DotType;
use schwann_runtime::{Device, ExecutionContext, Store};
use serde::Serialize;
use tuning::Tuner;

use crate::error::Cause;
#[cfg(feature = "llm")]
use crate::llm::{calibration::calibrate, divergence};
use crate::options::Choice;
use crate::{Error, Model, language};

/// The key of the measured [`Accuracy`] in an artifact's metadata.
const ACCURACY: &str = "accuracy";

/// Which matmuls and convolutions round their operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AutoCast {
    None,
    /// Those that have weights as an operand.
    WithWeights,
    /// All outside attention.
    All,
}

/// The options that concern precision.
#[derive(Clone, Debug, Default)]
pub(crate) struct PrecisionOptions {
    pub auto_cast: Option<AutoCast>,
    pub auto_cast_type: Option<Format>,
    pub weights: Option<WeightFormat>,
    pub samples: Option<Samples>,
    pub max_error: Option<f64>,
}

impl PrecisionOptions {
    /// Compiles `definition` and `store` at the precision that the options ask for, for use on
    /// `target`. What the options leave open stays as the definition has it. Without samples the
    /// model is made by `assemble`, and with samples by the tuner.
    pub(crate) fn compile(
        &self,
        mut definition: Definition,
        mut store: Store,
        context: &ExecutionContext,
        target: Target,
        assemble: impl FnOnce(Definition, Store) -> Result<Model, Error>,
    ) -> Result<Model, Error> {
        let has_fast_int8 = context.device.is_none() && target.int8_dot_type().is_some();
        let precision = self.precision(has_fast_int8)?;
        let weights = self.weights(definition.weights)?;
        self.check_budget()?;
        let original = match &self.samples {
            Some(_) if definition.weights != WeightFormat::F32 => {
                return Err(Cause::AlreadyQuantized(definition.weights).into());
            }
            Some(samples) if samples.count == 0 => return Err(Cause::NoSamples.into()),
            Some(_) => Some((
                with_precision(&definition, Precision::default()),
                store.clone(),
            )),
            None => None,
        };
        let is_language = definition.metadata.contains_key(language::MODEL_CONFIG);
        if is_language && self.max_error.is_some() {
            return Err(Cause::LanguageBudget.into());
        }

        if weights != definition.weights {
            let mut plain = store
                .plain_weights(context.machine)
                .map_err(Cause::Prepare)?;
            drop(store);
            let (plan, statistics) = match is_language {
                #[cfg(feature = "llm")]
                true => calibrate(&definition, &plain, weights, self.samples.as_ref(), context)?,
                _ => (
                    QuantizationPlan::plain(&definition.graph, weights),
                    BTreeMap::new(),
                ),
            };
            let graph = &definition.graph;
            definition = Definition {
                graph: quantize_weights(graph, &mut plain, plan, statistics, context.machine),
                weights,
                ..definition
            };
            definition.metadata.remove(ACCURACY);
            store = Store::borrowing(plain);
            // The artifact of a language model gets the arithmetic that its checkpoint would.
            if is_language && definition.precision == Precision::default() {
                let is_quantized = matches!(weights, WeightFormat::Int8 | WeightFormat::Int4);
                definition.precision = language::default_precision(is_quantized);
            }
        }
        if let Some(precision) = precision.filter(|precision| *precision != definition.precision) {
            definition = with_precision(&definition, precision);
        }
        let Some((samples, (exact, exact_store))) = self.samples.as_ref().zip(original) else {
            return assemble(definition, store);
        };
        #[cfg(feature = "llm")]
        if is_language {
            let model = Model::assemble(definition, store, context)?;
            let (model, accuracy) = divergence::measure(model, exact, exact_store, samples)?;
            return Ok(with_accuracy(model, &accuracy));
        }

        let exact = Model::assemble(exact, exact_store, context)?;
        let wide = match weights {
            WeightFormat::F32 => None,
            _ => Some(Model::assemble(
                with_precision(&definition, Precision::default()),
                store,
                context,
            )?),
        };
        let wide = wide.as_ref().unwrap_or(&exact);
        let feed = samples.for_subject_of(&exact);
        let tuner = Tuner {
            exact: samples.subject(&exact)?,
            wide: samples.subject(wide)?,
            samples: feed,
        };
        let (tuned, accuracy) = tuner.tune(definition.precision.clone(), self.max_error)?;
        let definition = with_precision(&definition, tuned.definition.precision.clone());
        let model = Model::assemble(definition, tuned.store(), context)?;
        Ok(with_accuracy(model, &accuracy))
    }

    fn check_budget(&self) -> Result<(), Cause> {
        match self.max_error {
            Some(budget) if !(budget > 0.0 && budget.is_finite()) => Err(Cause::Budget(budget)),
            Some(_) if self.samples.is_none() => Err(Cause::BudgetWithoutSamples),
            _ => Ok(()),
        }
    }

    /// The precision that the options ask for, if they ask for one. `has_fast_int8` says whether
    /// the processor multiplies fastest in 8 bits.
    pub(crate) fn precision(&self, has_fast_int8: bool) -> Result<Option<Precision>, Cause> {
        let scope = match self.auto_cast {
            Some(scope) => scope,
            None if self.auto_cast_type.is_some() || self.max_error.is_some() => {
                AutoCast::WithWeights
            }
            None => return Ok(None),
        };
        let format = match self.auto_cast_type.unwrap_or(Format::Auto) {
            // A budget makes it safe to start from the fastest.
            Format::Auto if self.max_error.is_some() && has_fast_int8 => Format::Int8,
            Format::Auto => Format::Auto,
            _ if scope == AutoCast::None => return Err(Cause::TypeWithoutCast),
            format => format,
        };
        let (weighted, computed) = match scope {
            AutoCast::None => (Format::F32, Format::F32),
            AutoCast::WithWeights => (format, Format::F32),
            AutoCast::All => (format, format),
        };
        Ok(Some(Precision {
            weighted,
            computed,
            exceptions: BTreeMap::new(),
        }))
    }

    /// The format to store weights in that are now `stored`. Narrow weights cannot be converted.
    pub(crate) fn weights(&self, stored: WeightFormat) -> Result<WeightFormat, Cause> {
        let format = self.weights.unwrap_or(stored);
        if stored == WeightFormat::F32 || stored == format {
            Ok(format)
        } else {
            Err(Cause::AlreadyQuantized(stored))
        }
    }
}

/// `definition` at another precision, and so without its measured accuracy.
fn with_precision(definition: &Definition, precision: Precision) -> Definition {
    let mut changed = Definition {
        precision,
        ..definition.clone()
    };
    changed.metadata.remove(ACCURACY);
    changed
}

fn with_accuracy(mut model: Model, accuracy: &Accuracy) -> Model {
    let accuracy = serde_json::to_value(accuracy).expect("it is plain data");
    model.definition.metadata.insert(ACCURACY.into(), accuracy);
    model
}

/// The arithmetic of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PrecisionInfo {
    /// Which matmuls and convolutions round their operands: `none`, `matmult` or `all`.
    pub auto_cast: &'static str,
    /// The type that operands are rounded to, or `f32` if none are. `auto` is `int16` wherever that
    /// is faster.
    pub auto_cast_type: &'static str,
    /// The layers that an error budget keeps wider, each with its type.
    pub wider_layers: BTreeMap<String, &'static str>,
    /// What the large weights are stored as.
    pub weights: &'static str,
    /// What was measured on samples.
    pub accuracy: Option<Accuracy>,
    /// What the user should know, such as that a type brings no speed on this CPU.
    pub notes: Vec<String>,
}

impl PrecisionInfo {
    pub(crate) fn of(model: &Model) -> Self {
        let definition = &model.definition;
        let processor = model.context.processor();
        let Precision {
            weighted,
            computed,
            exceptions,
        } = &definition.precision;
        let accuracy: Option<Accuracy> = definition
            .metadata
            .get(ACCURACY)
            .and_then(|stored| serde_json::from_value(stored.clone()).ok());
        let is_exact = *weighted == Format::F32 && definition.weights == WeightFormat::F32;
        let about_error = match &accuracy {
            None if is_exact => None,
            // Its narrow formats are calibrated, and their usual error is documented.
            None if definition.metadata.contains_key(language::MODEL_CONFIG) => None,
            None => Some("the error is unmeasured; compile with samples to measure it".into()),
            Some(measured) => (measured.isa != processor || measured.release != crate::VERSION)
                .then(|| {
                    format!(
                        "the error was measured by schwann {} on {}",
                        measured.release, measured.isa
                    )
                }),
        };
        Self {
            auto_cast: match (weighted, computed) {
                (Format::F32, _) => AutoCast::None,
                (_, Format::F32) => AutoCast::WithWeights,
                _ => AutoCast::All,
            }
            .choice_name(),
            auto_cast_type: weighted.name(),
            wider_layers: exceptions
                .iter()
                .map(|(layer, format)| (layer.to_string(), format.name()))
                .collect(),
            weights: definition.weights.name(),
            accuracy,
            notes: model
                .context
                .device
                .as_deref()
                .map_or_else(
                    || about_speed(*weighted, model.target),
                    |gpu| about_speed_on_gpu(*weighted, gpu),
                )
                .into_iter()
                .chain(about_no_effect(model))
                .chain(about_error)
                .collect(),
        }
    }
}

/// Notes on the options that found nothing to work on.
fn about_no_effect(model: &Model) -> impl Iterator<Item = String> {
    fn narrows(graph: &Graph, precision: &Precision) -> bool {
        graph.nodes().iter().any(|node| {
            Layer::of(graph, node)
                .is_some_and(|layer| precision.format_of(&layer, &Target::Avx2) != Format::F32)
                || node
                    .op
                    .regions()
                    .into_iter()
                    .any(|region| narrows(region, precision))
        })
    }
    let Definition {
        graph,
        precision,
        weights,
        ..
    } = &model.definition;
    let is_stored = |node: &&Node| match (&node.op, weights) {
        (Op::Param(param), WeightFormat::Bf16) => param.ty.dtype == DType::BF16,
        (Op::Dequantize(op), WeightFormat::Int4) => op.bits < 8,
        (op, _) => matches!(op, Op::Dequantize(_)),
    };
    let casts_nothing =
        precision.weighted != Format::F32 && !narrows(&model.usual.graph, precision);
    let stores_nothing = *weights != WeightFormat::F32 && !graph.all_nodes().iter().any(is_stored);
    let about_cast =
        casts_nothing.then(|| "auto-cast leaves every matmul of this model as it is".into());
    about_cast.into_iter().chain(stores_nothing.then(|| {
        format!(
            "no weight of this model is worth storing as {}, or they are quantized already",
            weights.name()
        )
    }))
}

/// A note if `format` brings no speed on `target`.
fn about_speed(format: Format, target: Target) -> Option<String> {
    let has_fast_int16 = target.has_fast_int16();
    let no_faster_than = match format {
        Format::F32 => return None,
        Format::Bf16 if target.multiplies(DotType::Bf16) => return None,
        Format::Int8 if target.int8_dot_type().is_some() => return None,
        Format::Int16 | Format::Auto if has_fast_int16 => return None,
        Format::Auto => {
            return Some(format!(
                "on {}, nothing is faster than f32, so auto keeps to that",
                target.name()
            ));
        }
        Format::Int8 if has_fast_int16 => Format::Int16,
        _ => Format::F32,
    };
    Some(format!(
        "on {}, {} is no faster than {}",
        target.name(),
        format.name(),
        no_faster_than.name()
    ))
}

/// A note if `format` brings no speed on this GPU.
fn about_speed_on_gpu(format: Format, gpu: &dyn Device) -> Option<String> {
    let chosen = |format| gpu.backend().matmul_format(format, true);
    match (format, chosen(format), chosen(Format::Auto)) {
        (Format::F32, ..) => None,
        // Tensor cores that multiply bf16 also multiply every other format that they are given.
        (_, chosen, Format::Bf16) if chosen != Format::F32 => None,
        (_, Format::Fp16, Format::Fp16) => None,
        (Format::Auto, ..) => {
            Some("this GPU has no tensor cores that schwann can use, so auto keeps to f32".into())
        }
        (_, Format::F32, _) => Some(format!(
            "a GPU is no faster in {}, so its matmuls stay in f32",
            format.name()
        )),
        (Format::Tf32 | Format::Fp8E4M3, ..) => Some(format!(
            "on this GPU, {} multiplies no faster than f32",
            format.name()
        )),
        _ => Some(format!(
            "on this GPU, {} halves the weights but multiplies no faster than f32",
            format.name()
        )),
    }
}
