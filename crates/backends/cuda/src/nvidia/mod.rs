//! Thin wrappers on NVIDIA's libraries: the driver, NVML, NVRTC, cuBLASLt and cuDNN.
//!
//! Each library is loaded when it is first needed. Addresses on the card are plain `u64`. Every
//! method makes its [`Context`] current and then restores the caller's, so any thread may call it.
//! In a forked child, methods fail with [`Error::Forked`] and dropping does nothing.
#![allow(unsafe_code)]

mod blas;
mod context;
mod dnn;
mod error;
mod functions;
mod library;
mod memory;
mod nvml;
mod nvrtc;
mod plans;
mod stream;

pub use blas::{
    Activation, Blas, FP8_MULTIPLE, Gemm, GemmAddresses, GemmPlan, Matrix, WORKSPACE_BYTES,
};
pub use context::{Card, Context, cards};
pub use dnn::{Convolution, ConvolutionAddresses, ConvolutionPlan, Dnn};
pub use error::Error;
pub use functions::{Function, KernelSource};
pub use library::add_library_folder;
pub use memory::{DeviceMemory, PinnedMemory};
pub use nvml::Usage;
pub use nvrtc::{Cubin, compile};
pub use stream::{Event, Graph, LaunchConfig, Stream};

/// Loads every library that a model may need besides the driver, to learn early if one is missing.
pub fn load_libraries() -> Result<(), Error> {
    for library in [&nvrtc::NVRTC, &blas::CUBLASLT, &dnn::CUDNN] {
        library.load()?;
    }
    Ok(())
}
