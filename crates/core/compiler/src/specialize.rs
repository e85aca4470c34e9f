//! Assumes that sizes which are probably equal are equal.
//!
//! An imported graph gives every free input axis its own symbol, so it is right for all inputs but
//! hides the structure that fusion needs. Each assumption made here becomes a guard. When a run's
//! sizes fail a guard, the graph is specialized again with those sizes as the witness, and only
//! what holds for them is assumed.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::{Dim, Graph, Relation, Requirement, Sizes, Symbol, TypeError};

/// What is known or likely about the input sizes.
#[derive(Clone, Copy)]
pub struct Assumptions<'a> {
    /// Symbols that share a name are taken to be equal.
    pub axis_names: &'a BTreeMap<Symbol, String>,
    /// Symbols that can have only one value.
    pub fixed: &'a Sizes,
    /// Sizes for which every guard must hold.
    pub witness: Option<&'a Sizes>,
}

/// A graph that equals the original wherever its guards hold.
#[derive(Debug)]
pub struct Specialized {
    /// The specialized graph.
    pub graph: Graph,
    /// Conditions on the symbols of the original's inputs.
    pub guards: Vec<Requirement>,
}

/// Specializes `graph`. It fails if the assumptions contradict it.
pub fn specialize(graph: &Graph, assumptions: Assumptions) -> Result<Specialized, TypeError> {
    let input_dims = graph
        .inputs()
        .iter()
        .flat_map(|port| &graph.ty(port.value).shape);
    let symbols: Vec<&Symbol> = input_dims.filter_map(Dim::as_symbol).collect();
    let mut solver = Solver {
        symbols: &symbols,
        witness: assumptions.witness,
        rules: BTreeMap::new(),
        guards: Vec::new(),
    };

    let mut first_of_name = HashMap::new();
    for &symbol in &symbols {
        let dim = Dim::from(symbol.clone());
        if let Some(value) = assumptions.fixed.get(symbol) {
            solver.assume(&dim, &value.into());
        } else if let Some(name) = assumptions.axis_names.get(symbol) {
            solver.assume(first_of_name.entry(name).or_insert(dim.clone()), &dim);
        }
    }
    for (requirement, _) in graph.requirements() {
        let Requirement {
            left,
            relation,
            right,
        } = requirement;
        match relation {
            Relation::Equal => _ = solver.assume(&left, &right),
            Relation::BroadcastsTo => {
                for source in solver.apply(&right).broadcast_sources() {
                    let is_settled = solver.apply(&left).is(1) || solver.apply(source).is(1);
                    if !is_settled && !solver.assume(&left, source) {
                        solver.assume(&left, &Dim::ONE);
                    }
                }
            }
            Relation::AtMost => {}
        }
    }
    Ok(Specialized {
        graph: graph.with_dims(&|dim| solver.apply(dim))?,
        guards: solver.guards,
    })
}

struct Solver<'a> {
    /// The symbols of the inputs, in order. Only they are known when guards are checked.
    symbols: &'a [&'a Symbol],
    witness: Option<&'a Sizes>,
    /// Substitutions, from an atom to its replacement. No replacement contains a replaced atom.
    rules: BTreeMap<Dim, Dim>,
    guards: Vec<Requirement>,
}

impl Solver<'_> {
    fn apply(&self, dim: &Dim) -> Dim {
        dim.replace(&|atom| self.rules.get(atom).cloned())
    }

    /// Adds a guard that makes the two sizes equal, if the witness allows it and one can be
    /// substituted for the other. Returns whether they are now equal.
    fn assume(&mut self, left: &Dim, right: &Dim) -> bool {
        let guard = Requirement {
            left: self.apply(left),
            relation: Relation::Equal,
            right: self.apply(right),
        };
        if let Some(holds) = guard.decide() {
            return holds;
        }
        let is_checkable = [&guard.left, &guard.right]
            .iter()
            .flat_map(|dim| dim.symbols())
            .all(|s| self.symbols.contains(&s));
        if !is_checkable
            || self
                .witness
                .is_some_and(|sizes| guard.holds(sizes) != Some(true))
        {
            return false;
        }

        // Replace a compound atom before a symbol, and a later symbol before an earlier one.
        let rank = |dim: &Dim| {
            self.symbols
                .iter()
                .position(|&s| dim.as_symbol() == Some(s))
                .unwrap_or(usize::MAX)
        };
        let substitute = |dim: &Dim, from: &Dim, to: &Dim| {
            dim.replace(&|atom| (atom == from).then(|| to.clone()))
        };
        let candidates = [(&guard.left, &guard.right), (&guard.right, &guard.left)].into_iter();
        let sound = candidates
            .filter(|(from, to)| from.is_atom() && substitute(to, from, &Dim::ZERO) == **to);
        let Some((from, to)) = sound.max_by_key(|(from, _)| rank(from)) else {
            return false;
        };
        let earlier = self
            .rules
            .iter()
            .map(|rule| (substitute(rule.0, from, to), substitute(rule.1, from, to)));
        self.rules = earlier
            .filter(|(from, to)| from.is_atom() && from != to)
            .collect();
        self.rules.insert(from.clone(), to.clone());
        self.guards.push(guard);
        true
    }
}
