//! Remembers a library's plan for each problem.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;

use super::Error;

/// Sizes that vary from run to run would otherwise fill the host's memory.
const MOST_PLANS: usize = 8192;

/// Plans by their problem. `None` records that the library has no plan.
pub(super) struct PlanCache<Problem, Plan>(Mutex<HashMap<Problem, Option<Plan>>>);

impl<Problem: Clone + Eq + Hash, Plan: Clone> PlanCache<Problem, Plan> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// The remembered plan for `problem`, or else the one that `make` gives.
    pub fn get_or_make(
        &self,
        problem: &Problem,
        make: impl FnOnce() -> Result<Option<Plan>, Error>,
    ) -> Result<Option<Plan>, Error> {
        if let Some(plan) = self.0.lock().get(problem) {
            return Ok(plan.clone());
        }
        let plan = make()?;
        let mut plans = self.0.lock();
        if plans.len() == MOST_PLANS {
            plans.clear();
        }
        plans.insert(problem.clone(), plan.clone());
        Ok(plan)
    }
}
