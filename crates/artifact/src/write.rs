//! Writes artifacts.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use schwann_ir::Name;
use schwann_runtime::Store;

use crate::format::{
    DATA_ALIGNMENT, Header, Preamble, SECTION_ALIGNMENT, Section, StoredOrder, StoredPrecision, StoredWeight, VERSION,
};
use crate::{Definition, write_atomically};

/// Writes a model whose `store` was prepared for `target`, atomically. `read_plain` are the weights that the
/// plan reads as they are.
pub fn write(
    path: &Path,
    definition: &Definition,
    store: &Store,
    read_plain: &HashSet<Name>,
    target: &str,
) -> io::Result<()> {
    let mut data = Data::default();
    let prepared =
        store.prepared.iter().map(|(key, bytes)| (format!("{:016x}", key.0), data.add(bytes, true))).collect();
    let weights = store.weights.iter().map(|(name, weight)| {
        let stored = StoredWeight {
            dtype: weight.tensor.dtype().name().into(),
            shape: weight.tensor.shape().to_vec(),
            section: data.add(weight.tensor.bytes(), read_plain.contains(name)),
            order: weight.order.clone().map(|order| StoredOrder { shape: order.shape, strides: order.strides }),
        };
        (name.to_string(), stored)
    });
    let (weights, precision) = (weights.collect(), &definition.precision);
    let header = Header {
        release: env!("CARGO_PKG_VERSION").into(),
        target: target.into(),
        graph: definition.graph.to_string(),
        axis_names: definition.axis_names.iter().map(|(symbol, name)| (symbol.name().into(), name.clone())).collect(),
        limits: definition.limits.iter().map(|(name, range)| (name.clone(), [*range.start(), *range.end()])).collect(),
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
    let json = serde_json::to_vec(&header)?;

    let padding = |len: usize, alignment: usize| &[0; DATA_ALIGNMENT][..len.next_multiple_of(alignment) - len];
    let mut body = vec![&json[..], padding(Preamble::LEN + json.len(), DATA_ALIGNMENT)];
    body.extend(data.contents.iter().flat_map(|&bytes| [bytes, padding(bytes.len(), SECTION_ALIGNMENT)]));
    let file_len = body.iter().fold(Preamble::LEN, |len, part| len + part.len()) as u64;
    let mut preamble = Preamble { version: VERSION, checksum: 0, file_len, header_len: json.len() as u64 };
    let start = crc32c::crc32c(&preamble.encode()[Preamble::CHECKED_FROM..]);
    preamble.checksum = body.iter().fold(start, |checksum, part| crc32c::crc32c_append(checksum, part));

    write_atomically(path, |file| {
        let mut file = BufWriter::new(file);
        file.write_all(&preamble.encode())?;
        body.iter().try_for_each(|part| file.write_all(part))?;
        file.flush()
    })
}

#[derive(Default)]
struct Data<'a> {
    sections: Vec<Section>,
    contents: Vec<&'a [u8]>,
    /// A weight and the prepared buffer that stands in for it are the same memory, and share a section.
    by_address: HashMap<*const [u8], usize>,
}

impl<'a> Data<'a> {
    fn add(&mut self, bytes: &'a [u8], hot: bool) -> usize {
        *self.by_address.entry(bytes).or_insert_with(|| {
            let end = self.sections.last().map_or(0, |last| last.offset + last.len);
            self.sections.push(Section { offset: end.next_multiple_of(SECTION_ALIGNMENT), len: bytes.len(), hot });
            self.contents.push(bytes);
            self.sections.len() - 1
        })
    }
}
