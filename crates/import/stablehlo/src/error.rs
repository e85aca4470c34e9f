//! What can go wrong in an import.

use std::path::PathBuf;

use schwann_ir::TypeError;

/// Why a program could not be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// The program's file cannot be opened.
    #[error("cannot read `{}`: {error}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The I/O error.
        error: std::io::Error,
    },
    /// The file has the binary form of MLIR.
    #[error(
        "`{}` is MLIR bytecode, and schwann reads StableHLO text; in JAX, write `exported.mlir_module()` to the file",
        path.display()
    )]
    Bytecode {
        /// The file.
        path: PathBuf,
    },
    /// The text is not a program.
    #[error("cannot read line {line} of the StableHLO text: {problem}")]
    Malformed {
        /// Counted from 1.
        line: usize,
        /// What is wrong there.
        problem: String,
    },
    /// An operation is invalid, or not supported.
    #[error("cannot import `{name}` in line {line} of the StableHLO text: {problem}")]
    Operation {
        /// Counted from 1.
        line: usize,
        /// The operation.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
}

pub(crate) const UNSUPPORTED: &str = "the operation is not supported";

/// A failure on its way up. The innermost operation around it gives it a line.
pub(crate) enum Fault {
    Problem(String),
    Located(ImportError),
}

impl Fault {
    pub fn at(self, name: &str, line: usize) -> ImportError {
        match self {
            Self::Problem(problem) => ImportError::Operation {
                line,
                name: name.into(),
                problem,
            },
            Self::Located(error) => error,
        }
    }
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self::Problem(problem)
    }
}

impl From<&str> for Fault {
    fn from(problem: &str) -> Self {
        Self::Problem(problem.into())
    }
}

impl From<TypeError> for Fault {
    fn from(error: TypeError) -> Self {
        Self::Problem(error.0)
    }
}

impl From<ImportError> for Fault {
    fn from(error: ImportError) -> Self {
        Self::Located(error)
    }
}

pub(crate) type Outcome<T> = Result<T, Fault>;

/// Returns the message as a failed [`Outcome`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*).into());
        }
    };
}
pub(crate) use ensure;
