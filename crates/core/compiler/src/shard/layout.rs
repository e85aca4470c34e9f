//! Works out, from the outputs back, which part of each value a rank computes.

use schwann_ir::{Graph, Node, Op, Value};

use super::choice::{Chooser, Role};
use super::propagate::operands_for;
use super::split::{Parts, Split};

/// How a value is split among the ranks; `None` if each has all of it.
pub(super) type Layout = Option<Split>;

/// How a rank computes one node.
pub(super) struct Strategy {
    /// The layout of the result, before any sum over the ranks.
    pub result: Layout,
    /// The layout in which each operand is read.
    pub operands: Vec<Layout>,
    /// The node's role. A column-parallel matmul has none here, since its layouts say everything.
    pub role: Option<Role>,
    /// The part of the sum over the ranks that the readers need.
    pub wanted: Layout,
}

/// What the readers of a value need of it.
#[derive(Clone, Default)]
enum Need {
    #[default]
    Unread,
    Part(Split),
    /// The value is computed in this split even if other readers need more, which is then gathered.
    Firm(Split),
    Whole,
}

impl Need {
    fn add(&mut self, layout: &Layout) {
        *self = match (std::mem::take(self), layout) {
            (Self::Firm(split), _) => Self::Firm(split),
            // Gathering the tokens for one reader is better than computing all of them on every
            // rank.
            (_, Some(split)) if split.parts == Parts::Even => Self::Firm(split.clone()),
            (Self::Unread, Some(split)) => Self::Part(split.clone()),
            (Self::Part(earlier), Some(split)) => {
                earlier.joined(split).map_or(Self::Whole, Self::Part)
            }
            _ => Self::Whole,
        };
    }

    fn layout(&self) -> Layout {
        if let Self::Part(split) | Self::Firm(split) = self {
            Some(split.filled())
        } else {
            None
        }
    }
}

/// The strategy of each node, and the layout of each input. The only inputs that are split are
/// state.
pub(super) fn lay_out(
    graph: &Graph,
    chooser: &Chooser,
    splits_tokens: bool,
) -> (Vec<Strategy>, Vec<Layout>) {
    let mut needs = vec![Need::Unread; graph.value_count()];
    let state = graph.state();
    let given_out = graph
        .outputs()
        .iter()
        .filter(|port| state.iter().all(|own| own.after != port.value));
    for port in given_out {
        needs[port.value.index()] = Need::Whole;
    }
    let backwards = graph.nodes().iter().rev().map(|node| {
        let wanted = node
            .results
            .first()
            .and_then(|result| needs[result.index()].layout());
        let strategy = strategy_of(graph, node, chooser, wanted);
        for (place, (&operand, layout)) in node.operands.iter().zip(&strategy.operands).enumerate()
        {
            // Between the layers that need all tokens, each rank has only its own.
            let is_gathered =
                splits_tokens && place == 0 && strategy.result.is_some() && chooser.is_layer(node);
            needs[operand.index()].add(&if is_gathered {
                tokens(graph, operand)
            } else {
                layout.clone()
            });
        }
        // Validation reads the logits too, and must find the weights as training has them.
        if let Some(Role::Loss(classes)) = &strategy.role {
            needs[node.operands[0].index()] = Need::Firm(classes.clone());
        }
        strategy
    });
    let strategies: Vec<Strategy> = backwards.collect::<Vec<_>>().into_iter().rev().collect();
    let of_input = |value: Value| {
        needs[value.index()]
            .layout()
            .filter(|_| state.iter().any(|own| own.before == value))
    };
    (
        strategies,
        graph
            .inputs()
            .iter()
            .map(|port| of_input(port.value))
            .collect(),
    )
}

fn tokens(graph: &Graph, rows: Value) -> Layout {
    Some(Split {
        axis: graph.ty(rows).rank() - 2,
        parts: Parts::Even,
    })
}

fn strategy_of(graph: &Graph, node: &Node, chooser: &Chooser, wanted: Layout) -> Strategy {
    let role = node
        .results
        .first()
        .and_then(|result| chooser.roles.get(result));
    let summed = |operands| Strategy {
        result: None,
        operands,
        role: role.cloned(),
        wanted: wanted.clone(),
    };
    let through = |split: &Split| {
        let operands = match node.op {
            Op::Param(_) => split.owners().map(|_| Vec::new())?,
            _ => operands_for(graph, node, split)?,
        };
        Some(Strategy {
            result: Some(split.clone()),
            operands,
            role: None,
            wanted: None,
        })
    };
    let strategy = match role {
        Some(Role::Rows(split)) => Some(summed(vec![
            Some(split.clone()),
            Some(split.along(split.axis - 1)),
        ])),
        Some(Role::Lookup(split) | Role::Loss(split)) => {
            Some(summed(vec![Some(split.clone()), None]))
        }
        Some(Role::Columns(own)) => through(
            wanted
                .as_ref()
                .filter(|split| split.axis == own.axis)
                .unwrap_or(own),
        ),
        None if chooser.keeps_whole(node) => None,
        None => wanted.as_ref().and_then(through),
    };
    strategy.unwrap_or_else(|| Strategy {
        result: None,
        operands: vec![None; node.operands.len()],
        role: None,
        wanted: None,
    })
}
