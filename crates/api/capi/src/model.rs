//! Opening and describing models.

use std::ffi::{CString, c_char, c_void};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use schwann::plugin::SchwannTensor;
use schwann::{Model, TensorInfo};

use crate::options::{self, SchwannOption};
use crate::pointers::{self, items, reference, result};
use crate::status::{Failure, Outcome, SchwannStatus, c_string, guarded};

/// A model that is ready to run.
pub struct SchwannModel {
    pub(crate) model: Arc<Model>,
    inputs: Ports,
    outputs: Ports,
}

/// The inputs or the outputs of a model, as C sees them.
struct Ports {
    tensors: Vec<SchwannTensor>,
    _names: Vec<CString>,
}

impl Ports {
    fn new(ports: &[TensorInfo]) -> Outcome<Self> {
        if let Some(port) = ports.iter().find(|port| port.container.is_some()) {
            return Err(Failure(
                SchwannStatus::BadModel,
                format!("C passes only tensors, and the model has `{port}`"),
            ));
        }
        let names: Vec<_> = ports.iter().map(|port| c_string(&port.name)).collect();
        let tensors = ports.iter().zip(&names).map(|(port, name)| {
            let shape = port.shape.iter().map(|label| label.parse().unwrap_or(-1));
            SchwannTensor {
                name: name.as_ptr(),
                ..SchwannTensor::describing(port.dtype, shape)
            }
        });
        Ok(Self {
            tensors: tensors.collect(),
            _names: names,
        })
    }

    /// Gives the tensors of `ports`, and writes their number to `count`. A null model has none.
    unsafe fn give(ports: Option<&Self>, count: *mut usize) -> *const SchwannTensor {
        let tensors = ports.map_or(&[][..], |ports| &ports.tensors);
        if !count.is_null() {
            // SAFETY: the caller vouches for it.
            unsafe { count.write(tensors.len()) };
        }
        tensors.as_ptr()
    }
}

/// Runs `open` on a thread of its own. The caller's thread may have a small stack, and Rust would
/// leave its record of the main thread behind for leak checkers to find.
pub fn on_own_thread<T: Send + 'static>(
    open: impl FnOnce() -> Result<T, schwann::Error> + Send + 'static,
) -> Outcome<T> {
    const STACK_BYTES: usize = 8 << 20;
    let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(open);
    let thread = thread.map_err(|error| {
        let message = format!("cannot start a thread: {error}");
        Failure(SchwannStatus::NoResource, message)
    })?;
    Ok(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?)
}

impl SchwannModel {
    /// The handle that C holds for `model`, until `schwann_unload`.
    fn handle(model: Model) -> Outcome<*mut Self> {
        let description = model.describe();
        Ok(Box::into_raw(Box::new(Self {
            model: Arc::new(model),
            inputs: Ports::new(&description.inputs)?,
            outputs: Ports::new(&description.outputs)?,
        })))
    }
}

/// Opens an artifact, or compiles an ONNX file, the folder of an encoder or a hub id through the
/// cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_load(
    path: *const c_char,
    options: *const SchwannOption,
    option_count: usize,
    model: *mut *mut SchwannModel,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let path = pointers::path(path, "`path`")?.to_path_buf();
        let handle = result(model, "`model`")?;
        let options = options::read_for_model(options, option_count)?;
        let model = on_own_thread(move || schwann::compile(path, &options))?;
        handle.write(SchwannModel::handle(model)?);
        Ok(())
    })
}

/// Opens the contents of an artifact, or compiles those of an ONNX file through the cache. `data`
/// may be freed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_load_bytes(
    data: *const c_void,
    bytes: usize,
    options: *const SchwannOption,
    option_count: usize,
    model: *mut *mut SchwannModel,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let contents = items(data.cast::<u8>(), bytes, "`data`")?.to_vec();
        let handle = result(model, "`model`")?;
        let options = options::read_for_model(options, option_count)?;
        let model = on_own_thread(move || schwann::compile_bytes(contents, &options))?;
        handle.write(SchwannModel::handle(model)?);
        Ok(())
    })
}

/// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_save(
    model: *const SchwannModel,
    path: *const c_char,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        Ok(reference(model, "`model`")?
            .model
            .save(pointers::path(path, "`path`")?)?)
    })
}

/// Frees a model that no call is using, or does nothing with null. Its submitted runs go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_unload(model: *mut SchwannModel) {
    // SAFETY: it came from `SchwannModel::handle`, and the caller gives it up.
    unsafe { pointers::free(model) }
}

/// The name, type and shape of each input, valid as long as the model is. Their number goes to
/// `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_inputs(
    model: *const SchwannModel,
    count: *mut usize,
) -> *const SchwannTensor {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Ports::give(model.as_ref().map(|model| &model.inputs), count) }
}

/// The name, type and shape of each output, valid as long as the model is. Their number goes to
/// `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_outputs(
    model: *const SchwannModel,
    count: *mut usize,
) -> *const SchwannTensor {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Ports::give(model.as_ref().map(|model| &model.outputs), count) }
}
