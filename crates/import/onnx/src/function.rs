//! Inlines the functions that a model defines, so that the rest of the importer never sees a call.

use std::collections::HashMap;

use prost::Message;

use crate::error::{Outcome, ensure};
use crate::file::domain;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};

/// How deeply calls and subgraphs may nest. Exporters make a function of each module, which nest a
/// dozen deep.
const MAX_DEPTH: usize = 64;

/// Roughly the most bytes that all calls may expand to: a few functions that each call the next
/// twice fill any memory.
const MAX_EXPANDED_BYTES: usize = 1 << 28;

/// Replaces every call in `graph` by the nodes of its function.
pub fn inline(graph: &mut GraphProto, functions: &[FunctionProto]) -> Outcome<()> {
    if functions.is_empty() {
        return Ok(());
    }
    let by_name = functions.iter().map(|function| {
        (
            [domain(&function.domain), &function.name, &function.overload],
            function,
        )
    });
    let mut inliner = Inliner {
        functions: by_name.collect(),
        active: Vec::new(),
        calls: 0,
        expanded_bytes: 0,
    };
    inliner.graph(graph, 0)
}

struct Inliner<'m> {
    functions: HashMap<[&'m str; 3], &'m FunctionProto>,
    /// The functions that are being expanded, outermost first.
    active: Vec<&'m FunctionProto>,
    calls: usize,
    expanded_bytes: usize,
}

impl Inliner<'_> {
    fn graph(&mut self, graph: &mut GraphProto, depth: usize) -> Outcome<()> {
        std::mem::take(&mut graph.node)
            .into_iter()
            .try_for_each(|node| self.node(node, depth, &mut graph.node))
    }

    fn node(
        &mut self,
        mut node: NodeProto,
        depth: usize,
        inlined: &mut Vec<NodeProto>,
    ) -> Outcome<()> {
        ensure!(
            depth <= MAX_DEPTH,
            "functions and subgraphs are nested more than {MAX_DEPTH} deep"
        );
        // Before the call is entered: a subgraph that is passed to a function may itself call that
        // function.
        for subgraph in node
            .attribute
            .iter_mut()
            .filter_map(|attribute| attribute.g.as_deref_mut())
        {
            self.graph(subgraph, depth + 1)?;
        }
        let key = [domain(&node.domain), &node.op_type, &node.overload];
        let Some(function) = self.functions.get(&key).copied() else {
            inlined.push(node);
            return Ok(());
        };
        let is_recursive = self
            .active
            .iter()
            .any(|&active| std::ptr::eq(active, function));
        ensure!(
            !is_recursive,
            "function `{}` calls itself, which ONNX does not allow",
            function.name
        );
        let fits =
            node.input.len() <= function.input.len() && node.output.len() <= function.output.len();
        ensure!(
            fits,
            "node `{}` has more inputs or outputs than function `{}`",
            node.label(),
            function.name
        );

        self.calls += 1;
        self.active.push(function);
        let prefix = format!("{}#{}/", function.name, self.calls);
        let mut call = FunctionCall {
            function,
            node: &node,
            prefix,
            names: HashMap::new(),
            bytes: self.expanded_bytes,
        };
        let body = call.body()?;
        self.expanded_bytes = call.bytes;
        body.into_iter()
            .try_for_each(|inner| self.node(inner, depth + 1, inlined))?;
        self.active.pop();
        Ok(())
    }
}

/// One call, which turns the names and attribute references of a function into those of its caller.
struct FunctionCall<'a> {
    function: &'a FunctionProto,
    node: &'a NodeProto,
    /// Makes the function's local names unique.
    prefix: String,
    /// The caller's names for the function's inputs and outputs.
    names: HashMap<&'a str, &'a str>,
    /// What all calls so far have expanded to.
    bytes: usize,
}

impl FunctionCall<'_> {
    fn body(&mut self) -> Outcome<Vec<NodeProto>> {
        let function = self.function;
        let node = self.node;
        self.spend(
            size_of::<NodeProto>() + self.prefix.len() + size_of::<String>() * function.input.len(),
        )?;
        let arguments = node
            .input
            .iter()
            .map(String::as_str)
            .chain(std::iter::repeat(""));
        self.names
            .extend(function.input.iter().map(String::as_str).zip(arguments));
        let mut body = Vec::new();
        for (formal, actual) in function
            .output
            .iter()
            .zip(&node.output)
            .filter(|(_, actual)| !actual.is_empty())
        {
            match self.names.get(formal.as_str()) {
                // An input, or an output that is given twice.
                Some(&known) => body.push(NodeProto {
                    op_type: "Identity".into(),
                    input: vec![known.into()],
                    output: vec![actual.clone()],
                    opset: Some(1),
                    ..Default::default()
                }),
                None => _ = self.names.insert(formal, actual),
            }
        }
        for inner in &function.node {
            let mut inner = inner.clone();
            self.adapt(&mut inner)?;
            body.push(inner);
        }
        Ok(body)
    }

    fn adapt(&mut self, node: &mut NodeProto) -> Outcome<()> {
        self.spend(size_of::<NodeProto>() + self.prefix.len() + node.encoded_len())?;
        if !node.name.is_empty() {
            node.name.insert_str(0, &self.prefix);
        }
        node.input
            .iter_mut()
            .chain(&mut node.output)
            .try_for_each(|name| self.rename(name))?;
        let imported = self
            .function
            .opset_import
            .iter()
            .find(|opset| domain(&opset.domain) == domain(&node.domain));
        node.opset = imported.map(|opset| opset.version);

        for mut attribute in std::mem::take(&mut node.attribute) {
            self.spend(size_of::<AttributeProto>())?;
            if attribute.ref_attr_name.is_empty() {
                attribute
                    .g
                    .iter_mut()
                    .try_for_each(|graph| self.adapt_graph(graph))?;
                node.attribute.push(attribute);
                continue;
            }
            // A reference to an attribute that is neither given nor has a default leaves the
            // attribute out.
            let mut candidates = self
                .node
                .attribute
                .iter()
                .chain(&self.function.attribute_proto);
            if let Some(given) = candidates.find(|given| given.name == attribute.ref_attr_name) {
                self.spend(given.encoded_len())?;
                node.attribute.push(AttributeProto {
                    name: attribute.name,
                    ..given.clone()
                });
            }
        }
        Ok(())
    }

    fn adapt_graph(&mut self, graph: &mut GraphProto) -> Outcome<()> {
        let ports = graph
            .input
            .iter_mut()
            .chain(&mut graph.output)
            .map(|port| &mut port.name);
        ports
            .chain(graph.initializer.iter_mut().map(|tensor| &mut tensor.name))
            .try_for_each(|name| self.rename(name))?;
        graph.node.iter_mut().try_for_each(|node| self.adapt(node))
    }

    fn rename(&mut self, name: &mut String) -> Outcome<()> {
        if !name.is_empty() {
            *name = self
                .names
                .get(name.as_str())
                .map_or_else(|| format!("{}{name}", self.prefix), |&known| known.into());
        }
        self.spend(size_of::<String>() + name.len())
    }

    fn spend(&mut self, bytes: usize) -> Outcome<()> {
        self.bytes += bytes;
        ensure!(
            self.bytes <= MAX_EXPANDED_BYTES,
            "its functions expand to more than {MAX_EXPANDED_BYTES} bytes"
        );
        Ok(())
    }
}
