//! The readers of each value.

use std::collections::{HashMap, HashSet};

use schwann_ir::{Node, Value};

/// Which nodes read each value within a segment, and which values leave it.
pub struct Uses<'a> {
    readers: HashMap<Value, Vec<&'a Node>>,
    outputs: HashSet<Value>,
}

impl<'a> Uses<'a> {
    pub(crate) fn new(nodes: &[&'a Node], outputs: &[Value]) -> Self {
        let mut readers: HashMap<Value, Vec<&Node>> = HashMap::new();
        for &node in nodes {
            for &operand in &node.operands {
                readers.entry(operand).or_default().push(node);
            }
        }
        Self {
            readers,
            outputs: outputs.iter().copied().collect(),
        }
    }

    /// The nodes that read `value`, once for each of their operands that it is.
    pub fn readers(&self, value: Value) -> &[&'a Node] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Whether `value` leaves the segment.
    pub fn is_output(&self, value: Value) -> bool {
        self.outputs.contains(&value)
    }

    /// The node that makes the only use of `value`.
    pub fn sole_reader(&self, value: Value) -> Option<&'a Node> {
        match self.readers(value) {
            &[reader] if !self.is_output(value) => Some(reader),
            _ => None,
        }
    }
}
