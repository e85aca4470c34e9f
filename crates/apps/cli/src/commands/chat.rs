//! `schwann chat`.

use std::io;

use anyhow::{Context, Result};
use clap::Args;
use schwann::{ErrorKind, Message};

use crate::decoding::{self, ChatDecoding, LanguageArguments};
use crate::flags::Flags;
use crate::{answer, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann chat HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --temperature 0.7
  echo 'Why is the sky blue?' | schwann chat model.schwann --system 'Answer in one sentence.'

Each line of standard input is one message. Ctrl-D ends the conversation. One that outgrows the context loses its
oldest exchanges.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Chat {
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    model: LanguageArguments,
    #[command(flatten)]
    decoding: Flags<ChatDecoding>,
}

impl Chat {
    pub fn execute(&self) -> Result<Vec<String>> {
        let decoding = decoding::from_flags(&self.decoding)?;
        let llm = self.model.open()?;
        let mut messages: Vec<_> = self
            .system
            .iter()
            .map(|text| Message::new("system", text))
            .collect();
        // Whatever rules out any conversation is told before the user types. A stream that is not
        // read costs nothing.
        llm.stream(
            [&messages[..], &[Message::new("user", "Hello")]].concat(),
            &decoding,
        )?;

        let mut lines = io::stdin().lines();
        loop {
            terminal::prompt("> ");
            let Some(line) = lines
                .next()
                .transpose()
                .context("cannot read standard input")?
            else {
                terminal::prompt("\n");
                break;
            };
            if line.trim().is_empty() {
                continue;
            }
            messages.push(Message::new("user", line));
            let oldest = usize::from(self.system.is_some());
            let stream = loop {
                match llm.stream(messages.as_slice(), &decoding) {
                    Err(error)
                        if error.kind() == ErrorKind::TooLong && messages.len() > oldest + 1 =>
                    {
                        terminal::note(
                            "note: the conversation no longer fits, so its oldest exchange is left out",
                        );
                        messages.drain(oldest..oldest + 2);
                    }
                    stream => break stream?,
                }
            };
            let Some(reply) = answer::print(stream, |chunk| chunk.text.clone())? else {
                break;
            };
            messages.push(Message::new("assistant", reply));
        }
        Ok(Vec::new())
    }
}
