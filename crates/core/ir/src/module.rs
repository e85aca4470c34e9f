//! A whole model as an importer delivers it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Graph, Name, Symbol, Tensor};

/// A graph with the weights that it names.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// Valid for every input shape that the source model accepts: each free input axis has its own
    /// symbol.
    pub graph: Graph,
    /// The value of each `param`.
    pub weights: BTreeMap<Name, Tensor>,
    /// What the source calls the free input axes. Axes that share a name are likely, not certain,
    /// to be equal.
    pub axis_names: BTreeMap<Symbol, String>,
    /// The source's inputs that have a default. The graph has that value in their place.
    pub defaults: BTreeSet<Name>,
}
