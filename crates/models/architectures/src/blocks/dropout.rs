//! Dropout, at the rates that a config states.

use std::cell::Cell;

use schwann_decompose::random::{KEY, RandomSource};
use schwann_ir::Expr;

use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

/// What is dropped from.
#[derive(Clone, Copy)]
pub enum Place {
    Embeddings,
    /// The weights of attention.
    Attention,
    /// What is added to the residual stream.
    Branch,
    /// What a classifier's last layer reads.
    Head,
}

/// By default nothing is dropped.
#[derive(Default)]
pub struct Dropout {
    /// For each [`Place`].
    rates: [f64; 4],
    uses: Cell<usize>,
}

impl Dropout {
    /// Each family has its own names for the rates.
    pub fn read(config: &Config) -> Result<Self> {
        let rate =
            |keys: &[&str], default: f64| match keys.iter().find(|key| config.value(key).is_some())
            {
                None => Ok(default),
                Some(key) => match config.required::<f32>(key)? {
                    rate @ 0.0..1.0 => Ok(rate.into()),
                    _ => Err(config.invalid(key, "from 0 up to 1")),
                },
            };
        let branch = rate(
            &[
                "hidden_dropout_prob",
                "resid_pdrop",
                "hidden_dropout",
                "dropout",
            ],
            0.0,
        )?;
        let attention = rate(
            &[
                "attention_probs_dropout_prob",
                "attn_pdrop",
                "attention_dropout",
            ],
            0.0,
        )?;
        let head = rate(&["classifier_dropout", "seq_classif_dropout"], branch)?;
        Ok(Self {
            rates: [rate(&["embd_pdrop"], branch)?, attention, branch, head],
            uses: Cell::new(0),
        })
    }

    pub fn is_on(&self, place: Place) -> bool {
        self.rates[place as usize] > 0.0
    }

    pub fn apply<'g>(&self, place: Place, x: Expr<'g>) -> Expr<'g> {
        if !self.is_on(place) {
            return x;
        }
        RandomSource::new(x.builder(), KEY, self.uses.replace(self.uses.get() + 1))
            .dropout(x, self.rates[place as usize])[0]
    }
}
