//! Writes artifacts.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use bytes::Bytes;
use schwann_ir::Name;
use schwann_plan::WeightTable;

use crate::format::{
    DATA_ALIGNMENT, Header, Preamble, SECTION_ALIGNMENT, Section, StoredOrder, StoredPrecision,
    StoredWeight, VERSION,
};
use crate::{BUILD, Definition, huge_pages};

/// An artifact that is ready to be written. It shares the memory of its weights.
pub struct Encoded(Vec<Bytes>);

impl Encoded {
    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|part| part.len() as u64).sum()
    }

    /// Writes the whole artifact.
    pub fn write_to(&self, file: impl Write) -> io::Result<()> {
        huge_pages::write(&self.0, file)
    }
}

/// Encodes a model whose `table` was prepared for `target`. `read_plain` names the weights that the
/// plan reads without prepacking.
pub fn encode(
    definition: &Definition,
    table: &WeightTable,
    read_plain: &HashSet<Name>,
    target: &str,
) -> Encoded {
    let mut data = Data::default();
    let prepared = table
        .prepared
        .iter()
        .map(|(key, bytes)| (format!("{:016x}", key.0), data.add(bytes, true)))
        .collect();
    let weights = table.weights.iter().map(|(name, weight)| {
        let stored = StoredWeight {
            dtype: weight.tensor.dtype().name().into(),
            shape: weight.tensor.shape().to_vec(),
            section: data.add(weight.tensor.bytes(), read_plain.contains(name)),
            order: weight.order.clone().map(|order| StoredOrder {
                shape: order.shape,
                strides: order.strides,
            }),
        };
        (name.to_string(), stored)
    });
    let weights = weights.collect();
    let precision = &definition.precision;
    let header = Header {
        release: env!("CARGO_PKG_VERSION").into(),
        build: BUILD.into(),
        target: target.into(),
        graph: definition.graph.to_string(),
        axis_names: definition
            .axis_names
            .iter()
            .map(|(symbol, name)| (symbol.name().into(), name.clone()))
            .collect(),
        limits: definition
            .limits
            .iter()
            .map(|(name, range)| (name.clone(), [*range.start(), *range.end()]))
            .collect(),
        precision: Some(StoredPrecision {
            weighted: precision.weighted.name().into(),
            computed: precision.computed.name().into(),
            exceptions: precision
                .exceptions
                .iter()
                .map(|(layer, format)| (layer.to_string(), format.name().into()))
                .collect(),
            weights: definition.weights.name().into(),
        }),
        metadata: definition.metadata.clone(),
        sections: data.sections,
        weights,
        prepared,
    };
    let json = Bytes::from(serde_json::to_vec(&header).expect("it is plain data"));

    let padding = |len: usize, alignment: usize| {
        Bytes::from_static(&[0; DATA_ALIGNMENT]).slice(..len.next_multiple_of(alignment) - len)
    };
    let mut parts = vec![
        json.clone(),
        padding(Preamble::LEN + json.len(), DATA_ALIGNMENT),
    ];
    for bytes in data.contents {
        parts.push(bytes.clone());
        parts.push(padding(bytes.len(), SECTION_ALIGNMENT));
    }
    let file_len = (Preamble::LEN + parts.iter().map(Bytes::len).sum::<usize>()) as u64;
    let mut preamble = Preamble {
        version: VERSION,
        checksum: 0,
        file_len,
        header_len: json.len() as u64,
    };
    preamble.checksum = crc32c::crc32c(&preamble.encode()[Preamble::CHECKED_FROM..]);
    for part in &parts {
        preamble.checksum = crc32c::crc32c_append(preamble.checksum, part);
    }
    parts.insert(0, preamble.encode().into());
    Encoded(parts)
}

#[derive(Default)]
struct Data<'a> {
    sections: Vec<Section>,
    contents: Vec<&'a Bytes>,
    /// A weight and the prepared buffer that stands in for it are the same memory, and share a
    /// section.
    by_address: HashMap<*const [u8], usize>,
}

impl<'a> Data<'a> {
    fn add(&mut self, bytes: &'a Bytes, hot: bool) -> usize {
        *self.by_address.entry(&**bytes).or_insert_with(|| {
            let end = self
                .sections
                .last()
                .map_or(0, |last| last.offset + last.len);
            self.sections.push(Section {
                offset: end.next_multiple_of(SECTION_ALIGNMENT),
                len: bytes.len(),
                hot,
            });
            self.contents.push(bytes);
            self.sections.len() - 1
        })
    }
}
