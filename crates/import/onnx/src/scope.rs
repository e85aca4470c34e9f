//! Lowers one graph or subgraph, node by node, keeping the value that each name stands for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use schwann_decompose::symbols::Symbols;
use schwann_ir::ops::Operators;
use schwann_ir::{Builder, Expr};

use crate::error::{Outcome, ensure};
use crate::file::{self, Model};
use crate::node::Node;
use crate::proto::{GraphProto, NodeProto};
use crate::tensor::Store;
use crate::{ImportError, ops, order};

/// What all graphs of a model have in common.
pub struct Shared<'m> {
    pub model: &'m Model,
    pub store: RefCell<Store>,
    pub symbols: Symbols,
    operators: &'m Operators,
    /// How many more nodes may be lowered.
    budget: Cell<usize>,
}

/// A loop's body is lowered again when a carried size changes, which compounds in nested loops.
const MAX_RELOWERED_NODES: usize = 200_000;

impl<'m> Shared<'m> {
    pub fn new(model: &'m Model, store: Store, operators: &'m Operators) -> Self {
        let budget = Cell::new(4 * model.all_nodes().len() + MAX_RELOWERED_NODES);
        Self {
            model,
            store: RefCell::new(store),
            symbols: Symbols::default(),
            operators,
            budget,
        }
    }
}

/// The values that the nodes of a graph can read.
pub struct Scope<'m, 'g> {
    pub shared: &'m Shared<'m>,
    pub builder: &'g Builder,
    values: HashMap<&'m str, Expr<'g>>,
}

impl<'m, 'g> Scope<'m, 'g> {
    pub fn new(shared: &'m Shared<'m>, builder: &'g Builder) -> Self {
        Self {
            shared,
            builder,
            values: HashMap::new(),
        }
    }

    pub fn define(&mut self, name: &'m str, value: Expr<'g>) {
        self.values.insert(name, value);
    }

    pub fn get(&self, name: &str) -> Outcome<Expr<'g>> {
        self.values
            .get(name)
            .copied()
            .ok_or_else(|| format!("nothing defines the value `{name}`"))
    }

    /// Adds the initializers and nodes of `graph`, whose inputs are defined already, and gives its
    /// outputs.
    pub fn lower(mut self, graph: &'m GraphProto) -> Result<Vec<Expr<'g>>, ImportError> {
        if !graph.sparse_initializer.is_empty() {
            return Err(ImportError::InvalidGraph(
                "it has sparse initializers, which must be made dense".into(),
            ));
        }
        for proto in &graph.initializer {
            let mut store = self.shared.store.borrow_mut();
            let fail = |problem| ImportError::Weight {
                name: proto.name.clone(),
                problem,
            };
            let tensor = store.read(proto).map_err(fail)?;
            self.builder.set_origin(proto.name.as_str());
            self.define(
                &proto.name,
                store.weights.define(self.builder, &proto.name, tensor),
            );
            self.builder.check().map_err(|error| fail(error.0))?;
        }
        for proto in order::sorted(graph).map_err(ImportError::InvalidGraph)? {
            let opset = self.shared.model.opset(proto);
            self.lower_node(proto, opset)
                .map_err(|problem| ImportError::Node {
                    name: proto.label(),
                    op_type: proto.op_type.clone(),
                    opset,
                    problem,
                })?;
        }
        graph
            .output
            .iter()
            .map(|output| self.get(&output.name).map_err(ImportError::InvalidGraph))
            .collect()
    }

    fn lower_node(&mut self, proto: &'m NodeProto, opset: i64) -> Outcome<()> {
        let budget = self.shared.budget.get().checked_sub(1);
        self.shared
            .budget
            .set(budget.ok_or("loops whose carried sizes change are nested too deeply")?);
        self.builder.set_origin(proto.label());
        let node = Node::new(self, proto, opset)?;
        let results = match self
            .shared
            .operators
            .get(file::domain(&proto.domain), &proto.op_type)
        {
            Some(implementation) => ops::custom::lower(&node, implementation),
            None => ops::find(proto, opset)
                .ok_or("the operator is not supported yet")?
                .apply(&node),
        };
        // A type error comes first: whatever else went wrong may be due to the placeholders that
        // followed it.
        self.builder.check().map_err(|error| error.0)?;
        let results = results?;
        node.expect_all_read()?;
        for (index, name) in proto
            .output
            .iter()
            .enumerate()
            .filter(|(_, name)| !name.is_empty())
        {
            ensure!(
                index < results.len(),
                "output {index} (`{name}`) is not supported yet"
            );
            self.define(name, results[index]);
        }
        Ok(())
    }
}
