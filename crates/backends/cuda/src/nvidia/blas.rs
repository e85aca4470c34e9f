//! Matrix products, by cuBLASLt.
//!
//! cuBLASLt computes `D = op(A) op(B) + C` on column-major matrices, with a bias for each row of
//! `D`. An output whose rows are contiguous is its transpose, so `A` is the right operand and `B`
//! the left.

use std::sync::Arc;
use std::{mem, ptr};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t, cublasLtEpilogue_t as Epilogue,
    cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute, cublasStatus_t, cudaDataType,
};
use parking_lot::Mutex;
use schwann_ir::DType;

use super::library::{Handle, Library, call, device_pointer, status};
use super::plans::PlanCache;
use super::{Context, Error, Stream};

/// The size of a product's workspace, which is what NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

/// What divides the sizes and the alignments of a product in FP8.
pub const FP8_MULTIPLE: usize = 16;

/// The oldest compute capability with tensor cores for FP8.
const FP8_CAPABILITY: (u32, u32) = (8, 9);

/// No algorithm gains from a larger alignment.
const LARGEST_ALIGNMENT: u32 = 256;

pub(super) static CUBLASLT: Library = Library::new(
    ["libcublasLt.so.13", "cublasLt64_13.dll"],
    &[],
    |function, status| {
        if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as u32 {
            return Error::OutOfMemory;
        }
        CUBLASLT.failed_call("cublasLtGetStatusName", function, status)
    },
);

/// The strides of a batch of matrices, in elements. The stride of an axis of size 1 is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// From one matrix to the next. With 0, all batches read the same matrix.
    pub batch_stride: usize,
    /// From one row to the next.
    pub row_stride: usize,
    /// From one column to the next.
    pub column_stride: usize,
}

/// The function that a product applies last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Activation {
    /// The identity.
    #[default]
    None,
    /// `max(x, 0)`.
    Relu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
}

/// `output[b, m, n] = activation(alpha * Σ left[b, m, k] * right[b, n, k] + bias[n] +
/// residual[b, m, n])`, summed in `f32`.
///
/// Each matrix must have contiguous rows or columns that do not overlap. The residual must lie the
/// same way as the output, and a bias needs an output with contiguous rows.
///
/// A product in FP8 needs compute capability 8.9, and takes no bias, residual or activation. Both
/// operands must be contiguous along `k`. [`FP8_MULTIPLE`] must divide the size of each matrix's
/// contiguous axis, its strides and its address. Tensor cores keep fewer bits in their partial
/// sums, which they add up in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// The size of `b`.
    pub batches: usize,
    /// The size of `m`.
    pub rows: usize,
    /// The size of `n`.
    pub columns: usize,
    /// The size of `k`.
    pub k_len: usize,
    /// Its rows are `m`, and its columns `k`.
    pub left: Matrix,
    /// Its rows are `n`, and its columns `k`.
    pub right: Matrix,
    /// Its rows are `m`, and its columns `n`.
    pub output: Matrix,
    /// The type of both operands: `F32`, `BF16`, `F16` or `F8E4M3FN`.
    pub operand_type: DType,
    /// `F32`, or the operands' type. For operands in FP8, `F32` or `BF16`.
    pub output_type: DType,
    /// Whether `F32` operands may be rounded to TF32.
    pub tf32: bool,
    /// The type of the contiguous bias, which must be the output's.
    pub bias: Option<DType>,
    /// The residual, which has the output's type.
    pub residual: Option<Matrix>,
    /// The function that is applied last.
    pub activation: Activation,
    /// The bits of an `f32`.
    pub alpha: u32,
    /// A power of two that divides the address of each matrix and of the bias.
    pub alignment: u32,
}

impl Gemm {
    fn is_fp8(&self) -> bool {
        self.operand_type == DType::F8E4M3FN
    }

    /// Whether there are kernels for this mix of types and epilogue.
    fn types_fit(&self) -> bool {
        if self.is_fp8() {
            let epilogue = (self.bias, self.residual, self.activation);
            return matches!(self.output_type, DType::F32 | DType::BF16)
                && epilogue == (None, None, Activation::None);
        }
        [DType::F32, self.operand_type].contains(&self.output_type)
            && self.bias.is_none_or(|bias| bias == self.output_type)
    }
}

/// Where a product's arrays are on the card.
#[derive(Clone, Copy, Debug)]
pub struct GemmAddresses {
    /// The left operand.
    pub left: u64,
    /// The right operand.
    pub right: u64,
    /// The output.
    pub output: u64,
    /// The bias. It is ignored if the product has none.
    pub bias: u64,
    /// The residual, which may be the output itself. It is ignored if the product has none.
    pub residual: u64,
    /// [`WORKSPACE_BYTES`] of scratch memory, aligned to 256.
    pub workspace: u64,
}

/// A product with its algorithm chosen. Clones share it.
#[derive(Clone)]
pub struct GemmPlan(Arc<Plan>);

struct Plan {
    gemm: Gemm,
    left_is_a: bool,
    /// It holds the address of the bias, which each launch sets.
    operation: Mutex<Operation>,
    /// Those of `A`, `B`, `C` and `D`.
    layouts: [Layout; 4],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// cuBLASLt on one card.
pub struct Blas {
    context: Arc<Context>,
    handle: Handle<sys::cublasLtHandle_t>,
    plans: PlanCache<Gemm, GemmPlan>,
}

impl Blas {
    /// Loads cuBLASLt.
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let _current = context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(CUBLASLT, cublasLtCreate(&mut handle)) }?;
        Ok(Self {
            context: context.clone(),
            handle: Handle(handle),
            plans: PlanCache::new(),
        })
    }

    /// Takes the first choice of cuBLASLt's heuristic, so that results repeat from run to run.
    /// `None` if the product is empty, or cuBLASLt has no algorithm for it.
    pub fn plan(&self, gemm: &Gemm) -> Result<Option<GemmPlan>, Error> {
        self.plans.get_or_make(gemm, || self.make_plan(gemm))
    }

    fn make_plan(&self, gemm: &Gemm) -> Result<Option<GemmPlan>, Error> {
        let Some(problem) = ColumnMajor::of(gemm) else {
            return Ok(None);
        };
        if gemm.is_fp8()
            && (self.context.card().capability < FP8_CAPABILITY || !problem.suits_fp8())
        {
            return Ok(None);
        }
        let _current = self.context.enter()?;
        let operation = Operation::new(gemm, &problem)?;
        let preference = Preference::new(&problem)?;
        let [a, b, c, d] = problem.matrices.map(|matrix| Layout::new(&matrix));
        let layouts = [a?, b?, c?, d?];
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0.0);
        // SAFETY: the struct holds numbers, and a status for which 0 is success.
        let mut choice: sys::cublasLtMatmulHeuristicResult_t = unsafe { mem::zeroed() };
        let mut count = 0;
        // SAFETY: the descriptors are alive, and there is room for one result.
        let status = unsafe {
            status!(
                CUBLASLT,
                cublasLtMatmulAlgoGetHeuristic(
                    self.handle.0,
                    operation.0.0,
                    a,
                    b,
                    c,
                    d,
                    preference.0,
                    1,
                    &mut choice,
                    &mut count
                )
            )
        }?;
        if status == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as u32 {
            return Ok(None);
        }
        CUBLASLT.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        if count == 0 || choice.state != cublasStatus_t::CUBLAS_STATUS_SUCCESS {
            return Ok(None);
        }
        Ok(Some(GemmPlan(Arc::new(Plan {
            gemm: *gemm,
            left_is_a: problem.left_is_a,
            operation: Mutex::new(operation),
            layouts,
            algorithm: choice.algo,
        }))))
    }

    /// Adds a product to `stream`, which may be capturing.
    ///
    /// # Safety
    /// The arrays must be as the plan's [`Gemm`] describes them, and be valid until the product has
    /// run. Nothing else may use the workspace meanwhile.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        plan: &GemmPlan,
        addresses: &GemmAddresses,
    ) -> Result<(), Error> {
        let _current = self.context.enter()?;
        let plan = &*plan.0;
        let mut operation = plan.operation.lock();
        if plan.gemm.bias.is_some() {
            operation.set_bias(addresses.bias)?;
        }
        let mut operands = [addresses.left, addresses.right];
        if !plan.left_is_a {
            operands.reverse();
        }
        let alpha = f32::from_bits(plan.gemm.alpha);
        let (beta, residual) = match plan.gemm.residual {
            Some(_) => (1.0_f32, addresses.residual),
            None => (0.0, addresses.output),
        };
        let [a, b, c, d] = plan.layouts.each_ref().map(|layout| layout.0.0);
        // SAFETY: the descriptors are alive, the scalars are read before the call returns, and the
        // caller vouches for the addresses.
        unsafe {
            call!(
                CUBLASLT,
                cublasLtMatmul(
                    self.handle.0,
                    operation.0.0,
                    (&raw const alpha).cast(),
                    device_pointer(operands[0]),
                    a,
                    device_pointer(operands[1]),
                    b,
                    (&raw const beta).cast(),
                    device_pointer(residual),
                    c,
                    device_pointer(addresses.output),
                    d,
                    &plan.algorithm,
                    device_pointer(addresses.workspace),
                    WORKSPACE_BYTES,
                    ptr::with_exposed_provenance_mut(stream.handle()),
                )
            )
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, and is destroyed once.
        let destroy = || unsafe { call!(CUBLASLT, cublasLtDestroy(self.handle.0)) };
        self.context.release(destroy);
    }
}

/// A product in cuBLASLt's terms.
struct ColumnMajor {
    left_is_a: bool,
    /// Whether `A` and `B` are transposed before they are multiplied.
    transposes: [bool; 2],
    /// `A`, `B`, `C` and `D`.
    matrices: [Stored; 4],
}

impl ColumnMajor {
    fn of(gemm: &Gemm) -> Option<Self> {
        let is_empty = [gemm.batches, gemm.rows, gemm.columns, gemm.k_len].contains(&0);
        let outputs_overlap = gemm.batches > 1 && gemm.output.batch_stride == 0;
        if is_empty || outputs_overlap || !gemm.types_fit() {
            return None;
        }
        match Self::with_output(gemm, Contiguous::Rows) {
            None if gemm.bias.is_none() => Self::with_output(gemm, Contiguous::Columns),
            problem => problem,
        }
    }

    /// Whether the layouts are those that the kernels for FP8 need. For others the heuristic may
    /// fail, rather than find nothing.
    fn suits_fp8(&self) -> bool {
        let is_aligned = |matrix: &Stored| {
            let leading_dimension = matrix.leading_dimension as u64;
            [matrix.rows, leading_dimension, matrix.alignment.into()]
                .iter()
                .all(|number| number.is_multiple_of(FP8_MULTIPLE as u64))
        };
        self.transposes == [true, false] && self.matrices.iter().all(is_aligned)
    }

    fn with_output(gemm: &Gemm, contiguous: Contiguous) -> Option<Self> {
        let operand = |matrix, rows| {
            let shape = [rows, gemm.k_len];
            [Contiguous::Rows, Contiguous::Columns]
                .into_iter()
                .find_map(|way| {
                    Some((
                        Stored::of(gemm, matrix, shape, gemm.operand_type, way)?,
                        way,
                    ))
                })
        };
        let result = |matrix| {
            let shape = [gemm.rows, gemm.columns];
            Stored::of(gemm, matrix, shape, gemm.output_type, contiguous)
        };
        let left = operand(gemm.left, gemm.rows)?;
        let right = operand(gemm.right, gemm.columns)?;
        let left_is_a = contiguous == Contiguous::Columns;
        let [(a, a_way), (b, b_way)] = if left_is_a {
            [left, right]
        } else {
            [right, left]
        };
        let c = result(gemm.residual.unwrap_or(gemm.output))?;
        Some(Self {
            left_is_a,
            // An operand with contiguous rows is stored with `k` first, as only `B` should be.
            transposes: [a_way == Contiguous::Rows, b_way == Contiguous::Columns],
            matrices: [a, b, c, result(gemm.output)?],
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Contiguous {
    Rows,
    Columns,
}

/// A batch of column-major matrices.
#[derive(Clone, Copy)]
struct Stored {
    data_type: cudaDataType,
    rows: u64,
    columns: u64,
    leading_dimension: i64,
    batches: i32,
    batch_stride: i64,
    /// That of every matrix in the batch, in bytes.
    alignment: u32,
}

impl Stored {
    /// `matrix` if its columns are contiguous, or its transpose if its rows are.
    fn of(
        gemm: &Gemm,
        matrix: Matrix,
        shape: [usize; 2],
        dtype: DType,
        contiguous: Contiguous,
    ) -> Option<Self> {
        let mut axes = [
            (shape[0], matrix.row_stride),
            (shape[1], matrix.column_stride),
        ];
        if contiguous == Contiguous::Rows {
            axes.reverse();
        }
        let [(rows, row_stride), (columns, column_stride)] = axes;
        let leading_dimension = if columns == 1 { rows } else { column_stride };
        if (rows > 1 && row_stride != 1) || leading_dimension < rows {
            return None;
        }
        let batch_stride = if gemm.batches == 1 {
            0
        } else {
            matrix.batch_stride
        };
        let offsets = (batch_stride * dtype.size()) | (gemm.alignment | LARGEST_ALIGNMENT) as usize;
        Some(Self {
            data_type: match dtype {
                DType::F32 => cudaDataType::CUDA_R_32F,
                DType::BF16 => cudaDataType::CUDA_R_16BF,
                DType::F16 => cudaDataType::CUDA_R_16F,
                DType::F8E4M3FN => cudaDataType::CUDA_R_8F_E4M3,
                _ => return None,
            },
            rows: rows as u64,
            columns: columns as u64,
            leading_dimension: leading_dimension as i64,
            batches: gemm.batches.try_into().ok()?,
            batch_stride: batch_stride as i64,
            alignment: 1 << offsets.trailing_zeros(),
        })
    }
}

/// Sets an attribute of a descriptor, by `$setter`. cuBLASLt checks the value's size.
macro_rules! set {
    ($setter:ident, $descriptor:expr, $attribute:expr, $value:expr) => {{
        let descriptor = $descriptor;
        let attribute = $attribute;
        let value = $value;
        let bytes = (&raw const value).cast();
        // SAFETY: the descriptor is alive, and the value has the size that is given.
        unsafe {
            call!(
                CUBLASLT,
                $setter(descriptor, attribute, bytes, size_of_val(&value))
            )
        }
    }};
}

struct Layout(Handle<sys::cublasLtMatrixLayout_t>);

impl Layout {
    fn new(matrix: &Stored) -> Result<Self, Error> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(
                CUBLASLT,
                cublasLtMatrixLayoutCreate(
                    &mut handle,
                    matrix.data_type,
                    matrix.rows,
                    matrix.columns,
                    matrix.leading_dimension
                )
            )
        }?;
        let layout = Self(Handle(handle));
        let count = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
        set!(
            cublasLtMatrixLayoutSetAttribute,
            handle,
            count,
            matrix.batches
        )?;
        let stride = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
        set!(
            cublasLtMatrixLayoutSetAttribute,
            handle,
            stride,
            matrix.batch_stride
        )?;
        Ok(layout)
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned, and holds only memory of the host.
        _ = unsafe { call!(CUBLASLT, cublasLtMatrixLayoutDestroy(self.0.0)) };
    }
}

struct Operation(Handle<sys::cublasLtMatmulDesc_t>);

impl Operation {
    fn new(gemm: &Gemm, problem: &ColumnMajor) -> Result<Self, Error> {
        let compute = if gemm.tf32 && gemm.operand_type == DType::F32 {
            cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            cublasComputeType_t::CUBLAS_COMPUTE_32F
        };
        let scalars = cudaDataType::CUDA_R_32F;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(
                CUBLASLT,
                cublasLtMatmulDescCreate(&mut handle, compute, scalars)
            )
        }?;
        let mut operation = Self(Handle(handle));

        let epilogue = match (gemm.activation, gemm.bias.is_some()) {
            (Activation::None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (Activation::None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (Activation::Relu, false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (Activation::Relu, true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (Activation::GeluTanh, false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (Activation::GeluTanh, true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        // `CUBLAS_OP_N` is 0, and `CUBLAS_OP_T` is 1.
        let [transposes_a, transposes_b] = problem.transposes.map(u32::from);
        for (attribute, value) in [
            (
                OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSA,
                transposes_a,
            ),
            (
                OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSB,
                transposes_b,
            ),
            (
                OperationAttribute::CUBLASLT_MATMUL_DESC_EPILOGUE,
                epilogue as u32,
            ),
        ] {
            set!(cublasLtMatmulDescSetAttribute, handle, attribute, value)?;
        }
        if gemm.bias.is_some() {
            // The heuristic takes the alignment of the bias from its address.
            operation.set_bias(gemm.alignment.into())?;
        }
        Ok(operation)
    }

    fn set_bias(&mut self, address: u64) -> Result<(), Error> {
        let attribute = OperationAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
        set!(cublasLtMatmulDescSetAttribute, self.0.0, attribute, address)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned, and holds only memory of the host.
        _ = unsafe { call!(CUBLASLT, cublasLtMatmulDescDestroy(self.0.0)) };
    }
}

struct Preference(sys::cublasLtMatmulPreference_t);

impl Preference {
    fn new(problem: &ColumnMajor) -> Result<Self, Error> {
        use PreferenceAttribute::*;

        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(CUBLASLT, cublasLtMatmulPreferenceCreate(&mut handle)) }?;
        let preference = Self(handle);
        let workspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        set!(
            cublasLtMatmulPreferenceSetAttribute,
            handle,
            workspace,
            WORKSPACE_BYTES as u64
        )?;
        // The other schemes round the partial sums of a split `k` to the output's type.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        let [a, b, c, d] = problem.matrices.map(|matrix| matrix.alignment);
        for (attribute, value) in [
            (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme as u32),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d),
        ] {
            set!(
                cublasLtMatmulPreferenceSetAttribute,
                handle,
                attribute,
                value
            )?;
        }
        Ok(preference)
    }
}

impl Drop for Preference {
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned, and holds only memory of the host.
        _ = unsafe { call!(CUBLASLT, cublasLtMatmulPreferenceDestroy(self.0)) };
    }
}
