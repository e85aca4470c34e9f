//! The only way out to stdout and stderr. Names come from files, so no control character passes
//! raw.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use schwann::text::printable;

/// Holds the progress bar, which has to make way for each line.
static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes a result to stdout, and tells whether anyone still reads it.
pub fn print(lines: &[String]) -> Result<bool> {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    write(&text)
}

/// Writes generated text to stdout with its own lines and tabs, and tells whether anyone still
/// reads it.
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
    let is_on_screen = stdout.is_terminal();
    let mut write = || {
        stdout
            .write_all(text.as_bytes())
            .and_then(|()| stdout.flush())
    };
    match if is_on_screen {
        SCREEN.suspend(write)
    } else {
        write()
    } {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome
            .map(|()| true)
            .context("cannot write to standard output"),
    }
}

/// Writes `sign` to stderr, if a person is typing the input.
pub fn prompt(sign: &'static str) {
    if io::stdin().is_terminal() {
        let _ = write!(io::stderr(), "{sign}");
    }
}

/// Writes progress or an error to stderr.
pub fn note(line: &str) {
    notes(&[line]);
}

/// Writes several lines to stderr, so that no other thread comes between them.
pub fn notes(lines: &[impl AsRef<str>]) {
    let text: String = lines
        .iter()
        .map(|line| printable(line.as_ref()) + "\n")
        .collect();
    // There is nowhere left to report a failure.
    let _ = SCREEN.suspend(|| io::stderr().write_all(text.as_bytes()));
}

/// A bar on stderr, if that is a terminal. Other lines appear above it, and it leaves no trace.
pub struct Progress(ProgressBar);

impl Progress {
    /// Makes a bar that is hidden until [`show`](Self::show).
    pub fn new() -> Self {
        Self(ProgressBar::hidden())
    }

    /// Moves the bar by the bytes that are read through it.
    pub fn meter(&self) -> ProgressBar {
        self.0.clone()
    }

    /// Shows the bar for reading input. `total` gives the bytes that there are to read, if that can
    /// be known.
    pub fn show(&self, total: impl FnOnce() -> Option<u64>) {
        if SCREEN.is_hidden() {
            return;
        }
        let template = match total().filter(|&total| total > 0) {
            Some(total) => {
                self.0.set_length(total);
                "{bar:30} {percent:>3}% read  {elapsed}  {msg}"
            }
            None => "{spinner} {elapsed}  {msg}",
        };
        self.0
            .set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
        SCREEN
            .add(self.0.clone())
            .enable_steady_tick(Duration::from_millis(200));
    }

    /// Shows the bar for `steps` steps of training, of which `done` have been taken.
    pub fn show_steps(&self, done: usize, steps: usize) {
        let style =
            ProgressStyle::with_template("{bar:30} {pos}/{len}  {elapsed}, {eta} left  {msg}");
        self.0.set_style(style.expect("the template is valid"));
        self.0.set_length(steps as u64);
        self.0.set_position(done as u64);
        self.0.reset_eta();
        SCREEN.add(self.0.clone());
    }

    pub fn describe(&self, done: String) {
        self.0.set_message(done);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
