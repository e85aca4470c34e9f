//! Decodes a model, and recognizes the usual failed downloads: truncated files, LFS pointers and
//! web pages.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;
use schwann_ir::ops::Operators;
use schwann_os::is_lfs_pointer;

use crate::error::{Outcome, ensure};
use crate::function;
use crate::proto::{FunctionProto, GraphProto, ModelProto, NodeProto};

/// The domain of the standard operators, which files also write as an empty name.
pub const STANDARD_DOMAIN: &str = "ai.onnx";

const LATEST_ML_OPSET: i64 = 5;

const FETCH_AGAIN: &str = "download or export it again";

/// A model that has a graph, and an opset for each of its nodes.
pub struct Model {
    pub graph: GraphProto,
    opsets: HashMap<String, i64>,
    functions: Vec<FunctionProto>,
}

impl Model {
    /// The same model, with every call replaced by the nodes of its function, unless `operators`
    /// has one of its name.
    pub fn inlined(mut self, operators: &Operators) -> Outcome<Self> {
        self.functions.retain(|function| {
            operators
                .get(domain(&function.domain), &function.name)
                .is_none()
        });
        function::inline(&mut self.graph, &std::mem::take(&mut self.functions))?;
        self.expect_opsets()?;
        Ok(self)
    }

    /// Standard operators change their meaning between versions, so theirs cannot be guessed.
    fn expect_opsets(&self) -> Outcome<()> {
        let needs_one =
            |node: &&NodeProto| node.opset.is_none() && domain(&node.domain) == STANDARD_DOMAIN;
        let is_missing =
            !self.opsets.contains_key(STANDARD_DOMAIN) && self.all_nodes().iter().any(needs_one);
        ensure!(
            !is_missing,
            "no opset is imported for domain `{STANDARD_DOMAIN}`"
        );
        Ok(())
    }

    /// The version of the domain of one of its nodes. ONNX Runtime needs no import for another
    /// domain than the standard one, so tools that rewrite models leave those out. It then takes
    /// the latest version.
    pub fn opset(&self, node: &NodeProto) -> i64 {
        let domain = domain(&node.domain);
        let imported = node.opset.or_else(|| self.opsets.get(domain).copied());
        imported.unwrap_or(if domain == "ai.onnx.ml" {
            LATEST_ML_OPSET
        } else {
            1
        })
    }

    /// Its nodes, with those of all subgraphs.
    pub fn all_nodes(&self) -> Vec<&NodeProto> {
        fn nodes_of(graph: &GraphProto) -> Vec<&NodeProto> {
            graph
                .node
                .iter()
                .chain(
                    graph
                        .node
                        .iter()
                        .flat_map(NodeProto::subgraphs)
                        .flat_map(nodes_of),
                )
                .collect()
        }
        nodes_of(&self.graph)
    }
}

/// The canonical name of a domain.
pub fn domain(name: &str) -> &str {
    if name.is_empty() {
        STANDARD_DOMAIN
    } else {
        name
    }
}

/// Decodes a model, whose `raw_data` fields then point into `bytes`.
pub fn decode(bytes: Bytes) -> Outcome<Model> {
    ensure!(!bytes.is_empty(), "it is empty; {FETCH_AGAIN}");
    decode_message(bytes.clone()).map_err(|damage| {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_start();
        if is_lfs_pointer(text) {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`".into()
        } else if text.starts_with(b"<") {
            "it is a web page; download the raw file, not the page that shows it".into()
        } else if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x89HDF") {
            "it is an archive, as PyTorch and Keras save them; load it there and give the module to \
             `schwann.torch.trace` or `schwann.tensorflow.trace`, or export it to ONNX"
                .into()
        } else {
            format!("it is cut short, damaged or in another format ({damage}); {FETCH_AGAIN}")
        }
    })
}

/// Protobuf has no end mark: a file that is cut between two fields decodes, and only lacks the
/// later ones.
fn decode_message(bytes: Bytes) -> Outcome<Model> {
    let ModelProto {
        graph,
        opset_import,
        functions,
    } = ModelProto::decode(bytes).map_err(|error| error.to_string())?;
    let opsets = opset_import
        .iter()
        .map(|opset| (domain(&opset.domain).to_string(), opset.version))
        .collect();
    let model = Model {
        graph: graph.ok_or("there is no graph")?,
        opsets,
        functions,
    };
    ensure!(!model.opsets.is_empty(), "no opset is imported");
    model.expect_opsets()?;
    Ok(model)
}
