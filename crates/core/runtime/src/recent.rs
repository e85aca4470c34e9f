//! A cache of what a segment has worked out for the sizes of its latest runs.

use std::sync::{Arc, Mutex};

use schwann_ir::Sizes;

use crate::{RunError, try_lock};

/// The entries, with the most recently used first.
pub(crate) struct Recent<T>(Mutex<Vec<(Sizes, Arc<T>)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Recent<T> {
    /// The entry for `sizes`, which `make` gives if there is none.
    pub fn get(
        &self,
        sizes: &Sizes,
        make: impl FnOnce() -> Result<T, RunError>,
    ) -> Result<Arc<T>, RunError> {
        /// An entry costs about a microsecond a step, so only the most recent are worth their
        /// memory.
        const KEPT: usize = 16;
        if let Some(mut entries) = try_lock(&self.0)
            && let Some(index) = entries.iter().position(|(known, _)| known == sizes)
        {
            entries[..=index].rotate_right(1);
            return Ok(entries[0].1.clone());
        }
        let entry = Arc::new(make()?);
        if let Some(mut entries) = try_lock(&self.0) {
            entries.insert(0, (sizes.clone(), entry.clone()));
            entries.truncate(KEPT);
        }
        Ok(entry)
    }
}
