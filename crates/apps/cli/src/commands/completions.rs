//! `schwann completions`.

use anyhow::Result;
use clap::Args;
use clap_complete::Shell;

use crate::grammar::grammar;
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  schwann completions bash > ~/.local/share/bash-completion/completions/schwann
  schwann completions zsh > ~/.zfunc/_schwann
  schwann completions fish > ~/.config/fish/completions/schwann.fish";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn execute(&self) -> Result<Vec<String>> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut grammar(), "schwann", &mut script);
        terminal::print_prose(&String::from_utf8(script)?).map(|_| Vec::new())
    }
}
