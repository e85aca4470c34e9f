//! The command line as a whole.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;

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

const NOT_FOR_LANGUAGE: &[&str] = &[
    "dim",
    "samples",
    "max_error",
    "replicas",
    "stages",
    "dynamic_batch",
];
const ONLY_FOR_EMBEDDING: &[&str] = &["pooling", "normalize"];

/// Commands share their arguments in groups. These are the members that a command has no use for.
const LEFT_OUT: [(&str, &[&str]); 7] = [
    ("generate", NOT_FOR_LANGUAGE),
    ("chat", NOT_FOR_LANGUAGE),
    ("classify", ONLY_FOR_EMBEDDING),
    ("rerank", ONLY_FOR_EMBEDDING),
    ("inspect", &["check_nan"]),
    // These two always do what the flag would ask for.
    ("serve", &["dynamic_batch"]),
    ("bench", &["no_cache"]),
];

/// Compile a machine-learning model once, then run it fast on the hardware you own
#[derive(Parser)]
#[command(name = "schwann", version = schwann::VERSION, after_help = AFTER_HELP)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

pub fn grammar() -> clap::Command {
    let mut grammar = CommandLine::command();
    for (name, ids) in LEFT_OUT {
        grammar = grammar.mut_subcommand(name, |mut command| {
            for id in ids {
                command = command.mut_arg(id, |argument| argument.hide(true));
            }
            command
        });
    }
    grammar
}

/// Parses a command line, whose first word is the program.
pub fn parse(words: Vec<OsString>) -> Result<Command, clap::Error> {
    let matches = grammar().try_get_matches_from(words)?;
    for (name, ids) in LEFT_OUT {
        let Some(own) = matches.subcommand_matches(name) else {
            continue;
        };
        if let Some(id) = ids
            .iter()
            .find(|id| own.value_source(id) == Some(ValueSource::CommandLine))
        {
            let message = format!(
                "`schwann {name}` has no `--{}`; leave it out\n",
                id.replace('_', "-")
            );
            return Err(clap::Error::raw(ErrorKind::UnknownArgument, message));
        }
    }
    CommandLine::from_arg_matches(&matches).map(|line| line.command)
}
