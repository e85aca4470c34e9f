//! Reports a model's precision, and the error that was measured on samples.

use schwann::PrecisionInfo;

/// The precision in a few words.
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

/// The fields of a report: the precision, and all that was measured.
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
    if let Some(rate) = accuracy.mismatch_rate {
        let text = format!("{:.2}% of an integer output", 100.0 * rate);
        fields.push(("mismatches", text));
    }
    if let Some(divergence) = accuracy.kl_divergence {
        fields.push(("KL", format!("{divergence:.4} nats for each token")));
    }
    if let Some(share) = accuracy.top1_agreement {
        fields.push(("top-1", format!("{:.2}% agree with f32", 100.0 * share)));
    }
    let speedup = format!("{:.2}x over f32, on {}", accuracy.speedup, accuracy.isa);
    fields.push(("speed-up", speedup));
    for worst in &accuracy.worst_layers {
        let mut text = format!("{:.1e}  {}", worst.error, worst.layer);
        if let Some(format) = precision.wider_layers.get(&worst.layer) {
            text += &format!(" (kept in {format})");
        }
        fields.push(("worst layers", text));
    }
    fields
}
