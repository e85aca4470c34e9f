//! Survives the truncation of a mapped file.
//!
//! Touching a page beyond the end of a truncated file raises SIGBUS, and `cp` begins by truncating
//! its target. The handler here maps zeros in place of that file and marks it as overwritten, so
//! that its reader ends with an error and the process lives. Windows needs no such handler, since
//! it refuses to truncate a mapped file.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Once, OnceLock};

use super::regions::find;

static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Installs the handler, unless that has been done.
pub fn install_once() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(install_handler);
}

fn install_handler() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO`
    // asks for.
    unsafe {
        let mut previous: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        _ = PREVIOUS_HANDLER.set(previous);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `info`. The thread that faulted is reading the file, so
    // that stays mapped, and its `Region` keeps the flag alive. Only the file's own range is
    // replaced. Each call is safe in a signal handler.
    unsafe {
        let is_fault = (*info).si_code == libc::BUS_ADRERR;
        if is_fault && let Some((slot, file)) = find((*info).si_addr().addr()) {
            (*slot.is_overwritten.load(SeqCst)).store(true, SeqCst);
            let start = (*info).si_addr().with_addr(file.start);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
            if libc::mmap(start, file.len(), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
        if let Some(previous) = PREVIOUS_HANDLER.get() {
            forward(previous, signal, info, context);
        }
    }
}

/// Forwards a signal to the handler that was installed before this one.
///
/// # Safety
/// The arguments must be those of a running handler, and `previous` the action that it replaced.
unsafe fn forward(
    previous: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the flags say which signature a handler has.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
