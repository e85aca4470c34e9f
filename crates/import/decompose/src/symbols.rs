//! Names the sizes that are known only at run time.

use std::cell::RefCell;
use std::collections::HashMap;

use schwann_ir::{Dim, Symbol};

/// The symbols of one model, each with the number of those that came before it.
#[derive(Default)]
pub struct Symbols(RefCell<HashMap<String, usize>>);

impl Symbols {
    /// A new symbol, named after `name`.
    pub fn fresh(&self, name: &str) -> Symbol {
        let name = unused_name(name, |name| self.has(name));
        let count = self.count();
        let symbol = Symbol::new(&name);
        self.0.borrow_mut().insert(name, count);
        symbol
    }

    /// A new symbol for a size that is bound at run time, named after its role.
    pub fn fresh_size(&self, role: &str) -> Dim {
        self.fresh(&format!("{role}.{}", self.count())).into()
    }

    /// Whether a symbol has this name.
    pub fn has(&self, name: &str) -> bool {
        self.0.borrow().contains_key(name)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.borrow().len()
    }

    /// Whether `symbol` is one of the first `count`.
    pub(crate) fn is_among_first(&self, symbol: &Symbol, count: usize) -> bool {
        self.0
            .borrow()
            .get(symbol.name())
            .is_some_and(|&earlier| earlier < count)
    }
}

/// `wanted`, with a number after it if it is taken.
pub fn unused_name(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = |number: usize| {
        if number == 1 {
            wanted.to_string()
        } else {
            format!("{wanted}.{number}")
        }
    };
    // Found by bisection, since a loop's body may ask for one name very many times.
    let mut taken = 0;
    let mut free = 1;
    while is_taken(&numbered(free)) {
        taken = free;
        free *= 2;
    }
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(&numbered(middle)) {
            taken = middle
        } else {
            free = middle
        }
    }
    numbered(free)
}
