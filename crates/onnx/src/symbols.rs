//! Names the sizes that are known only at run time.
//!
//! A file's names for its axes are hints: exporters give one name to axes that differ, and `?` to all of them. So no
//! two axes share a symbol.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::{Dim, Symbol};

use crate::proto::DimensionProto;

/// What exporters write for an axis that has no name.
const PLACEHOLDERS: [&str; 4] = ["", "?", "None", "-1"];

/// The symbols of one model.
#[derive(Default)]
pub struct Symbols {
    /// Each name, with the number of symbols that came before it.
    taken: HashMap<String, usize>,
    axis_names: BTreeMap<Symbol, String>,
}

impl Symbols {
    /// The size of an axis of an input.
    pub fn input_axis(&mut self, input: &str, axis: usize, declared: &DimensionProto) -> Dim {
        let name = declared.dim_param.as_str();
        if declared.dim_value > 0 {
            return declared.dim_value.into();
        }
        if PLACEHOLDERS.contains(&name) {
            return self.fresh(&format!("{input}.{axis}")).into();
        }
        let symbol =
            if self.taken.contains_key(name) { self.fresh(&format!("{input}.{name}")) } else { self.fresh(name) };
        self.axis_names.insert(symbol.clone(), name.into());
        symbol.into()
    }

    /// A new symbol, named after `name`.
    pub fn fresh(&mut self, name: &str) -> Symbol {
        let name = unused_name(name, |name| self.taken.contains_key(name));
        let symbol = Symbol::new(&name);
        self.taken.insert(name, self.count());
        symbol
    }

    /// How many symbols there are.
    pub fn count(&self) -> usize {
        self.taken.len()
    }

    /// Whether `symbol` is one of the first `count`.
    pub fn is_among_first(&self, symbol: &Symbol, count: usize) -> bool {
        self.taken.get(symbol.name()).is_some_and(|&earlier| earlier < count)
    }

    /// What the file calls the input axes that it names.
    pub fn into_axis_names(self) -> BTreeMap<Symbol, String> {
        self.axis_names
    }
}

/// `wanted`, with a number after it if it is taken.
pub fn unused_name(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = |number: usize| if number == 1 { wanted.to_string() } else { format!("{wanted}.{number}") };
    // Found by bisection, since a loop's body may ask for one name very many times.
    let (mut taken, mut free) = (0, 1);
    while is_taken(&numbered(free)) {
        (taken, free) = (free, 2 * free);
    }
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(&numbered(middle)) { taken = middle } else { free = middle }
    }
    numbered(free)
}
