//! The `.schwann` file: one model, versioned, checksummed and made to be memory-mapped. It holds no
//! machine code.
//!
//! The graph as imported, the weights and the options are permanent. Prepared buffers are
//! disposable: another [`BUILD`], or a CPU whose plan asks for other keys, makes them again.
//! `docs/artifact.md` describes the format.

pub mod cache;
mod format;
mod huge_pages;
mod migrate;
mod read;
mod write;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

pub use format::VERSION;
pub use read::{ReadError, has_magic, is_artifact, read, read_bytes};
use schwann_compiler::{Precision, WeightFormat};
use schwann_ir::{Graph, Symbol};
use schwann_os::Watch;
use schwann_plan::WeightTable;
pub use write::{Encoded, encode};

/// The release, with a fingerprint of the sources that a compiled model depends on.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCES_FINGERPRINT"));

/// What a model is, apart from its weights.
#[derive(Clone, Debug)]
pub struct Definition {
    /// The graph before any assumption about sizes, and before fusion.
    pub graph: Graph,
    /// What the source calls the free input axes.
    pub axis_names: BTreeMap<Symbol, String>,
    /// The sizes that the axes of each name may have.
    pub limits: BTreeMap<String, RangeInclusive<usize>>,
    /// What its matmuls and convolutions round their operands to.
    pub precision: Precision,
    /// What the graph's large weights have been rounded to.
    pub weights: WeightFormat,
    /// What goes with the graph, such as a tokenizer or a measured error, by kind.
    pub metadata: BTreeMap<String, serde_json::Value>,
}

/// The contents of a file.
#[derive(Debug)]
pub struct Artifact {
    /// The model.
    pub definition: Definition,
    /// Its weights and prepared buffers.
    pub table: WeightTable,
    /// Who wrote the file.
    pub provenance: Provenance,
    /// The file that the table is mapped from. No result may be used before this has been checked.
    pub file: Option<Watch>,
}

/// Who wrote a file, and for what.
#[derive(Clone, Debug)]
pub struct Provenance {
    /// The version of the format.
    pub format: u32,
    /// The release of schwann.
    pub release: String,
    /// The CPUs that its buffers were prepared for.
    pub target: String,
}
