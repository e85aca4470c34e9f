//! The only way out to stdout and stderr. Names come from files, so no control character passes raw.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

/// `text` on one line and safe to show. The escapes are JSON's, so JSON keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Writes a result to stdout.
pub fn print(lines: &[String]) -> Result<()> {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    write(&text).map(drop)
}

/// Writes generated text to stdout with its own lines and tabs, and tells whether anyone still reads it.
pub fn print_prose(text: &str) -> Result<bool> {
    const LAYOUT: [char; 3] = ['\n', '\r', '\t'];
    let parts = text.split_inclusive(LAYOUT).map(|part| {
        let words = part.trim_end_matches(LAYOUT);
        printable(words) + &part[words.len()..]
    });
    write(&parts.collect::<String>())
}

fn write(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

/// Writes `sign` to stderr, if a person is typing the input.
pub fn invite(sign: &'static str) {
    if io::stdin().is_terminal() {
        let _ = write!(io::stderr(), "{sign}");
    }
}

/// Writes progress or an error to stderr.
pub fn note(line: &str) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{}", printable(line));
}
