//! `schwann generate`.

use std::time::Instant;

use anyhow::Result;
use clap::{ArgGroup, Args};
use schwann::{Completion, Decoding, LLM, Message, Prompt};
use serde::Serialize;

use crate::decoding::{self, GenerateDecoding, LanguageArguments};
use crate::flags::Flags;
use crate::{answer, table, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann generate openai-community/gpt2 --prompt 'Once upon a time' --max-tokens 64 --temperature 0.8
  schwann generate HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --chat --prompt 'Why is the sky blue?'
  schwann generate google/flan-t5-small --prompt 'translate English to German: Thank you.' --beams 4";

#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("input").required(true))]
#[command(mut_arg("length_penalty", |penalty| penalty.requires("beams")))]
#[command(mut_arg("logprobs", |logprobs| logprobs.requires("json")))]
pub struct Generate {
    /// The text to continue
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Tokens to continue, such as 1,15,7; the answer is printed as ids too
    #[arg(long, value_name = "IDS", group = "input", value_delimiter = ',')]
    token_ids: Vec<u32>,
    /// Make the prompt a user's message, laid out by the model's chat template
    #[arg(long, conflicts_with = "token_ids")]
    chat: bool,
    /// Report text, token ids and why each output ended as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: LanguageArguments,
    #[command(flatten)]
    decoding: Flags<GenerateDecoding>,
}

#[derive(Serialize)]
struct GenerationReport<'a> {
    prompt_tokens: usize,
    seconds: f64,
    drafted_tokens: usize,
    accepted_tokens: usize,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    text: &'a str,
    token_ids: &'a [u32],
    finish: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<Logprob<'a>>,
}

#[derive(Serialize)]
struct Logprob<'a> {
    logprob: f32,
    top: &'a [(u32, f32)],
}

impl Generate {
    pub fn execute(&self) -> Result<Vec<String>> {
        let decoding = decoding::from_flags(&self.decoding)?;
        let llm = self.model.open()?;
        if self.json || self.decoding.has("outputs") || self.decoding.has("beams") {
            self.print_whole(&llm, &decoding)?;
        } else {
            let mut is_first = true;
            let stream = llm.stream(self.prompt(), &decoding)?;
            answer::print(stream, |chunk| {
                self.shown(&chunk.text, &chunk.token_ids, std::mem::take(&mut is_first))
            })?;
        }
        Ok(Vec::new())
    }

    fn prompt(&self) -> Prompt {
        match &self.prompt {
            Some(text) if self.chat => vec![Message::new("user", text)].into(),
            Some(text) => text.as_str().into(),
            None => self.token_ids.as_slice().into(),
        }
    }

    /// A piece of an answer, in the form that the prompt came in.
    fn shown(&self, text: &str, token_ids: &[u32], is_first: bool) -> String {
        if self.prompt.is_some() {
            return text.into();
        }
        let ids: Vec<_> = token_ids.iter().map(u32::to_string).collect();
        format!("{}{}", if is_first { "" } else { "," }, ids.join(","))
    }

    fn print_whole(&self, llm: &LLM, decoding: &Decoding) -> Result<()> {
        let start = Instant::now();
        let first = llm.generate(self.prompt(), decoding)?;
        let time = start.elapsed();
        let stats = llm.draft_stats()?;
        let prompt_tokens = first.prompt_tokens;
        let outputs: Vec<_> = [&first]
            .into_iter()
            .chain(&first.alternatives)
            .map(Output::new)
            .collect();
        let tokens = outputs.iter().map(|output| output.token_ids.len()).sum();
        if self.json {
            terminal::print(&table::json(&GenerationReport {
                prompt_tokens,
                seconds: time.as_secs_f64(),
                drafted_tokens: stats.drafted_tokens,
                accepted_tokens: stats.accepted_tokens,
                outputs,
            })?)?;
        } else {
            let texts: Vec<_> = outputs
                .iter()
                .map(|output| self.shown(output.text, output.token_ids, true))
                .collect();
            terminal::print_prose(&(texts.join("\n---\n") + "\n"))?;
        }
        let read = table::count(prompt_tokens, "token");
        let speed = answer::speed(tokens, time);
        let drafts = answer::drafts(stats);
        terminal::note(&format!(
            "Read {read} and wrote {tokens}, at {speed} in all{drafts}"
        ));
        Ok(())
    }
}

impl<'a> Output<'a> {
    fn new(completion: &'a Completion) -> Self {
        let logprobs = completion.logprobs.iter().map(|token| Logprob {
            logprob: token.logprob,
            top: &token.top,
        });
        let finish = completion.finish.name();
        Self {
            text: &completion.text,
            token_ids: &completion.token_ids,
            finish,
            logprobs: logprobs.collect(),
        }
    }
}
