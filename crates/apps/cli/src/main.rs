//! The `schwann` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    schwann_cli::main(std::env::args_os().collect()).into()
}
