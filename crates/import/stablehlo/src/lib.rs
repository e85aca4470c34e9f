//! Imports StableHLO text. The quirks of the format, and of the way JAX writes it, end here.
//!
//! - The pretty and the generic form are read. Calls are inlined, starting from `main`.
//! - Each `?` axis of an input gets its own symbol. Other sizes are inferred, and checked against
//!   the declared ones.
//! - Indices that are out of range are clamped when they read and dropped when they scatter.
//! - Malformed text, or an operation that cannot be honoured, gives an [`ImportError`] with its
//!   line.
#![forbid(unsafe_code)]

mod error;
mod idioms;
mod node;
mod ops;
mod program;
mod scope;
mod syntax;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use error::ImportError;
use schwann_ir::{Module, Name, Tensor};

const BYTECODE_MAGIC: &[u8] = b"ML\xefR";

/// Imports a program. The leading arguments of its `main` are the frozen `weights`, and the others
/// are its inputs.
pub fn import(text: &str, weights: Vec<(Name, Tensor)>) -> Result<Module, ImportError> {
    program::lower(&syntax::parse(text)?, weights)
}

/// Whether the file is meant as StableHLO, by its extension or its first bytes.
pub fn is_stablehlo(path: &Path) -> bool {
    const OPENINGS: [&[u8]; 8] = [
        BYTECODE_MAGIC,
        b"module ",
        b"module{",
        b"func.func ",
        b"\"builtin.module\"",
        b"\"func.func\"",
        b"#loc",
        b"// ",
    ];
    if path
        .extension()
        .is_some_and(|extension| extension == "mlir" || extension == "stablehlo")
    {
        return true;
    }
    let mut head = Vec::new();
    // Looking into a pipe would take its bytes away.
    let is_read = path.is_file()
        && File::open(path)
            .and_then(|file| file.take(256).read_to_end(&mut head))
            .is_ok();
    is_read
        && OPENINGS
            .iter()
            .any(|opening| head.trim_ascii_start().starts_with(opening))
}

/// Imports the program in a file. All arguments of its `main` are inputs.
pub fn import_file(path: &Path) -> Result<Module, ImportError> {
    let bytes = std::fs::read(path).map_err(|error| ImportError::Unreadable {
        path: path.into(),
        error,
    })?;
    if bytes.starts_with(BYTECODE_MAGIC) {
        return Err(ImportError::Bytecode { path: path.into() });
    }
    let text = str::from_utf8(&bytes).map_err(|error| ImportError::Malformed {
        line: bytes[..error.valid_up_to()]
            .split(|&byte| byte == b'\n')
            .count(),
        problem: "it is not UTF-8 text".into(),
    })?;
    import(text, Vec::new())
}
