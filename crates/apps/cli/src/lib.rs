//! The `schwann` command, for the binary and for the Python wheel.
//!
//! Results go to stdout and everything else to stderr. A failure is one line that starts with
//! `error:`.
#![forbid(unsafe_code)]

mod answer;
mod arguments;
mod bench;
mod commands;
mod decoding;
mod flags;
mod grammar;
mod inputs;
mod parallel;
mod precision;
mod reading;
mod running;
mod table;
mod task;
mod terminal;
mod top;

use std::ffi::OsString;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use schwann::ErrorKind;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// A mistake in the command line that the parser cannot see.
#[derive(Debug)]
struct UsageError(String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A failure whose cause has been printed already.
#[derive(Debug)]
struct Told;

impl fmt::Display for Told {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("see above")
    }
}

/// Runs a command line, whose first word is the program, and gives its exit code. It takes over the
/// panic hook.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = match grammar::parse(arguments) {
        Ok(command) => command,
        Err(message) => {
            // If this cannot be printed, neither can a complaint about it.
            let _ = message.print();
            return if message.use_stderr() {
                WRONG_USAGE
            } else {
                DONE
            };
        }
    };
    panic::set_hook(Box::new(|panic| {
        // Several workers may meet the same bug.
        static REPORTED: Once = Once::new();
        let report =
            format!("error: schwann has a bug; please report this: {panic}").replace('\n', " ");
        REPORTED.call_once(|| terminal::note(&report));
    }));
    match panic::catch_unwind(AssertUnwindSafe(|| terminal::print(&command.execute()?))) {
        Ok(Ok(_)) => DONE,
        Ok(Err(error)) if error.is::<Told>() => FAILED,
        Ok(Err(error)) => {
            report(&error);
            if is_usage(&error) {
                WRONG_USAGE
            } else {
                FAILED
            }
        }
        Err(_) => FAILED,
    }
}

fn report(error: &anyhow::Error) {
    // A list of causes comes as indented lines.
    terminal::note(
        &format!("error: {error:#}")
            .replace(":\n  ", ": ")
            .replace("\n  ", "; "),
    );
}

fn is_usage(error: &anyhow::Error) -> bool {
    error.is::<UsageError>()
        || error
            .downcast_ref::<schwann::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::Option)
}
