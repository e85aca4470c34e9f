//! Opens artifacts. Nothing in a file is trusted before it is checked.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use memmap2::MmapMut;
use schwann_compiler::{Format, Precision, WeightFormat};
use schwann_ir::{DType, Graph, Op, Symbol, Tensor};
use schwann_os::Watch;
use schwann_plan::{Order, PreparedKey, Weight, WeightTable};

use crate::format::{
    DATA_ALIGNMENT, Header, MAGIC, Preamble, SECTION_ALIGNMENT, StoredPrecision, StoredWeight,
    VERSION,
};
use crate::{Artifact, BUILD, Definition, Provenance, huge_pages, migrate};

/// Why a file cannot be opened as an artifact.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is some other kind of file.
    #[error("it is not a schwann artifact; make one with `schwann compile`")]
    NotAnArtifact,
    /// A later release wrote it.
    #[error(
        "it has format version {0}, and this release reads up to {VERSION}; upgrade schwann, or compile the model again"
    )]
    Newer(u32),
    /// The file is intact, but holds something from another release that this one cannot read.
    #[error(
        "schwann {release} wrote it, and this release cannot read it ({problem}); upgrade schwann, or compile the model again"
    )]
    Unknown {
        /// The release that wrote the file.
        release: String,
        /// What is not understood.
        problem: String,
    },
    /// It is shorter than it says.
    #[error("the artifact is truncated after {0} bytes; copy it again, or compile the model again")]
    Truncated(usize),
    /// Its contents are wrong.
    #[error("the artifact is corrupt ({0}); copy it again, or compile the model again")]
    Corrupt(String),
}

fn corrupt(problem: impl ToString) -> ReadError {
    ReadError::Corrupt(problem.to_string())
}

/// Whether the file begins as an artifact does.
pub fn is_artifact(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    schwann_os::open(path)
        .and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && start == MAGIC
}

/// Maps and checks an artifact. Its weights stay in the mapping, which processes share.
pub fn read(path: &Path) -> Result<Artifact, ReadError> {
    let mapping = schwann_os::map(path)?;
    let watch = mapping.watch().clone();
    check(Bytes::from_owner(mapping), Some(watch))
}

/// Whether `bytes` begin as an artifact does.
pub fn has_magic(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

/// Opens an artifact from memory. The bytes are copied, so that they are page-aligned like a mapped
/// file.
pub fn read_bytes(bytes: &[u8]) -> Result<Artifact, ReadError> {
    let mut copy = MmapMut::map_anon(bytes.len())?;
    copy.copy_from_slice(bytes);
    check(Bytes::from_owner(copy), None)
}

fn check(mapping: Bytes, file: Option<Watch>) -> Result<Artifact, ReadError> {
    if mapping.is_empty() || !mapping.starts_with(&MAGIC[..MAGIC.len().min(mapping.len())]) {
        return Err(ReadError::NotAnArtifact);
    }
    let preamble = Preamble::decode(&mapping).ok_or(ReadError::Truncated(mapping.len()))?;
    match preamble.version {
        0 => return Err(corrupt("it has no version")),
        1..=VERSION => {}
        newer => return Err(ReadError::Newer(newer)),
    }
    if (mapping.len() as u64) < preamble.file_len {
        return Err(ReadError::Truncated(mapping.len()));
    }

    let json = mapping[Preamble::LEN..]
        .get(..preamble.header_len as usize)
        .ok_or_else(|| corrupt("its header is too long"))?;
    let header: Header =
        serde_json::from_slice(json).map_err(|_| corrupt("its header cannot be read"))?;
    let data_start = (Preamble::LEN + json.len()).next_multiple_of(DATA_ALIGNMENT);
    let spans = section_spans(&header, data_start, mapping.len())?;
    let sections: Vec<_> = header.sections.iter().zip(&spans).collect();
    for run in sections
        .chunk_by(|(a, _), (b, _)| a.hot == b.hot)
        .filter(|run| run[0].0.hot)
    {
        huge_pages::collapse(&mapping, run[0].1.start..run[run.len() - 1].1.end);
    }
    let cold = sections.into_iter().filter(|(section, _)| !section.hot);
    if checksum(&mapping, cold.map(|(_, span)| span.clone())) != preamble.checksum {
        return Err(corrupt("its checksum does not match"));
    }

    let sections: Vec<Bytes> = spans.into_iter().map(|span| mapping.slice(span)).collect();
    let release = header.release.clone();
    let provenance = Provenance {
        format: preamble.version,
        release: release.clone(),
        target: header.target.clone(),
    };
    let contents = weight_table(&header, &sections)
        .and_then(|table| Ok((definition(header, preamble.version, &table)?, table)));
    match contents {
        Ok((definition, table)) => Ok(Artifact {
            definition,
            table,
            provenance,
            file,
        }),
        Err(ReadError::Corrupt(problem)) if release != env!("CARGO_PKG_VERSION") => {
            Err(ReadError::Unknown { release, problem })
        }
        Err(error) => Err(error),
    }
}

/// The byte range of each section in a file of `file_len` bytes.
fn section_spans(
    header: &Header,
    data_start: usize,
    file_len: usize,
) -> Result<Vec<Range<usize>>, ReadError> {
    let mut spans = Vec::new();
    for section in &header.sections {
        let start = data_start.saturating_add(section.offset);
        let end = start.saturating_add(section.len);
        if end > file_len {
            return Err(corrupt("a section lies outside the file"));
        }
        spans.push(start..end);
    }
    let is_aligned = spans
        .iter()
        .all(|span| span.start.is_multiple_of(SECTION_ALIGNMENT));
    if !is_aligned || !spans.is_sorted_by(|span, next| span.end <= next.start) {
        return Err(corrupt("its sections overlap or are not aligned"));
    }
    Ok(spans)
}

/// The checksum of the file. Releases the pages of the `cold` spans as it goes, so that they are
/// never all resident.
fn checksum(mapping: &[u8], cold: impl Iterator<Item = Range<usize>>) -> u32 {
    const PIECE: usize = 4 << 20;
    let mut checksum = 0;
    let mut done = Preamble::CHECKED_FROM;
    for span in cold {
        for start in span.clone().step_by(PIECE) {
            let end = span.end.min(start + PIECE);
            checksum = crc32c::crc32c_append(checksum, &mapping[done..end]);
            schwann_os::release(&mapping[start..end]);
            done = end;
        }
    }
    crc32c::crc32c_append(checksum, &mapping[done..])
}

fn weight_table(header: &Header, sections: &[Bytes]) -> Result<WeightTable, ReadError> {
    let weight = |stored: &StoredWeight| {
        let tensor = Tensor::from_bytes(
            DType::from_name(&stored.dtype)?,
            &stored.shape,
            sections.get(stored.section)?.clone(),
        )
        .ok()?;
        let order = stored.order.as_ref().map(|order| Order {
            shape: order.shape.clone(),
            strides: order.strides.clone(),
        });
        order
            .as_ref()
            .is_none_or(|order| order.is_permutation_of(tensor.len()))
            .then_some(Weight { tensor, order })
    };
    let mut table = WeightTable::default();
    for (name, stored) in &header.weights {
        let weight = weight(stored)
            .ok_or_else(|| corrupt(format!("weight `{name}` does not match its data")))?;
        table.weights.insert(name.as_str().into(), weight);
    }
    let prepared = header
        .prepared
        .iter()
        .filter(|_| header.build == BUILD)
        .filter_map(|(key, &section)| {
            Some((
                PreparedKey(u64::from_str_radix(key, 16).ok()?),
                sections.get(section)?.clone(),
            ))
        });
    table.prepared = prepared.collect();
    Ok(table)
}

fn definition(header: Header, version: u32, table: &WeightTable) -> Result<Definition, ReadError> {
    let graph = Graph::parse(&migrate::graph_text(&header.graph, version)).map_err(corrupt)?;
    graph.verify().map_err(corrupt)?;
    for node in graph.all_nodes() {
        if let Op::Param(param) = &node.op
            && table
                .weights
                .get(&param.name)
                .is_none_or(|weight| weight.tensor.ty() != param.ty)
        {
            return Err(corrupt(format!(
                "weight `{}` is missing or has the wrong type",
                param.name
            )));
        }
    }
    let (precision, weights) = header
        .precision
        .as_ref()
        .map_or(Some(Default::default()), precision)
        .ok_or_else(|| corrupt("it names an unknown precision"))?;
    Ok(Definition {
        graph,
        precision,
        weights,
        metadata: header.metadata,
        axis_names: header
            .axis_names
            .into_iter()
            .map(|(symbol, name)| (Symbol::new(&symbol), name))
            .collect(),
        limits: header
            .limits
            .into_iter()
            .map(|(name, [low, high])| (name, low..=high))
            .collect(),
    })
}

fn precision(stored: &StoredPrecision) -> Option<(Precision, WeightFormat)> {
    let exceptions = stored
        .exceptions
        .iter()
        .map(|(layer, name)| Some((layer.as_str().into(), Format::from_name(name)?)));
    let weighted = Format::from_name(&stored.weighted)?;
    let computed = Format::from_name(&stored.computed)?;
    let precision = Precision {
        weighted,
        computed,
        exceptions: exceptions.collect::<Option<_>>()?,
    };
    Some((precision, WeightFormat::from_name(&stored.weights)?))
}
