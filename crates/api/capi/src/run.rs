//! Runs, on the caller's memory.

use std::{ptr, slice};

use schwann::plugin::SchwannTensor;
use schwann::{Outputs, Pending, Tensor, Value};

use crate::model::SchwannModel;
use crate::pointers::{self, items, reference, result, text};
use crate::status::{Failure, Outcome, SchwannStatus, guarded};

/// A run that has been submitted.
pub struct SchwannPending(Pending);

/// The caller's memory. Nothing that holds one outlives the call that was given it.
#[derive(Clone, Copy)]
struct Borrowed {
    start: *mut u8,
    length: usize,
}

// SAFETY: the caller leaves the memory alone until the call returns.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: the caller vouches for that many bytes.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

impl AsMut<[u8]> for Borrowed {
    fn as_mut(&mut self) -> &mut [u8] {
        if self.length == 0 {
            return &mut [];
        }
        // SAFETY: only outputs are written, and they overlap nothing.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

fn bad_input(message: String) -> Failure {
    Failure(SchwannStatus::BadInput, message)
}

/// The inputs by name, as tensors that borrow the caller's memory.
unsafe fn borrow<'a>(
    inputs: *const SchwannTensor,
    count: usize,
) -> Outcome<Vec<(&'a str, Tensor)>> {
    let mut tensors = Vec::new();
    // SAFETY: the caller vouches for that many.
    for input in unsafe { items(inputs, count, "`inputs`") }? {
        // SAFETY: the caller vouches for a C string.
        let name = unsafe { text(input.name, "the name of an input") }?;
        let (dtype, shape, needed) = input
            .extent()
            .map_err(|problem| bad_input(format!("input `{name}` {problem}")))?;
        let found = if input.data.is_null() { 0 } else { input.bytes };
        if found < needed {
            let message =
                format!("input `{name}` needs {needed} bytes, and its memory has {found}");
            return Err(bad_input(message));
        }
        let memory = Borrowed {
            start: input.data.cast(),
            length: needed,
        };
        tensors.push((name, Tensor::from_bytes(dtype, &shape, memory)?));
    }
    Ok(tensors)
}

/// The outputs that the caller asks for.
struct RequestedOutputs<'a> {
    first: *mut SchwannTensor,
    /// The name of each, and the caller's memory for it if there is any.
    outputs: Vec<(&'a str, Option<Borrowed>)>,
}

impl<'a> RequestedOutputs<'a> {
    unsafe fn read(first: *mut SchwannTensor, count: usize) -> Outcome<Self> {
        let mut outputs = Vec::new();
        // SAFETY: the caller vouches for that many.
        for output in unsafe { items(first, count, "`outputs`") }? {
            // SAFETY: the caller vouches for a C string.
            let name = unsafe { text(output.name, "the name of an output") }?;
            let memory = Borrowed {
                start: output.data.cast(),
                length: output.bytes,
            };
            outputs.push((name, (!memory.start.is_null()).then_some(memory)));
        }
        Ok(Self { first, outputs })
    }

    /// The memory that the caller gave for outputs. It fails if any of that overlaps an input or
    /// another output.
    fn memory(&self, inputs: &[(&str, Tensor)]) -> Outcome<Vec<(&'a str, Borrowed)>> {
        let mut taken: Vec<_> = inputs
            .iter()
            .map(|(name, tensor)| (*name, tensor.as_bytes().as_ptr_range()))
            .collect();
        let mut buffers = Vec::new();
        for &(name, memory) in &self.outputs {
            let Some(memory) = memory else { continue };
            let start = memory.start.cast_const();
            let end = start.wrapping_add(memory.length);
            for (other, range) in &taken {
                if start.max(range.start) < end.min(range.end) {
                    let message =
                        format!("the memory of output `{name}` overlaps that of `{other}`");
                    return Err(bad_input(message));
                }
            }
            taken.push((name, start..end));
            buffers.push((name, memory));
        }
        Ok(buffers)
    }

    /// The requested tensors among `results`, in the caller's order. Each fits its memory.
    fn select(&self, results: Outputs) -> Outcome<Vec<Tensor>> {
        let mut results: Vec<(String, Value)> = results.into_values().collect();
        let mut tensors = Vec::new();
        for (name, memory) in &self.outputs {
            let index = results.iter().position(|(own, _)| own == name);
            let Some((_, Value::Tensor(tensor))) = index.map(|index| results.swap_remove(index))
            else {
                let message = format!("the model has no output `{name}`, or it is asked for twice");
                return Err(bad_input(message));
            };
            let needed = tensor.as_bytes().len();
            let found = memory.map_or(needed, |memory| memory.length);
            if found < needed {
                return Err(bad_input(format!(
                    "output `{name}` needs {needed} bytes, and its memory has {found}"
                )));
            }
            tensors.push(tensor);
        }
        Ok(tensors)
    }

    /// Writes the type and the shape of each result to the caller's array, and its elements too
    /// unless they were computed in place.
    unsafe fn fill(&self, results: Outputs) -> Outcome {
        for (index, tensor) in self.select(results)?.into_iter().enumerate() {
            // SAFETY: `read` was given that many.
            let output = unsafe { &mut *self.first.add(index) };
            let shape = tensor.shape().iter().map(|&size| size as i64);
            *output = SchwannTensor {
                name: output.name,
                data: output.data,
                bytes: output.bytes,
                ..SchwannTensor::describing(tensor.dtype(), shape)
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
                // SAFETY: `select` has checked that there is room.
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
        let requested = RequestedOutputs::read(outputs, output_count)?;
        let named = inputs.iter().map(|(name, tensor)| (*name, tensor));
        requested.fill(model.run_into(named, requested.memory(&inputs)?)?)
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
        let mut copies = Vec::new();
        for (name, input) in borrow(inputs, input_count)? {
            let copy = Tensor::from_bytes(input.dtype(), input.shape(), input.as_bytes().to_vec())?;
            copies.push((name, Value::Tensor(copy)));
        }
        let submitted = SchwannPending(model.submit(copies));
        pending.write(Box::into_raw(Box::new(submitted)));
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
        RequestedOutputs::read(outputs, output_count)?.fill(pending.0.wait()?)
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
