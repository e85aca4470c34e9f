//! Extracts subgraphs that run at different times or on different ranks, such as the stages of a
//! pipeline.

use std::collections::{BTreeSet, HashMap};

use schwann_ir::{Builder, Expr, Graph, Node, Op, TypeError, Value};

/// A graph, and which of its values pass between subgraphs. Each subgraph recomputes the others.
pub struct SubgraphExtractor<'a> {
    graph: &'a Graph,
    /// For each value, whether it passes from one subgraph to another. Every subgraph has the
    /// graph's inputs.
    is_passed: Vec<bool>,
}

/// What a subgraph needs for its results.
pub struct Dependencies {
    /// The values that it computes.
    pub computed: BTreeSet<Value>,
    /// The values that it takes from other subgraphs.
    pub read: BTreeSet<Value>,
}

impl<'a> SubgraphExtractor<'a> {
    /// Views are recomputed, as is whatever follows from the weights alone. So is whatever follows
    /// from the inputs alone, since that is mostly masks and positions.
    pub fn new(graph: &'a Graph) -> Self {
        let mut has_weights = vec![false; graph.value_count()];
        let mut has_inputs = vec![true; graph.value_count()];
        let mut is_passed = vec![false; graph.value_count()];
        for node in graph.nodes() {
            let any = |flags: &[bool]| {
                node.op.communicates() || node.operands.iter().any(|operand| flags[operand.index()])
            };
            let weights = matches!(node.op, Op::Param(_)) || any(&has_weights);
            let inputs = any(&has_inputs);
            let is_view = matches!(
                node.op,
                Op::Reshape(_)
                    | Op::Transpose(_)
                    | Op::Broadcast(_)
                    | Op::Slice(_)
                    | Op::Windows(_)
                    | Op::CopyToParallelRegion(_)
            );
            for result in node.results.iter().map(|result| result.index()) {
                has_weights[result] = weights;
                has_inputs[result] = inputs;
                is_passed[result] = weights && inputs && !is_view;
            }
        }
        Self { graph, is_passed }
    }

    pub(crate) fn is_passed(&self, value: Value) -> bool {
        self.is_passed[value.index()]
    }

    /// The values that `wanted` depend on, going back no further than those for which `is_given`
    /// holds.
    pub fn dependencies(
        &self,
        wanted: impl IntoIterator<Item = Value>,
        is_given: impl Fn(Value) -> bool,
    ) -> Dependencies {
        let mut computed = BTreeSet::new();
        let mut read = BTreeSet::new();
        let mut pending = Vec::from_iter(wanted);
        while let Some(value) = pending.pop() {
            if self.is_passed(value) && is_given(value) {
                read.insert(value);
            } else if let Some(node) = self
                .graph
                .producer(value)
                .filter(|_| !computed.contains(&value))
            {
                computed.extend(&node.results);
                pending.extend(&node.operands);
            }
        }
        Dependencies { computed, read }
    }

    /// Builds `wanted` from the graph's `inputs` and from the values that are `given`.
    pub fn build<'g>(
        &self,
        builder: &'g Builder,
        inputs: &[Expr<'g>],
        given: HashMap<Value, Expr<'g>>,
        wanted: &[Value],
    ) -> Result<Vec<Expr<'g>>, TypeError> {
        let Dependencies { computed, .. } =
            self.dependencies(wanted.iter().copied(), |value| given.contains_key(&value));
        let mut copies = given;
        copies.extend(
            self.graph
                .inputs()
                .iter()
                .map(|port| port.value)
                .zip(inputs.iter().copied()),
        );
        let is_needed = |node: &&Node| node.results.iter().any(|result| computed.contains(result));
        for node in self.graph.nodes().iter().filter(is_needed) {
            builder.set_origin(node.origin.clone());
            let results = builder.apply_all(
                node.op.clone(),
                &node
                    .operands
                    .iter()
                    .map(|operand| copies[operand])
                    .collect::<Vec<_>>(),
            );
            builder.check()?;
            copies.extend(node.results.iter().copied().zip(results));
        }
        Ok(wanted.iter().map(|value| copies[value]).collect())
    }
}
