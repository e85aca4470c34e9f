//! `schwann serve`.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use schwann::hub::Purpose;
use schwann::{LLM, Options, Task};
use schwann_serve::{Engine, NamedModel, Server, Settings, Sites};

use crate::arguments::ModelArguments;
use crate::decoding::{CacheTokens, Speculation};
use crate::flags::Flags;
use crate::running::parse_seconds;
use crate::{UsageError, terminal};

const KEY_VARIABLE: &str = "SCHWANN_API_KEY";

const MODEL_HELP: &str = "An ONNX, StableHLO or GGUF file, a checkpoint folder, a .schwann artifact or a Hugging Face id; \
                          as NAME=MODEL under another name";

const EXAMPLES: &str = "\
Examples:
  schwann serve HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
  schwann serve gpt-4o=chat.schwann sentence-transformers/all-MiniLM-L6-v2 resnet.onnx
  schwann serve a.onnx b.onnx --cores 0-3 --cores 4-7
  SCHWANN_API_KEY=secret schwann serve model.onnx --host 0.0.0.0";

#[derive(Args)]
#[command(after_help = EXAMPLES, mut_arg("model", |model| model.index(1).help(MODEL_HELP)))]
pub struct Serve {
    /// More models, or more names for one
    #[arg(index = 2, display_order = 1000, value_name = "MODEL")]
    others: Vec<PathBuf>,
    #[command(flatten)]
    cache: Flags<CacheTokens>,
    #[command(flatten)]
    speculation: Flags<Speculation>,
    #[command(flatten)]
    first: ModelArguments,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Server")]
struct ServerArguments {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1", overrides_with = "host")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Answer only requests with this bearer token [default: $SCHWANN_API_KEY, which other users
    /// cannot see]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    sites: SiteArguments,
    /// Answer 413 to a larger body
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = parse_body_size)]
    max_body: usize,
    /// Answer 400 to an image with more pixels; large images take turns so as not to exceed it
    /// together
    #[arg(long, value_name = "N", default_value_t = 64_000_000, value_parser = clap::value_parser!(u32).range(1..=250_000_000))]
    max_pixels: u32,
    /// Answer 429 while a model has this many requests waiting or running
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = RangedU64ValueParser::<usize>::from(1..=1000))]
    max_queue: usize,
    /// Give up an answer that takes longer
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    timeout: Duration,
    /// Give up a client that takes longer to send its headers or its body, or to read on
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    client_timeout: Duration,
}

// Whom a server on loopback answers without a key, besides this machine's own programs and pages.
#[derive(Args)]
pub struct SiteArguments {
    /// Answer the web pages of this origin too, such as https://chat.example.com, or of any with
    /// '*'; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// Answer under this host name too, as behind a reverse proxy, or under any with '*'; may be
    /// repeated
    #[arg(long, value_name = "NAME", value_parser = parse_host_name)]
    allow_host: Vec<String>,
}

impl SiteArguments {
    pub fn sites(&self) -> Sites {
        Sites {
            origins: self.allow_origin.clone(),
            hosts: self.allow_host.clone(),
        }
    }
}

/// A model as it was typed, with the names that were given to it.
struct ModelArgument {
    model: PathBuf,
    names: Vec<String>,
}

impl Serve {
    pub fn execute(&self) -> Result<Vec<String>> {
        let sources = sources([&self.first.model].into_iter().chain(&self.others))?;
        let settings = self.server.settings()?;
        let mut options = Vec::new();
        for index in 0..sources.len() {
            let own = self.first.options_among(index, sources.len())?;
            let own = self.speculation.add_to(own)?;
            options.push(self.cache.add_to(own.dynamic_batch(true))?);
        }
        let job = self.first.job()?;
        if job.as_ref().is_some_and(|job| job.rank() > 0) {
            // Opening a model on this rank serves rank 0.
            for (source, options) in sources.into_iter().zip(&options) {
                source.open(options)?;
            }
            return Ok(Vec::new());
        }
        if let Some(job) = job {
            // No request could succeed any more, and whoever watches the job should start it again.
            std::thread::spawn(move || {
                terminal::note(&format!("error: {}", job.wait_for_failure()));
                std::process::exit(crate::FAILED.into())
            });
        }
        let ServerArguments { host, port, .. } = &self.server;
        let has_key = settings.api_key.is_some();
        let limits_cache = self.cache.has("cache_tokens");
        let names_draft = self.speculation.has("draft");
        let server = Server::bind(host, *port, settings)
            .map_err(|error| cannot_listen(host, *port, &error))?;
        let address = server.address()?;
        if !has_key && !address.ip().is_loopback() {
            terminal::note(
                "warning: anyone who can reach this machine can use the server; set an API key",
            );
        }
        terminal::print(&[format!("Listening on http://{address}")])?;
        server.run(move |loader| {
            let named_models = sources
                .into_iter()
                .zip(&options)
                .map(|(source, options)| source.open(options))
                .collect::<Result<Vec<_>>>()?;
            let generates = named_models
                .iter()
                .any(|named| matches!(named.engine, Engine::Language(_)));
            ensure!(
                generates || !limits_cache,
                UsageError("`--cache-tokens` is for language models".into())
            );
            ensure!(
                generates || !names_draft,
                UsageError("`--draft` is for language models".into())
            );
            let names: Vec<_> = named_models
                .iter()
                .flat_map(|named| named.names.clone())
                .collect();
            loader.open(named_models);
            terminal::print(&[format!("Serving {}", names.join(", "))]).map(drop)
        })?;
        Ok(Vec::new())
    }
}

impl ServerArguments {
    fn settings(&self) -> Result<Settings> {
        let from_environment =
            || std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
        let api_key = self.api_key.clone().or_else(from_environment);
        // An empty one is most likely a secret that failed to arrive.
        let is_sendable =
            |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            api_key.as_ref().is_none_or(is_sendable),
            UsageError("the API key must be some ASCII without blanks".into())
        );
        let Self {
            max_body,
            max_pixels,
            max_queue,
            timeout,
            client_timeout,
            ..
        } = *self;
        Ok(Settings {
            api_key,
            sites: self.sites.sites(),
            max_body,
            max_pixels,
            max_queue,
            timeout,
            client_timeout,
        })
    }
}

fn sources<'a>(arguments: impl Iterator<Item = &'a PathBuf>) -> Result<Vec<ModelArgument>> {
    let mut sources: Vec<ModelArgument> = Vec::new();
    for argument in arguments {
        let (name, model) = match argument.to_str().and_then(|text| text.split_once('=')) {
            Some((name, model)) if !name.is_empty() && !argument.exists() => {
                (name.into(), model.into())
            }
            _ => (default_name(argument)?, argument.clone()),
        };
        let is_new = sources.iter().all(|source| !source.names.contains(&name));
        ensure!(
            is_new,
            UsageError(format!(
                "two models are called `{name}`; give one as NAME=MODEL"
            ))
        );
        match sources.iter_mut().find(|source| source.model == model) {
            Some(source) => source.names.push(name),
            None => sources.push(ModelArgument {
                model,
                names: vec![name],
            }),
        }
    }
    Ok(sources)
}

pub fn cannot_listen(host: &str, port: u16, cause: &std::io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cannot listen on {host}, port {port}: {cause}; choose another `--host` or `--port`"
    )
}

/// The name that a model is served under: a hub id as it is, and a file without its folder and
/// extension.
fn default_name(model: &Path) -> Result<String> {
    let name = if model.exists() {
        schwann::hub::resolve(model, Purpose::Inference)?.stem
    } else {
        model.into()
    };
    Ok(name.to_string_lossy().into())
}

impl ModelArgument {
    fn open(self, options: &Options) -> Result<NamedModel> {
        let model = schwann::compile(&self.model, options)?;
        for note in model.describe().precision.notes.iter() {
            terminal::note(&format!("note: {note}"));
        }
        let engine = if model.can(Task::Generate) {
            Engine::Language(LLM::new(model, options)?.into())
        } else {
            Engine::Plain(model.into())
        };
        Ok(NamedModel {
            names: self.names,
            engine,
        })
    }
}

fn parse_origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_end_matches('/');
    let is_origin = origin
        .split_once("://")
        .is_some_and(|(_, authority)| !authority.contains(['/', '*']));
    if is_origin || matches!(text, "*" | "null") {
        Ok(origin.into())
    } else {
        Err("give SCHEME://HOST[:PORT], or '*'")
    }
}

fn parse_host_name(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && !text.contains([':', '/', '*']);
    if is_name || text == "*" || text.parse::<Ipv6Addr>().is_ok() {
        Ok(text.into())
    } else {
        Err("give a name without a scheme or a port, or '*'")
    }
}

fn parse_body_size(text: &str) -> Result<usize, &'static str> {
    let bytes =
        schwann::text::parse_bytes(text).filter(|bytes| (1 << 10..=4 << 30).contains(bytes));
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("give a size from 1KiB to 4GiB")
}
