//! Compiles CUDA C++ to machine code, with NVRTC.

use std::ffi::CString;
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcResult};

use super::Error;
use super::library::{Library, call, status};

pub(super) static NVRTC: Library = Library::new(
    ["libnvrtc.so.13", "nvrtc64_130_0.dll"],
    &["libnvrtc-builtins.so.13", "nvrtc-builtins64_13"],
    |function, status| NVRTC.failed_call("nvrtcGetErrorString", function, status),
);

/// A compiled kernel.
#[derive(Clone, Debug)]
pub struct Cubin {
    /// The machine code, as an ELF file.
    pub bytes: Vec<u8>,
    /// The compiler's warnings, and its report of each function's registers and spills.
    pub log: String,
}

/// Compiles `source` for cards of the given compute capability. This needs no driver.
pub fn compile(source: &str, capability: (u32, u32)) -> Result<Cubin, Error> {
    let program = Program::new(source)?;
    let mut options = Vec::new();
    for option in self::options(capability) {
        options.push(c_string(&option)?);
    }
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let count = options.len() as i32;
    // SAFETY: the program is alive, and there are `count` C strings.
    let status = unsafe {
        status!(
            NVRTC,
            nvrtcCompileProgram(program.0, count, options.as_ptr())
        )
    }?;
    let log = program.log()?;
    if status == nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE as u32 {
        return Err(Error::MissingLibrary {
            file: "nvrtc-builtins",
            cause: log.trim().into(),
        });
    }
    if status == nvrtcResult::NVRTC_ERROR_INVALID_OPTION as u32 && log.contains("architecture") {
        return Err(Error::CardTooNew { capability });
    }
    if status != 0 && !log.is_empty() {
        return Err(Error::Compile { log });
    }
    NVRTC.check("nvrtcCompileProgram", status)?;
    let bytes = program.cubin()?;
    Ok(Cubin { bytes, log })
}

/// The compiler's options. Division and square roots are exact, and subnormals are kept.
pub(super) fn options(capability: (u32, u32)) -> [String; 5] {
    let (major, minor) = capability;
    // Hopper's warpgroup instructions exist only for the target that runs on nothing else.
    let suffix = if capability == (9, 0) { "a" } else { "" };
    [
        format!("--gpu-architecture=sm_{major}{minor}{suffix}"),
        "--std=c++17".into(),
        // Before 13.2, NVRTC takes a generic lambda for a function of the host.
        "--device-as-default-execution-space".into(),
        "--ptxas-options=-v".into(),
        // NVRTC would raise the whole process's limit while it compiles, and child processes that
        // start meanwhile would inherit that.
        "--modify-stack-limit=false".into(),
    ]
}

pub(super) fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|error| Error::Compile {
        log: error.to_string(),
    })
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn new(source: &str) -> Result<Self, Error> {
        let source = c_string(source)?;
        let name = c"kernel.cu".as_ptr();
        let none = ptr::null();
        let mut handle = ptr::null_mut();
        // SAFETY: NVRTC copies both C strings, and there are no headers.
        unsafe {
            call!(
                NVRTC,
                nvrtcCreateProgram(&mut handle, source.as_ptr(), name, 0, none, none)
            )
        }?;
        Ok(Self(handle))
    }

    fn log(&self) -> Result<String, Error> {
        let mut len = 0;
        // SAFETY: the program is alive, and the pointer is to a local.
        unsafe { call!(NVRTC, nvrtcGetProgramLogSize(self.0, &mut len)) }?;
        let mut log = vec![0_u8; len.max(1)];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { call!(NVRTC, nvrtcGetProgramLog(self.0, log.as_mut_ptr().cast())) }?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').into())
    }

    fn cubin(&self) -> Result<Vec<u8>, Error> {
        let mut len = 0;
        // SAFETY: the program is alive, and the pointer is to a local.
        unsafe { call!(NVRTC, nvrtcGetCUBINSize(self.0, &mut len)) }?;
        let mut bytes = vec![0_u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { call!(NVRTC, nvrtcGetCUBIN(self.0, bytes.as_mut_ptr().cast())) }?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is owned, and is destroyed once.
        _ = unsafe { call!(NVRTC, nvrtcDestroyProgram(&mut self.0)) };
    }
}
