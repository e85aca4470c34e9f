//! What a leader tells its followers. All run one release, so the encoding is free to change.

use schwann_comm::Channel;
use schwann_ir::{DType, Datum, Dim, Graph, Symbol, Tensor};

use super::kv_cache::PageCopy;

pub(super) fn channel() -> Channel {
    Channel::of("commands")
}

/// The symbolic sizes of the inputs, in an order that all ranks' shards of a graph agree on.
pub(super) fn symbols(graph: &Graph) -> impl Iterator<Item = &Symbol> {
    let all = graph
        .inputs()
        .iter()
        .flat_map(|port| &graph.ty(port.value).shape)
        .flat_map(Dim::symbols);
    all.collect::<std::collections::BTreeSet<_>>().into_iter()
}

/// What a run needs of a language model's KV cache.
#[derive(Clone, Default)]
pub(crate) struct Paging {
    /// The number of pages in the KV cache.
    pub pages: usize,
    /// The pages to copy first, each over another.
    pub copied: Vec<PageCopy>,
}

pub(super) enum Command {
    /// Compile a shard of this graph, which is given as text.
    Compile(String),
    /// Run a graph that has been compiled.
    Run {
        graph_id: usize,
        inputs: Vec<Datum>,
        sizes: Vec<Option<i64>>,
        paging: Paging,
    },
}

impl Command {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Encoder(Vec::new());
        match self {
            Self::Compile(text) => {
                out.numbers([]);
                out.bytes(text.as_bytes());
            }
            Self::Run {
                graph_id,
                inputs,
                sizes,
                paging,
            } => {
                out.numbers([*graph_id, paging.pages, inputs.len()]);
                out.numbers(paging.copied.iter().flat_map(|copy| [copy.from, copy.to]));
                out.numbers(
                    sizes
                        .iter()
                        .map(|size| size.map_or(0, |size| size as usize + 1)),
                );
                for input in inputs {
                    let (tensors, is_container) = match input {
                        Datum::Tensor(tensor) => (std::slice::from_ref(tensor), 0),
                        Datum::Container(tensors) => (&tensors[..], 1),
                    };
                    out.numbers([tensors.len(), is_container]);
                    for tensor in tensors {
                        out.bytes(tensor.dtype().name().as_bytes());
                        out.numbers(tensor.shape().iter().copied());
                        out.bytes(tensor.bytes());
                    }
                }
            }
        }
        out.0
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(bytes);
        let [graph_id, pages, count] = decoder.numbers()?[..] else {
            return Some(Self::Compile(decoder.text()?.into()));
        };
        let paging = Paging {
            pages,
            copied: decoder
                .numbers()?
                .as_chunks()
                .0
                .iter()
                .map(|&[from, to]| PageCopy { from, to })
                .collect(),
        };
        let sizes = decoder
            .numbers()?
            .into_iter()
            .map(|size| Some(size.checked_sub(1)? as i64))
            .collect();
        Some(Self::Run {
            graph_id,
            inputs: (0..count).map(|_| decoder.datum()).collect::<Option<_>>()?,
            sizes,
            paging,
        })
    }
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn bytes(&mut self, bytes: &[u8]) {
        self.0
            .extend((bytes.len() as u64).to_le_bytes().iter().chain(bytes));
    }

    fn numbers(&mut self, numbers: impl IntoIterator<Item = usize>) {
        let bytes = numbers
            .into_iter()
            .flat_map(|number| (number as u64).to_le_bytes());
        self.bytes(&bytes.collect::<Vec<_>>());
    }
}

struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = u64::from_le_bytes(self.0.split_off(..8)?.try_into().ok()?);
        self.0.split_off(..len as usize)
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.bytes()?).ok()
    }

    fn numbers(&mut self) -> Option<Vec<usize>> {
        let (words, _) = self.bytes()?.as_chunks();
        Some(
            words
                .iter()
                .map(|&word| u64::from_le_bytes(word) as usize)
                .collect(),
        )
    }

    fn datum(&mut self) -> Option<Datum> {
        let [count, is_container] = self.numbers()?[..] else {
            return None;
        };
        let tensor = |_| {
            Tensor::from_bytes(
                DType::from_name(self.text()?)?,
                &self.numbers()?,
                self.bytes()?.to_vec(),
            )
            .ok()
        };
        let mut tensors: Vec<Tensor> = (0..count).map(tensor).collect::<Option<_>>()?;
        Some(if is_container == 1 {
            Datum::Container(tensors)
        } else {
            Datum::Tensor(tensors.pop()?)
        })
    }
}
