//! Runs, on the caller's memory.

use std::ops::Range;
use std::{ptr, slice};

use schwann::plugin::SchwannTensor;
use schwann::{Outputs, Pending, Tensor, Value};

use crate::model::SchwannModel;
use crate::pointers::{self, items, reference, result, text};
use crate::status::{Failure, Outcome, SchwannStatus, guarded};

/// A run that has been submitted.
pub struct SchwannPending(Pending);

/// The caller's memory. Nothing that holds one outlives the call that was given it.
struct Borrowed(*mut u8, usize);

// SAFETY: the caller leaves the memory alone until the call returns.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller vouches for that many bytes.
        if self.1 == 0 {
            &[]
        } else {
            unsafe { slice::from_raw_parts(self.0, self.1) }
        }
    }
}

impl AsMut<[u8]> for Borrowed {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: only outputs are written, and they overlap nothing.
        if self.1 == 0 {
            &mut []
        } else {
            unsafe { slice::from_raw_parts_mut(self.0, self.1) }
        }
    }
}

fn bad_input(message: String) -> Failure {
    Failure(SchwannStatus::BadInput, message)
}

/// The inputs by name, in the caller's memory.
unsafe fn borrow<'a>(
    inputs: *const SchwannTensor,
    count: usize,
) -> Outcome<Vec<(&'a str, Tensor)>> {
    let borrow = |input: &SchwannTensor| {
        // SAFETY: the caller vouches for a C string.
        let name = unsafe { text(input.name, "the name of an input") }?;
        let (dtype, shape, needed) = input
            .extent()
            .map_err(|problem| bad_input(format!("input `{name}` {problem}")))?;
        let found = if input.data.is_null() { 0 } else { input.bytes };
        if found < needed {
            return Err(bad_input(format!(
                "input `{name}` needs {needed} bytes, and its memory has {found}"
            )));
        }
        Ok((
            name,
            Tensor::from_bytes(dtype, &shape, Borrowed(input.data.cast(), needed))?,
        ))
    };
    // SAFETY: the caller vouches for that many.
    unsafe { items(inputs, count, "`inputs`") }?
        .iter()
        .map(borrow)
        .collect()
}

/// The outputs that the caller asks for.
struct Wanted<'a> {
    first: *mut SchwannTensor,
    outputs: Vec<(&'a str, Option<Range<*mut u8>>)>,
}

impl<'a> Wanted<'a> {
    unsafe fn read(first: *mut SchwannTensor, count: usize) -> Outcome<Self> {
        let output = |output: &SchwannTensor| {
            let start = output.data.cast::<u8>();
            // SAFETY: the caller vouches for a C string.
            let name = unsafe { text(output.name, "the name of an output") }?;
            Ok((
                name,
                (!start.is_null()).then(|| start..start.wrapping_add(output.bytes)),
            ))
        };
        // SAFETY: the caller vouches for that many.
        let outputs = unsafe { items(first, count, "`outputs`") }?;
        Ok(Self {
            first,
            outputs: outputs.iter().map(output).collect::<Outcome<_>>()?,
        })
    }

    /// That of the outputs which have some, if none of it overlaps other memory of the run.
    fn memory(&self, inputs: &[(&str, Tensor)]) -> Outcome<Vec<(&'a str, Borrowed)>> {
        let lent = self
            .outputs
            .iter()
            .filter_map(|(name, memory)| Some((*name, memory.clone()?)));
        let mut taken: Vec<_> = inputs
            .iter()
            .map(|(name, tensor)| (*name, tensor.as_bytes().as_ptr_range()))
            .collect();
        let checked = lent.map(|(name, memory)| {
            let own = memory.start.cast_const()..memory.end.cast_const();
            if let Some((other, _)) = taken
                .iter()
                .find(|(_, other)| own.start.max(other.start) < own.end.min(other.end))
            {
                return Err(bad_input(format!(
                    "the memory of output `{name}` overlaps that of `{other}`"
                )));
            }
            taken.push((name, own));
            Ok((
                name,
                Borrowed(memory.start, memory.end.addr() - memory.start.addr()),
            ))
        });
        checked.collect()
    }

    /// Describes each of `results` in its place, and puts its elements where they are not yet.
    unsafe fn fill(&self, results: Outputs) -> Outcome {
        let mut results: Vec<(String, Value)> = results.into_values().collect();
        let take = |(name, memory): &(&str, Option<Range<*mut u8>>)| {
            let found = results
                .iter()
                .position(|(own, _)| own == name)
                .map(|place| results.swap_remove(place));
            let Some((_, Value::Tensor(tensor))) = found else {
                return Err(bad_input(format!(
                    "the model has no output `{name}`, or it is asked for twice"
                )));
            };
            match (
                tensor.as_bytes().len(),
                memory
                    .as_ref()
                    .map(|memory| memory.end.addr() - memory.start.addr()),
            ) {
                (needed, Some(found)) if found < needed => Err(bad_input(format!(
                    "output `{name}` needs {needed} bytes, and its memory has {found}"
                ))),
                _ => Ok(tensor),
            }
        };
        for (place, tensor) in self
            .outputs
            .iter()
            .map(take)
            .collect::<Outcome<Vec<_>>>()?
            .into_iter()
            .enumerate()
        {
            // SAFETY: `read` was given that many.
            let output = unsafe { &mut *self.first.add(place) };
            let described = SchwannTensor::describing(
                tensor.dtype(),
                tensor.shape().iter().map(|&size| size as i64),
            );
            *output = SchwannTensor {
                name: output.name,
                data: output.data,
                bytes: output.bytes,
                ..described
            };
            let bytes = tensor.as_bytes();
            if output.data.is_null() {
                let own = Box::into_raw(tensor.into_bytes().into_boxed_slice());
                output.data = if own.is_empty() {
                    ptr::null_mut()
                } else {
                    own.cast()
                };
                output.bytes = own.len();
            } else if !ptr::addr_eq(bytes.as_ptr(), output.data) {
                // SAFETY: it has room, as checked above.
                unsafe { ptr::copy(bytes.as_ptr(), output.data.cast(), bytes.len()) };
            }
        }
        Ok(())
    }
}

/// Computes the `outputs` that are named, and sets their `dtype`, `rank` and `shape`. Inputs are
/// read where they are.
///
/// An output that has `data` is computed there, within its `bytes`. Any other gets memory, which
/// `schwann_free` frees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_run(
    model: *const SchwannModel,
    inputs: *const SchwannTensor,
    input_count: usize,
    outputs: *mut SchwannTensor,
    output_count: usize,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let model = &reference(model, "`model`")?.model;
        let inputs = borrow(inputs, input_count)?;
        let wanted = Wanted::read(outputs, output_count)?;
        wanted.fill(model.run_into(
            inputs.iter().map(|(name, tensor)| (*name, tensor)),
            wanted.memory(&inputs)?,
        )?)
    })
}

/// Starts a run on a copy of `inputs`, and returns at once. Runs that wait together are joined if
/// that cannot change their outputs. Pass `pending` to either `schwann_wait` or `schwann_cancel`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_submit(
    model: *const SchwannModel,
    inputs: *const SchwannTensor,
    input_count: usize,
    pending: *mut *mut SchwannPending,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let model = &reference(model, "`model`")?.model;
        let pending = result(pending, "`pending`")?;
        let copies = borrow(inputs, input_count)?
            .into_iter()
            .map(|(name, input)| {
                Ok((
                    name,
                    Value::Tensor(Tensor::from_bytes(
                        input.dtype(),
                        input.shape(),
                        input.as_bytes().to_vec(),
                    )?),
                ))
            });
        pending.write(Box::into_raw(Box::new(SchwannPending(
            model.submit(copies.collect::<Outcome<Vec<_>>>()?),
        ))));
        Ok(())
    })
}

/// Waits for a submitted run, and gives its `outputs` as `schwann_run` does. It frees `pending`,
/// even if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_wait(
    pending: *mut SchwannPending,
    outputs: *mut SchwannTensor,
    output_count: usize,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers, and gives `pending` up.
    guarded(|| unsafe {
        let pending = Box::from_raw(result(pending, "`pending`")?);
        Wanted::read(outputs, output_count)?.fill(pending.0.wait()?)
    })
}

/// Gives up a submitted run and frees `pending`, or does nothing with null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_cancel(pending: *mut SchwannPending) {
    // SAFETY: it came from `schwann_submit`, and the caller gives it up.
    unsafe { pointers::free(pending) }
}

/// Frees the memory that schwann gave an output, and clears its `data` and `bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_free(output: *mut SchwannTensor) {
    // SAFETY: the caller vouches for the tensor, whose memory `fill` made with that length.
    unsafe {
        if let Some(output) = output.as_mut() {
            pointers::free(ptr::slice_from_raw_parts_mut(
                output.data.cast::<u8>(),
                output.bytes,
            ));
            output.data = ptr::null_mut();
            output.bytes = 0;
        }
    }
}
