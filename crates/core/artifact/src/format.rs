//! The stored structures. Released fields never change their names or meanings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The version of the format that this release writes, and the newest that it reads.
pub const VERSION: u32 = 2;

pub(crate) const MAGIC: [u8; 8] = *b"SCHWANN\0";
/// The data starts on a page, and each section in it on a cache line.
pub(crate) const DATA_ALIGNMENT: usize = 4096;
pub(crate) const SECTION_ALIGNMENT: usize = 64;

/// The first bytes of the file, after [`MAGIC`], little-endian.
pub(crate) struct Preamble {
    pub version: u32,
    /// CRC-32C of everything after this field.
    pub checksum: u32,
    pub file_len: u64,
    pub header_len: u64,
}

impl Preamble {
    pub const LEN: usize = 32;
    pub const CHECKED_FROM: usize = 16;

    pub fn encode(&self) -> Vec<u8> {
        let words = [self.version, self.checksum].map(u32::to_le_bytes);
        let lengths = [self.file_len, self.header_len].map(u64::to_le_bytes);
        [&MAGIC, words.as_flattened(), lengths.as_flattened()].concat()
    }

    pub fn decode(file: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?));
        let length = |at: usize| Some(u64::from_le_bytes(*file.get(at..)?.first_chunk()?));
        Some(Self {
            version: word(8)?,
            checksum: word(12)?,
            file_len: length(16)?,
            header_len: length(24)?,
        })
    }
}

/// JSON that follows the preamble.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub release: String,
    /// The writer's [`BUILD`](crate::BUILD).
    #[serde(default)]
    pub build: String,
    pub target: String,
    /// In the text form of the IR.
    pub graph: String,
    pub axis_names: BTreeMap<String, String>,
    /// The smallest and the largest size for each axis name.
    pub limits: BTreeMap<String, [usize; 2]>,
    /// Absent if everything is computed in `f32`.
    #[serde(default)]
    pub precision: Option<StoredPrecision>,
    #[serde(default)]
    pub metadata: BTreeMap<String, serde_json::Value>,
    pub sections: Vec<Section>,
    pub weights: BTreeMap<String, StoredWeight>,
    /// The section of each prepared buffer, by its key in hexadecimal.
    pub prepared: BTreeMap<String, usize>,
}

/// The stored form of [`schwann_compiler::Precision`], with each number format as its name.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredPrecision {
    pub weighted: String,
    pub computed: String,
    pub exceptions: BTreeMap<String, String>,
    pub weights: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Section {
    /// From the start of the data.
    pub offset: usize,
    pub len: usize,
    /// Whether the writer's plan reads it at run time. A reader need not keep the others in memory.
    pub hot: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredWeight {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub section: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<StoredOrder>,
}

/// The stored form of [`schwann_plan::Order`]: how a prepacked weight is permuted.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredOrder {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}
