//! The types from which the C header is generated. Their layout never changes; only `SchwannCall`
//! may grow, at its end.

use std::ffi::{c_char, c_void};

/// The most axes of a tensor.
pub const SCHWANN_MAX_RANK: usize = 32;

/// An element type. The numbers are ONNX's. Its types that have no constant here are valid too, and
/// take a byte for each element.
pub type SchwannDType = i32;

/// `float`.
pub const SCHWANN_FLOAT32: SchwannDType = 1;
/// `uint8_t`.
pub const SCHWANN_UINT8: SchwannDType = 2;
/// `int8_t`.
pub const SCHWANN_INT8: SchwannDType = 3;
/// `uint16_t`.
pub const SCHWANN_UINT16: SchwannDType = 4;
/// `int16_t`.
pub const SCHWANN_INT16: SchwannDType = 5;
/// `int32_t`.
pub const SCHWANN_INT32: SchwannDType = 6;
/// `int64_t`.
pub const SCHWANN_INT64: SchwannDType = 7;
/// A byte that is 0 or 1.
pub const SCHWANN_BOOL: SchwannDType = 9;
/// IEEE half precision.
pub const SCHWANN_FLOAT16: SchwannDType = 10;
/// `double`.
pub const SCHWANN_FLOAT64: SchwannDType = 11;
/// `uint32_t`.
pub const SCHWANN_UINT32: SchwannDType = 12;
/// `uint64_t`.
pub const SCHWANN_UINT64: SchwannDType = 13;
/// The upper half of a `float`.
pub const SCHWANN_BFLOAT16: SchwannDType = 16;

/// A dense array in row-major order, in memory that it only points to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SchwannTensor {
    /// The tensor's name in the model.
    pub name: *const c_char,
    /// The element type.
    pub dtype: SchwannDType,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis. A negative size is not known before a run.
    pub shape: [i64; SCHWANN_MAX_RANK],
    /// The elements.
    pub data: *mut c_void,
    /// The size of the memory at `data`, which may be more than the elements need.
    pub bytes: usize,
}

/// Processes the items from `begin` up to `end`, for `parallel_for`.
pub type SchwannWork = unsafe extern "C" fn(context: *mut c_void, begin: usize, end: usize);

/// What a custom operator is given. It is valid until the operator returns.
#[repr(C)]
pub struct SchwannCall {
    /// The node's inputs, for reading only. They have no names.
    pub inputs: *const SchwannTensor,
    /// The number of inputs.
    pub input_count: usize,
    /// The node's outputs.
    pub outputs: *mut SchwannTensor,
    /// The number of outputs.
    pub output_count: usize,
    /// The node's attributes by name: floats as `float`, integers as `int64_t`, a string as its
    /// bytes without a zero byte.
    pub attributes: *const SchwannTensor,
    /// The number of attributes.
    pub attribute_count: usize,
    /// Calls `work` on the model's threads, for chunks of `grain` items that cover `count`, and
    /// waits for them all.
    pub parallel_for: unsafe extern "C" fn(
        call: *const SchwannCall,
        count: usize,
        grain: usize,
        work: SchwannWork,
        context: *mut c_void,
    ),
    /// The most threads that `parallel_for` uses.
    pub threads: usize,
    /// The operator's `context`.
    pub context: *mut c_void,
}

/// Gives null on success, or a message that stays valid until this thread's next call. It must not
/// throw.
pub type SchwannFunction = Option<unsafe extern "C" fn(call: *const SchwannCall) -> *const c_char>;

/// A custom operator. Several threads may call its functions at once.
#[repr(C)]
pub struct SchwannOperator {
    /// The ONNX domain of its nodes.
    pub domain: *const c_char,
    /// The operator type of its nodes.
    pub name: *const c_char,
    /// Sets the `dtype`, `rank` and `shape` of each output. Only attributes have data.
    ///
    /// It is called in each run, and once while compiling, when some sizes are still negative. An
    /// output size that copies one of those stays equal to it. For any other size that is not
    /// known yet, give -1.
    pub shape: SchwannFunction,
    /// Writes all elements of each output. All data is aligned for its type.
    pub compute: SchwannFunction,
    /// Any pointer, which each call gets as its `context`.
    pub context: *mut c_void,
}
