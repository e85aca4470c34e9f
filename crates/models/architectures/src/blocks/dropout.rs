//! Dropout, at the rates that a config states.

use std::cell::Cell;

use schwann_checkpoint::{Config, Result};
use schwann_decompose::random::{KEY, RandomSource};
use schwann_ir::Expr;

/// Where in a model dropout is applied.
#[derive(Clone, Copy)]
pub enum DropoutSite {
    Embeddings,
    /// The attention probabilities.
    Attention,
    /// What is added to the residual stream.
    Residual,
    /// The input of a classifier's last layer.
    Classifier,
}

/// By default nothing is dropped.
#[derive(Default)]
pub struct Dropout {
    /// The rate of each [`DropoutSite`], in the order of that enum.
    rates: [f64; 4],
    /// How often dropout has been applied. Each use gets its own random stream.
    uses: Cell<usize>,
}

impl Dropout {
    /// Each family has its own names for the rates.
    pub fn read(config: &Config) -> Result<Self> {
        const RESIDUAL: [&str; 4] = [
            "hidden_dropout_prob",
            "resid_pdrop",
            "hidden_dropout",
            "dropout",
        ];
        const ATTENTION: [&str; 3] = [
            "attention_probs_dropout_prob",
            "attn_pdrop",
            "attention_dropout",
        ];
        const CLASSIFIER: [&str; 2] = ["classifier_dropout", "seq_classif_dropout"];
        let residual = read_rate(config, &RESIDUAL, 0.0)?;
        let attention = read_rate(config, &ATTENTION, 0.0)?;
        let classifier = read_rate(config, &CLASSIFIER, residual)?;
        let embeddings = read_rate(config, &["embd_pdrop"], residual)?;
        Ok(Self {
            rates: [embeddings, attention, residual, classifier],
            uses: Cell::new(0),
        })
    }

    pub fn is_on(&self, site: DropoutSite) -> bool {
        self.rates[site as usize] > 0.0
    }

    pub fn apply<'g>(&self, site: DropoutSite, x: Expr<'g>) -> Expr<'g> {
        if !self.is_on(site) {
            return x;
        }
        RandomSource::new(x.builder(), KEY, self.uses.replace(self.uses.get() + 1))
            .dropout(x, self.rates[site as usize])[0]
    }
}

/// The rate at the first of `keys` that the config has.
fn read_rate(config: &Config, keys: &[&str], default: f64) -> Result<f64> {
    let Some(key) = keys.iter().find(|key| config.value(key).is_some()) else {
        return Ok(default);
    };
    match config.required::<f32>(key)? {
        rate @ 0.0..1.0 => Ok(rate.into()),
        _ => Err(config.invalid(key, "from 0 up to 1")),
    }
}
