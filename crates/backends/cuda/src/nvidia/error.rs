//! What can go wrong with NVIDIA's libraries.

/// A failure to find, open or use an NVIDIA GPU.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver is not installed, or does not start.
    #[error(
        "CUDA needs NVIDIA's driver, which did not load ({cause}); install version 580 or later, \
         start a container with `--gpus all`, or choose another device"
    )]
    NoDriver {
        /// The message of the system's loader, or CUDA's name for the error.
        cause: String,
    },
    /// The driver is older than CUDA 13.0.
    #[error(
        "NVIDIA's driver supports CUDA {}.{}, but schwann needs 13.0; install version 580 or later \
         of the driver, or run on Vulkan with the device `gpu:N` that `schwann ls` lists",
        version / 1000,
        version % 1000 / 10
    )]
    DriverTooOld {
        /// The driver's version of CUDA, as 1000 times the major plus 10 times the minor version.
        version: u32,
    },
    /// NVRTC, cuBLASLt or cuDNN is not installed.
    #[error(
        "CUDA needs {file}, which did not load ({cause}); run `pip install 'schwann[cuda]'`, or add \
         the library's folder to the system's search path"
    )]
    MissingLibrary {
        /// The library's file name.
        file: &'static str,
        /// The message of the system's loader.
        cause: String,
    },
    /// No card has the index that was asked for.
    #[error(
        "there is no CUDA card {index}, as the driver shows {count}; choose one that `schwann ls` \
         lists, and check CUDA_VISIBLE_DEVICES"
    )]
    NoSuchCard {
        /// The index that was asked for.
        index: usize,
        /// How many cards there are.
        count: usize,
    },
    /// The card is older than Ampere.
    #[error(
        "{name} has compute capability {}.{}, but schwann's CUDA kernels need 8.0 or later; run on \
         Vulkan with the device `gpu:N` that `schwann ls` lists",
        capability.0,
        capability.1
    )]
    CardTooOld {
        /// The card's name.
        name: String,
        /// The card's compute capability.
        capability: (u32, u32),
    },
    /// NVRTC does not know the card's architecture.
    #[error(
        "the installed NVRTC cannot compile for compute capability {}.{}; run `pip install \
         --upgrade nvidia-cuda-nvrtc`, or use `--device gpu`, which runs on Vulkan",
        capability.0,
        capability.1
    )]
    CardTooNew {
        /// The card's compute capability.
        capability: (u32, u32),
    },
    /// The card's compute mode admits no further process.
    #[error(
        "CUDA card {index} is reserved for another process, or closed to all; choose another card, \
         or change its compute mode with `nvidia-smi --compute-mode`"
    )]
    CardUnavailable {
        /// The card's index.
        index: usize,
    },
    /// The card has too little free memory, or the host cannot pin more.
    #[error(
        "CUDA is out of memory; use smaller batches or quantized weights, or stop other programs \
         on the card"
    )]
    OutOfMemory,
    /// CUDA was started before this process was forked.
    #[error(
        "CUDA cannot be used in a process that was forked after CUDA had started; fork earlier, or \
         start the process afresh, as with Python's `spawn` method"
    )]
    Forked,
    /// The caller's stream is being captured. Its graph would outlive the memory that a run uses.
    #[error(
        "schwann cannot run on a stream that is being captured; call it outside `torch.cuda.graph`, \
         as it makes CUDA graphs of its own"
    )]
    CallerCaptures,
    /// NVRTC refused a kernel.
    #[error("NVRTC could not compile a kernel; please report this, with its log:\n{log}")]
    Compile {
        /// NVRTC's messages.
        log: String,
    },
    /// Any other failure of a call.
    #[error(
        "{function} failed with {status}; restart the process, and if `nvidia-smi` shows a healthy \
         card, please report this"
    )]
    Call {
        /// The function of NVIDIA's that failed.
        function: &'static str,
        /// The library's name for the error.
        status: String,
    },
}
