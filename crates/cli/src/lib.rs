//! The `schwann` command, for the binary and for the Python wheel.
//!
//! Results go to stdout and everything else to stderr. A failure is one line that starts with `error:`.
#![forbid(unsafe_code)]

mod answer;
mod arguments;
mod bench;
mod commands;
mod decoding;
mod documents;
mod inputs;
mod npy;
mod npz;
mod parallel;
mod precision;
mod reading;
mod running;
mod samples;
mod steps;
mod table;
mod task;
mod terminal;
mod top;
mod training;
mod values;

use std::ffi::OsString;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use clap::Parser;
use schwann::ErrorKind;

use commands::Command;
pub use samples::open_samples;
pub use steps::lines as profile_lines;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

const AFTER_HELP: &str = "\
Examples:
  schwann compile model.onnx --dim batch=1..64
  schwann run model.schwann --input inputs.npz -o outputs.npz
  schwann embed sentence-transformers/all-MiniLM-L6-v2 reviews.csv -o vectors.npy
  schwann bench Xenova/all-MiniLM-L6-v2 --threads 2
  schwann chat HuggingFaceTB/SmolLM2-135M-Instruct --weights int8

Environment:
  SCHWANN_VISIBLE_CORES  Claims these cores for the process, such as 0-3
  SCHWANN_NUM_CORES      Claims this many free cores
  SCHWANN_CACHE_URL      The compile cache: a folder or s3://BUCKET/PREFIX [default: ~/.cache/schwann]
  SCHWANN_CACHE_SIZE     The most that it keeps on this machine [default: 20GB]
  SCHWANN_RANK_TIMEOUT   The seconds that a rank waits for another [default: 600]
  SCHWANN_MPI_LIBRARY    The libmpi_abi.so.1 of a job that mpiexec or srun has started
  SCHWANN_API_KEY        What clients of `serve` must send
  SCHWANN_RUNTIME_DIR    The folder of claims and counters [default: in /dev/shm]
  SCHWANN_COUNTERS       off hides the process from `ls`, `top` and `monitor`
  SCHWANN_PROCESS_TAG    What those call the process
  SCHWANN_LOG            off, warn or info
  SCHWANN_ISA            Caps the instruction set: portable; neon, neon-dotprod or neon-i8mm;
                         avx2, avx2-vnni, avx512, avx512-vnni or avx512-bf16
  HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN, HF_HUB_OFFLINE  As in huggingface_hub

Exit codes: 0 done, 1 failed, 2 wrong usage.";

/// Compile a machine-learning model once, then run it fast on the hardware you own
#[derive(Parser)]
#[command(name = "schwann", version = schwann::VERSION, after_help = AFTER_HELP)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

/// A mistake in the command line that the parser cannot see.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A failure whose cause has been told already.
#[derive(Debug)]
struct Told;

impl fmt::Display for Told {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("see above")
    }
}

/// Runs a command line, whose first word is the program, and gives its exit code. It takes over the panic hook.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = match CommandLine::try_parse_from(arguments) {
        Ok(line) => line.command,
        Err(message) => {
            // If this cannot be printed, neither can a complaint about it.
            let _ = message.print();
            return if message.use_stderr() { WRONG_USAGE } else { DONE };
        }
    };
    panic::set_hook(Box::new(|panic| {
        // Several workers may meet the same bug.
        static REPORTED: Once = Once::new();
        let report = format!("error: schwann has a bug; please report this: {panic}").replace('\n', " ");
        REPORTED.call_once(|| terminal::note(&report));
    }));
    match panic::catch_unwind(AssertUnwindSafe(|| terminal::print(&command.execute()?))) {
        Ok(Ok(_)) => DONE,
        Ok(Err(error)) if error.is::<Told>() => FAILED,
        Ok(Err(error)) => {
            report(&error);
            if is_usage(&error) { WRONG_USAGE } else { FAILED }
        }
        Err(_) => FAILED,
    }
}

fn report(error: &anyhow::Error) {
    // A list of causes comes as indented lines.
    terminal::note(&format!("error: {error:#}").replace(":\n  ", ": ").replace("\n  ", "; "));
}

fn is_usage(error: &anyhow::Error) -> bool {
    error.is::<Usage>() || error.downcast_ref::<schwann::Error>().is_some_and(|error| error.kind() == ErrorKind::Option)
}
