//! The arguments that ask for narrow arithmetic, and the report of what came of them.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use schwann::Samples;
use schwann::data::{DocumentReader, ReadOptions};
use schwann::{Options, PrecisionInfo};

use crate::reading::with_notes;

#[derive(Args)]
#[command(next_help_heading = "Precision")]
pub struct PrecisionArguments {
    /// Round the operands of products with weights (matmult), or also of others outside attention
    /// (all) [default: as stored, or none; matmult for a quantized language model]
    #[arg(long, value_name = "SCOPE", value_parser = ["none", "matmult", "all"])]
    auto_cast: Option<String>,
    /// What to round them to; auto is int16 where that is faster, or with --max-error the fastest
    /// mix [default: auto]
    #[arg(long, value_name = "TYPE", value_parser = ["auto", "bf16", "fp16", "int16", "int8"])]
    auto_cast_type: Option<String>,
    /// What to store the large weights as [default: f32, or as stored]
    #[arg(long, value_name = "FORMAT", value_parser = ["f32", "bf16", "int8", "int4"])]
    weights: Option<String>,
    /// Measure the error against f32 on a file of texts, an image or a .npz file of inputs, or on a
    /// folder of them
    #[arg(long, value_name = "PATH")]
    samples: Option<PathBuf>,
    /// Keep the most sensitive layers wider, until the error on the samples is within this
    #[arg(long, value_name = "E", requires = "samples")]
    max_error: Option<f64>,
}

impl PrecisionArguments {
    pub fn add_to(
        &self,
        mut options: Options,
        reading: &ReadOptions,
        query: Option<&str>,
    ) -> Result<Options> {
        options = self.auto_cast.iter().fold(options, Options::auto_cast);
        options = self
            .auto_cast_type
            .iter()
            .fold(options, Options::auto_cast_type);
        options = self.weights.iter().fold(options, Options::weights);
        options = self.max_error.into_iter().fold(options, Options::max_error);
        if let Some(path) = &self.samples {
            let mut reader = with_notes(DocumentReader::texts(reading.clone()));
            if let Some(query) = query {
                reader = reader.query(query);
            }
            options = options.samples(Samples::open_with(path, reader)?);
        }
        Ok(options)
    }

    pub fn measures(&self) -> bool {
        self.samples.is_some()
    }
}

/// In a few words.
pub fn summary(precision: &PrecisionInfo) -> String {
    let mut parts = vec![match precision.auto_cast {
        "none" => "f32".into(),
        scope if precision.auto_cast_type == "auto" => {
            format!("int16 where faster (auto-cast {scope})")
        }
        scope => format!("{} (auto-cast {scope})", precision.auto_cast_type),
    }];
    for format in ["int16", "f32"] {
        let count = precision
            .wider_layers
            .values()
            .filter(|&&own| own == format)
            .count();
        if count > 0 {
            parts.push(format!(
                "{count} {} in {format}",
                if count == 1 { "layer" } else { "layers" }
            ));
        }
    }
    if precision.weights != "f32" {
        parts.push(format!("weights stored as {}", precision.weights));
    }
    parts.join(", ")
}

/// With all that was measured.
pub fn fields(precision: &PrecisionInfo) -> Vec<(&'static str, String)> {
    let mut fields = vec![("precision", summary(precision))];
    let Some(accuracy) = &precision.accuracy else {
        return fields;
    };
    let samples = if accuracy.samples == 1 {
        "one sample".into()
    } else {
        format!("the worst of {} samples", accuracy.samples)
    };
    let budget = accuracy.max_error.map_or(String::new(), |budget| {
        format!("; the budget is {budget:.1e}")
    });
    fields.push((
        "error",
        format!("{:.1e} on {samples}{budget}", accuracy.error),
    ));
    fields.extend(accuracy.mismatch_rate.map(|rate| {
        (
            "mismatches",
            format!("{:.2}% of an integer output", 100.0 * rate),
        )
    }));
    fields.extend(
        accuracy
            .top1_agreement
            .map(|share| ("top-1", format!("{:.2}% agree with f32", 100.0 * share))),
    );
    fields.push((
        "speed-up",
        format!("{:.2}x over f32, on {}", accuracy.speedup, accuracy.isa),
    ));
    fields.extend(accuracy.worst_layers.iter().map(|worst| {
        let kept = precision
            .wider_layers
            .get(&worst.layer)
            .map_or(String::new(), |format| format!(" (kept in {format})"));
        (
            "worst layers",
            format!("{:.1e}  {}{kept}", worst.error, worst.layer),
        )
    }));
    fields
}
