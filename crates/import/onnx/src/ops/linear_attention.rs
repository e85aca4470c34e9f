//! LinearAttention: each head keeps a matrix that maps keys to values, and updates it token by
//! token.

use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use super::loops::{Iteration, build_loop};
use super::multi_head::{self, shape_of};
use super::{axes, reduce};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn attention<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    node.allow(&["chunk_size"]);
    let tokens = TokenInputs::of(node)?;
    let [count, batch, heads, key_dim] = [0, 1, 2, 3].map(|axis| tokens.keys.dim(axis));
    let state_shape = [batch, heads, key_dim.clone(), tokens.values.dim(4)];
    let queries = node.input(0)?;
    let past = node.optional_input(3);
    let zeros = || tokens.keys.scalar(0.0).broadcast(&state_shape);
    let initial = past.map_or_else(zeros, |past| past.cast(DType::F32).reshape(&state_shape));
    let keeps_states = node
        .proto
        .output
        .get(2)
        .is_some_and(|name| !name.is_empty());

    let finished = build_loop(
        &node.scope.shared.symbols,
        node.builder.size(&count),
        None,
        &[initial],
        |region, number, carried| {
            let current = |name, x| region.capture(name, x).gather(0, number);
            let key = current("keys", tokens.keys);
            let mut value = current("values", tokens.values);
            let mut state = carried[0];
            if let Some(decays) = tokens.decays {
                state = state * current("decays", decays);
            }
            if let Some(rates) = tokens.rates {
                value = (value - reduce::sum(state * key, &[2])) * current("rates", rates);
            }
            state = (state + key * value).reshape(&state_shape);
            let mut scan_outputs = vec![current("queries", tokens.queries).matmul(state)];
            if keeps_states {
                scan_outputs.push(state);
            }
            Ok(Iteration {
                condition: None,
                carried: vec![state],
                scan_outputs,
            })
        },
    )?;

    let stacked: Vec<Expr> = finished
        .stacked(&node.scope.shared.symbols)
        .into_iter()
        .map(|x| x.move_axis(0, 1))
        .collect();
    let sums = axes::merge(stacked[0], 2..5);
    let output = match node.float("scale", 0.0)? {
        0.0 => {
            sums / node
                .builder
                .size(&key_dim)
                .cast(DType::F32)
                .unary(UnaryFn::Sqrt)
        }
        scale => sums * scale,
    };
    let states = finished
        .carried
        .iter()
        .chain(&stacked[1..])
        .map(|state| state.cast(past.unwrap_or(queries).dtype()));
    Ok([output.cast(queries.dtype())]
        .into_iter()
        .chain(states)
        .collect())
}

/// The inputs in `f32`, as `[tokens, batch, state heads, rows, columns]`: a matrix to go with each
/// head's state.
struct TokenInputs<'g> {
    /// A row for each query head that reads the state.
    queries: Expr<'g>,
    /// A column.
    keys: Expr<'g>,
    /// A row.
    values: Expr<'g>,
    /// What is left of the state, or of each of its rows, after a token.
    decays: Option<Expr<'g>>,
    /// How far the delta rule moves the state towards the value.
    rates: Option<Expr<'g>>,
}

impl<'g> TokenInputs<'g> {
    fn of(node: &Node<'_, 'g>) -> Outcome<Self> {
        let query_heads = multi_head::count(node, "q_num_heads")?;
        let key_heads = multi_head::count(node, "kv_num_heads")?;
        let repeats_keys = node.flag("v_num_heads", false)?;
        ensure!(
            !repeats_keys || query_heads == key_heads,
            "`v_num_heads` needs as many query heads as key heads"
        );
        let state_heads = if repeats_keys {
            multi_head::count(node, "v_num_heads")?
        } else {
            key_heads.clone()
        };
        let rules = [
            ("gated_delta", [true; 2]),
            ("gated", [true, false]),
            ("delta", [false, true]),
            ("linear", [false; 2]),
        ];
        let [is_gated, is_delta] = node.choice("update_rule", &rules)?;

        let [batch, tokens, _] = shape_of(node.input(0)?)?;
        let rows = |index: usize, heads: &Dim, rows: Dim| -> Outcome<Expr<'g>> {
            let x = node.input(index)?;
            let [_, _, hidden] = shape_of(x)?;
            let width = hidden.floor_div(&(heads * &rows));
            let x = x
                .cast(DType::F32)
                .broadcast(&[batch.clone(), tokens.clone(), hidden]);
            Ok(axes::regroup(x, 2..3, &[heads.clone(), rows, width]).move_axis(1, 0))
        };
        let per_state = |x: Expr<'g>| {
            let shape = [
                x.dim(0),
                x.dim(1),
                x.dim(2),
                state_heads.floor_div(&key_heads),
                x.dim(3),
                x.dim(4),
            ];
            axes::regroup(
                x.unsqueeze(3).broadcast(&shape),
                2..4,
                std::slice::from_ref(&state_heads),
            )
        };
        let decays = is_gated
            .then(|| rows(4, &state_heads, Dim::ONE))
            .transpose()?;
        let rates = is_delta.then(|| rows(5, &Dim::ONE, Dim::ONE)).transpose()?;
        Ok(Self {
            queries: per_state(rows(0, &key_heads, query_heads.floor_div(&key_heads))?),
            keys: per_state(rows(1, &key_heads, Dim::ONE)?).transpose_matrix(),
            values: rows(2, &state_heads, Dim::ONE)?,
            decays: decays.map(|logarithms| logarithms.unary(UnaryFn::Exp).transpose_matrix()),
            rates: rates.map(|rates| rates.move_axis(4, 2)),
        })
    }
}
