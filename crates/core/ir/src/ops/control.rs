//! Control flow, and sizes that depend on data.
//!
//! A region is a closed graph: what it reads from outside arrives as operands. It shares the
//! symbols and weights of its surroundings. A symbol that is new in a declared type takes the size
//! that the value turns out to have.

use super::{Dynamic, RunRegion, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{Container, DType, Datum, Dim, EvalError, Graph, List, Port, Tensor, Type, TypeError};

fn types_of<'a>(region: &'a Graph, ports: &[Port]) -> Vec<&'a Type> {
    ports.iter().map(|port| region.ty(port.value)).collect()
}

/// Checks all but the sizes, which are compared when values cross the border of a region.
pub(super) fn expect_alike(found: &[&Type], declared: &[&Type]) -> Result<(), TypeError> {
    let signature = |ty: &&Type| (ty.dtype, ty.rank(), ty.container);
    let alike = found
        .iter()
        .map(signature)
        .eq(declared.iter().map(signature));
    ensure!(
        alike,
        "expected values like {}, found {}",
        List(declared),
        List(found)
    );
    Ok(())
}

pub(super) fn scalar(datum: &Datum) -> Result<i128, EvalError> {
    Ok(datum.tensor()?.ints()[0])
}

/// Runs one of two regions on the operands that follow a `bool[]` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct If {
    /// The types of the results.
    pub results: Vec<Type>,
    /// Runs if the condition holds.
    pub if_true: Graph,
    /// Runs otherwise.
    pub if_false: Graph,
}
attrs!(If "if" { results, if_true, if_false });

impl If {
    /// Runs the branch that the condition picks.
    pub(super) fn run<E: From<EvalError>>(
        &self,
        operands: &[Datum],
        run: &mut RunRegion<E>,
    ) -> Result<Vec<Datum>, E> {
        run(usize::from(scalar(&operands[0])? == 0), &operands[1..])
    }
}

impl Dynamic for If {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let condition = Type::new(DType::Bool, []);
        for region in self.regions() {
            expect_alike(
                operands,
                &[vec![&condition], types_of(region, region.inputs())].concat(),
            )?;
            expect_alike(
                &types_of(region, region.outputs()),
                &self.results.iter().collect::<Vec<_>>(),
            )?;
        }
        Ok(self.results.clone())
    }

    fn eval(&self, operands: &[Datum], run: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        self.run(operands, run)
    }

    fn regions(&self) -> Vec<&Graph> {
        vec![&self.if_true, &self.if_false]
    }
}

/// Runs a region repeatedly, carrying values from each iteration to the next.
///
/// The operands are the maximum trip count (`int64[]`), whether to start (`bool[]`), the carried
/// values, and the loop-invariant values. The body takes the iteration's number, the carried values
/// and the invariant values; it gives whether to go on, and the carried values. The results are the
/// carried values at the end.
///
/// The body may have further outputs (scan outputs). The loop's result for each is a sequence with
/// the tensor of every iteration. That takes linear time, whereas a carried sequence is copied,
/// though without its elements, in every iteration.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    /// The types of the results.
    pub results: Vec<Type>,
    /// The loop body.
    pub body: Graph,
}
attrs!(Loop "loop" { results, body });

impl Loop {
    /// The number of carried values. The other results are scan outputs.
    fn carried(&self) -> usize {
        let given = self
            .body
            .outputs()
            .iter()
            .skip(1)
            .map(|port| self.body.ty(port.value));
        self.results
            .iter()
            .zip(given)
            .take_while(|(result, given)| result.container == given.container)
            .count()
    }

    /// Runs the body until the limit is reached or the condition fails.
    pub(super) fn run<E: From<EvalError>>(
        &self,
        operands: &[Datum],
        run: &mut RunRegion<E>,
    ) -> Result<Vec<Datum>, E> {
        let carried = self.carried();
        let mut scanned = vec![Vec::new(); self.results.len() - carried];
        // Slot 0 holds the condition between iterations, and the iteration's number during one.
        let mut state = operands[1..].to_vec();
        for iteration in 0..scalar(&operands[0])? {
            if scalar(&state[0])? == 0 {
                break;
            }
            state[0] = Datum::Tensor(Tensor::from_ints(DType::I64, &[], [iteration]));
            let mut outputs = run(0, &state)?;
            for (sequence, item) in scanned.iter_mut().zip(outputs.drain(1 + carried..)) {
                sequence.push(item.tensor()?.clone());
            }
            state.splice(..outputs.len(), outputs);
        }
        Ok(state
            .drain(1..=carried)
            .chain(scanned.into_iter().map(Datum::Container))
            .collect())
    }
}

impl Dynamic for Loop {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let counter = Type::new(DType::I64, []);
        let flag = Type::new(DType::Bool, []);
        let (carried, scanned) = self.results.split_at(self.carried());
        let are_sequences = scanned
            .iter()
            .all(|ty| ty.container == Some(Container::Sequence));
        ensure!(
            are_sequences,
            "the body does not give values like {}",
            List(&self.results)
        );
        let items: Vec<Type> = scanned
            .iter()
            .map(|ty| ty.with_shape(ty.shape.clone()))
            .collect();
        let carried: Vec<&Type> = carried.iter().collect();
        let items: Vec<&Type> = items.iter().collect();
        ensure!(
            operands.len() >= 2 + carried.len(),
            "a loop needs a limit, a condition and its carried values"
        );
        expect_alike(
            &operands[..2 + carried.len()],
            &[&[&counter, &flag], &carried[..]].concat(),
        )?;
        expect_alike(
            &types_of(&self.body, self.body.inputs()),
            &[&[&counter], &operands[2..]].concat(),
        )?;
        expect_alike(
            &types_of(&self.body, self.body.outputs()),
            &[&[&flag], &carried[..], &items[..]].concat(),
        )?;
        Ok(self.results.clone())
    }

    fn eval(&self, operands: &[Datum], run: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        self.run(operands, run)
    }

    fn regions(&self) -> Vec<&Graph> {
        vec![&self.body]
    }
}

/// The positions, ascending, at which a `bool` vector is true.
#[derive(Clone, Debug, PartialEq)]
pub struct NonZero {
    /// A new symbol for their number.
    pub count: Dim,
}
attrs!(NonZero "nonzero" { count });

impl Dynamic for NonZero {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [mask] = exactly(operands)?;
        expect_alike(&[mask], &[&Type::new(DType::Bool, [Dim::ONE])])?;
        Ok(vec![Type::new(DType::I64, [self.count.clone()])])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let mask = operands[0].tensor()?.bytes();
        let positions: Vec<i128> = (0..)
            .zip(mask.iter())
            .filter(|&(_, &set)| set != 0)
            .map(|(at, _)| at)
            .collect();
        Ok(vec![Datum::Tensor(Tensor::from_ints(
            DType::I64,
            &[positions.len()],
            positions,
        ))])
    }
}
