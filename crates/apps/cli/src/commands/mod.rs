//! The commands. Each one's module has its arguments and its work, and gives the lines to print.

mod analyze;
mod bench;
mod cache;
mod calc;
mod chat;
mod classify;
mod collectives;
mod compile;
mod completions;
mod embed;
mod gather_info;
mod generate;
mod inspect;
mod ls;
mod monitor;
mod operators;
mod profile;
mod rerank;
mod run;
mod serve;
mod top;
mod train;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Compile models, each into one .schwann file that loads fast
    Compile(compile::Compile),
    /// Run a model on NumPy files
    Run(run::Run),
    /// Turn texts or images into vectors
    Embed(embed::Embed),
    /// Label texts or images
    Classify(classify::Classify),
    /// Order texts by how well they answer a query
    Rerank(rerank::Rerank),
    /// Continue a prompt with a language model
    Generate(generate::Generate),
    /// Talk with a language model
    Chat(chat::Chat),
    /// Serve models over HTTP, by the OpenAI API and KServe v2
    Serve(serve::Serve),
    /// Fine-tune a checkpoint on images or texts, or train a model from its config
    Train(train::Train),
    /// Show which of a model's operators are supported, and all that blocks it
    Analyze(analyze::Analyze),
    /// Show a model's inputs, outputs, weights and kernels
    Inspect(inspect::Inspect),
    /// Measure how fast a model starts and runs
    Bench(bench::Bench),
    /// Show where a run's time goes, step by step
    Profile(profile::Profile),
    /// Work out the memory and the speed of a language model from its configuration
    Calc(calc::Calc),
    /// Measure how fast ranks exchange tensors
    Collectives(collectives::Collectives),
    /// List the ONNX operators that are supported
    Operators(operators::Operators),
    /// List or remove the models in the compile cache
    Cache(cache::Cache),
    /// Show the cores, the GPUs and the memory, and which processes and models use them
    Ls(ls::Ls),
    /// Watch the cores, the memory and the running models live
    Top(top::Top),
    /// Report the cores, the memory and the running models as lines of JSON, or to Prometheus
    Monitor(monitor::Monitor),
    /// Write one archive for a bug report
    GatherInfo(gather_info::GatherInfo),
    /// Print a script that completes these commands in a shell
    Completions(completions::Completions),
}

impl Command {
    pub fn execute(&self) -> Result<Vec<String>> {
        match self {
            Self::Compile(command) => command.execute(),
            Self::Run(command) => command.execute(),
            Self::Embed(command) => command.execute(),
            Self::Classify(command) => command.execute(),
            Self::Rerank(command) => command.execute(),
            Self::Generate(command) => command.execute(),
            Self::Chat(command) => command.execute(),
            Self::Serve(command) => command.execute(),
            Self::Train(command) => command.execute(),
            Self::Analyze(command) => command.execute(),
            Self::Inspect(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Profile(command) => command.execute(),
            Self::Operators(command) => command.execute(),
            Self::Cache(command) => command.execute(),
            Self::Calc(command) => command.execute(),
            Self::Collectives(command) => command.execute(),
            Self::Ls(command) => command.execute(),
            Self::Top(command) => command.execute(),
            Self::Monitor(command) => command.execute(),
            Self::GatherInfo(command) => command.execute(),
            Self::Completions(command) => command.execute(),
        }
    }
}
