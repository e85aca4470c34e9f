//! Finds what nodes depend on, and an order in which they can run. Not every exporter writes them
//! in one.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::error::{Outcome, ensure};
use crate::proto::{GraphProto, NodeProto};

/// The names that the subgraphs of `node` read from outside themselves.
pub fn captures(node: &NodeProto) -> BTreeSet<&str> {
    node.subgraphs().flat_map(free_names).collect()
}

fn free_names(graph: &GraphProto) -> Vec<&str> {
    let defined: HashSet<&str> = given_names(graph)
        .chain(graph.node.iter().flat_map(results))
        .collect();
    let read = graph
        .node
        .iter()
        .flat_map(reads)
        .chain(graph.output.iter().map(|output| output.name.as_str()));
    read.filter(|name| !defined.contains(name)).collect()
}

fn given_names(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    inputs.chain(graph.initializer.iter().map(|tensor| tensor.name.as_str()))
}

fn reads(node: &NodeProto) -> Vec<&str> {
    node.input
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
        .chain(captures(node))
        .collect()
}

fn results(node: &NodeProto) -> impl Iterator<Item = &str> {
    node.output
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotBegun,
    Begun,
    Done,
}

/// The nodes of `graph`, each after those that it reads, and otherwise in the order of the file.
pub fn sorted(graph: &GraphProto) -> Outcome<Vec<&NodeProto>> {
    let producers = producers(graph)?;
    let mut visits = vec![Visit::NotBegun; graph.node.len()];
    let mut order = Vec::with_capacity(graph.node.len());
    // An explicit stack, because a chain of nodes can be longer than the call stack is deep.
    let mut pending: Vec<usize> = (0..graph.node.len()).rev().collect();
    while let Some(index) = pending.pop() {
        let node = &graph.node[index];
        match visits[index] {
            Visit::NotBegun => {
                visits[index] = Visit::Begun;
                pending.push(index);
                for &producer in reads(node)
                    .into_iter()
                    .filter_map(|name| producers.get(name))
                {
                    ensure!(
                        visits[producer] != Visit::Begun,
                        "node `{}` is part of a cycle",
                        node.label()
                    );
                    pending.push(producer);
                }
            }
            Visit::Begun => {
                visits[index] = Visit::Done;
                order.push(node);
            }
            Visit::Done => {}
        }
    }
    Ok(order)
}

/// The index of the node that defines each name.
fn producers(graph: &GraphProto) -> Outcome<HashMap<&str, usize>> {
    let given: HashSet<&str> = given_names(graph).collect();
    let mut producers = HashMap::new();
    for (index, node) in graph.node.iter().enumerate() {
        for name in results(node) {
            ensure!(
                !given.contains(name) && producers.insert(name, index).is_none(),
                "`{name}` is defined twice"
            );
        }
    }
    Ok(producers)
}
