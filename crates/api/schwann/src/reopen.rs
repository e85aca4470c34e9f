//! A second model over the weights of an open one.

use crate::error::Cause;
use crate::{Error, Model, Options, with_context};

impl Model {
    /// Opens the model again with other `options`, such as other cores or replicas. The result is
    /// that of [saving](Model::save) and [loading](crate::load) it, but the two models share their
    /// weights and no file is written.
    pub fn reopen(&self, options: &Options) -> Result<Self, Error> {
        if self.usual.sharded.is_some() {
            return Err(Cause::NotWithRanks("reopening is").into());
        }
        with_context(None, options, |context| {
            let mut context = context.clone();
            context.weights_file.clone_from(&self.context.weights_file);
            crate::custom::expect_loaded(&self.definition.graph, &context.operators)?;
            Self::new(self.definition.clone(), self.store(), options, &context)
        })
    }
}
