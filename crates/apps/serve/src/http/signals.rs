//! The requests to stop: Ctrl-C, and SIGTERM or, on Windows, Ctrl-Break.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal as Interrupt, Signal as Terminate, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak as Terminate, CtrlC as Interrupt, ctrl_break, ctrl_c};

pub struct Signals {
    interrupt: Interrupt,
    terminate: Terminate,
}

impl Signals {
    /// Installs the handlers at once, which `tokio::signal::ctrl_c` does only when it is polled.
    pub fn new() -> io::Result<Self> {
        #[cfg(unix)]
        return Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        });
        #[cfg(windows)]
        return Ok(Self {
            interrupt: ctrl_c()?,
            terminate: ctrl_break()?,
        });
    }

    /// Waits for the next request to stop.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
