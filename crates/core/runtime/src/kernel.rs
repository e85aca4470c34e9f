//! How the executor calls the host's kernels. The CPU back end implements these traits.
//!
//! A [`KernelLibrary`] makes a [`HostKernel`] for each computation of a plan, when the plan is
//! loaded. Once sizes are known, the kernel is bound to the [`Layout`]s of its operands and becomes
//! a [`Job`]: a number of independent chunks that any threads may run in any order. Operand 0 is
//! the output. A kernel touches only the elements that its layouts describe, and needs no
//! alignment.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use schwann_compiler::Backend;
use schwann_ir::{DType, EvalError, Sizes};
use schwann_plan::{Compute, MAX_OPERANDS};

/// The kernels for the host's processor.
pub trait KernelLibrary: Any + fmt::Debug + Send + Sync {
    /// The back end that makes plans for these kernels.
    fn backend(&self) -> &dyn Backend;

    /// The kernel for a computation that [`Self::backend`] has planned.
    fn kernel(&self, compute: &Compute) -> Arc<dyn HostKernel>;
}

/// The code for one computation, for any sizes.
pub trait HostKernel: Send + Sync {
    /// Prepares to run on operands with these layouts. The output is not empty.
    ///
    /// # Panics
    /// If the layouts are not of the form that the kernel needs, which is a fault in the compiler.
    fn bind(&self, operands: &[Layout], context: BindContext) -> Box<dyn Job>;
}

/// What a kernel is bound for, besides its operands.
#[derive(Clone, Copy)]
pub struct BindContext<'a> {
    /// The number of threads to make chunks for.
    pub threads: usize,
    /// The values of the symbols.
    pub sizes: &'a Sizes,
}

/// The size of a job.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The number of chunks. Neighbouring ones share data, so a thread should take them in order.
    pub chunks: usize,
    /// The bytes of private memory that a chunk needs.
    pub scratch: usize,
    /// The arithmetic in matmuls, where a multiply-add counts as two.
    pub flops: u64,
}

/// A kernel that is ready to run.
pub trait Job: Send + Sync {
    /// How much there is to do.
    fn work(&self) -> Work;

    /// An operand of which `chunks` read a long range from front to back, and that range in
    /// bytes. Waiting threads prefetch it.
    fn streamed(&self, _chunks: Range<usize>) -> Option<(usize, Range<usize>)> {
        None
    }

    /// Computes one chunk of the output.
    ///
    /// # Safety
    /// Each pointer must be the first element of an operand with the layout given to
    /// [`HostKernel::bind`]. The output must not overlap itself, nor an input but as
    /// [`Compute::works_in_place`] allows, and only other chunks of this job may access it
    /// meanwhile. `chunk` is below [`Work::chunks`], and `scratch` is [`Work::scratch`] initialized
    /// bytes, on a cache line, for this call alone.
    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError>;

    /// Computes another chunk, perhaps with what an earlier one has prepared.
    ///
    /// # Safety
    /// As for [`Job::run`]. The scratch must be as a chunk of this job left it, and the inputs
    /// unchanged since.
    unsafe fn resume(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: the conditions include those of `run`.
        unsafe { self.run(chunk, operands, scratch) }
    }
}

/// One number for each axis.
pub type Axes<T> = smallvec::SmallVec<[T; 6]>;

/// Where the elements of an operand lie, relative to its first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Axes<usize>,
    /// For each axis, the distance between its entries in bytes.
    pub strides: Axes<isize>,
}

impl Layout {
    /// A dense layout in row-major order.
    pub fn dense(dtype: DType, shape: &[usize]) -> Self {
        let mut strides = Axes::from_elem(0, shape.len());
        let mut len = dtype.size();
        for (stride, size) in strides.iter_mut().zip(shape).rev() {
            *stride = len as isize;
            len *= size;
        }
        Self {
            dtype,
            shape: shape.into(),
            strides,
        }
    }

    /// Whether the elements follow one another in row-major order.
    pub fn is_dense(&self) -> bool {
        let dense = Self::dense(self.dtype, &self.shape);
        (0..self.rank())
            .all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The size of the `back`th axis from the end, counting from 1.
    #[inline]
    pub fn size_from_end(&self, back: usize) -> usize {
        self.shape[self.rank() - back]
    }

    /// The stride of the `back`th axis from the end, counting from 1.
    #[inline]
    pub fn stride_from_end(&self, back: usize) -> isize {
        self.strides[self.rank() - back]
    }

    /// Checks that the operand has contiguous rows of 32-bit elements. A kernel that reads whole
    /// vectors would otherwise leave it.
    #[inline]
    pub fn assert_word_rows(&self) {
        let contiguous =
            self.stride_from_end(1) == 4 || self.size_from_end(1) <= 1 || self.count() == 0;
        assert!(
            self.dtype.size() == 4 && contiguous,
            "expected contiguous rows of 32 bits, found {self:?}"
        );
    }

    /// Checks that the operand is `f32` with contiguous rows.
    #[inline]
    pub fn assert_f32_rows(&self) {
        assert_eq!(self.dtype, DType::F32);
        self.assert_word_rows();
    }
}

/// A distance in bytes for each operand.
pub type Strides = [isize; MAX_OPERANDS];

/// A pointer into each operand.
#[derive(Clone, Copy)]
pub struct Pointers(pub [*mut u8; MAX_OPERANDS]);

impl Pointers {
    /// Null for every operand.
    pub const NULL: Self = Self([std::ptr::null_mut(); MAX_OPERANDS]);

    /// The pointers `steps` strides further.
    #[inline(always)]
    pub fn advance(mut self, strides: &Strides, steps: usize) -> Self {
        for (pointer, stride) in self.0.iter_mut().zip(strides) {
            *pointer = pointer.wrapping_offset(stride.wrapping_mul(steps as isize));
        }
        self
    }

    /// The pointer of one operand of `f32`.
    #[inline(always)]
    pub fn f32(&self, operand: usize) -> *mut f32 {
        self.0[operand].cast()
    }
}
