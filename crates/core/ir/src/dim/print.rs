//! Prints sizes in the text form.

use std::fmt;

use super::{Atom, Choice, Dim};

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, term) in self.terms().iter().rev().enumerate() {
            let sign = match (index, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            };
            f.write_str(sign)?;
            if term.coefficient.unsigned_abs() != 1 {
                write!(f, "{}*", term.coefficient.unsigned_abs())?;
            }
            for (index, atom) in term.atoms.iter().enumerate() {
                write!(f, "{}{atom}", if index > 0 { "*" } else { "" })?;
            }
        }
        match self.constant {
            constant if self.terms.is_none() => write!(f, "{constant}"),
            0 => Ok(()),
            constant => write!(
                f,
                " {} {}",
                if constant < 0 { '-' } else { '+' },
                constant.unsigned_abs()
            ),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => symbol.fmt(f),
            Self::FloorDiv(a, b) => write!(f, "floordiv({a}, {b})"),
            Self::Choice(choice, dims) => {
                let name = match choice {
                    Choice::Min => "min",
                    Choice::Max => "max",
                    Choice::Broadcast => "broadcast",
                };
                write!(
                    f,
                    "{name}({})",
                    dims.iter()
                        .map(Dim::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
        }
    }
}
