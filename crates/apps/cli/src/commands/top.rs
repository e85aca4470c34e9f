//! `schwann top`.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use schwann_telemetry::{Report, Snapshot};

use crate::UsageError;
use crate::running::parse_seconds;
use crate::top::Screen;

const EXAMPLES: &str = "\
Examples:
  schwann top
  schwann top --period 0.2";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Top {
    /// The time between two updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    period: Duration,
}

impl Top {
    pub fn execute(&self) -> Result<Vec<String>> {
        ensure!(
            io::stdout().is_terminal(),
            UsageError("`top` needs a terminal; use `schwann monitor` or `schwann ls`".into())
        );
        let first = Snapshot::take()?;
        let outcome = match ratatui::try_init() {
            Ok(terminal) => self.show(terminal, first),
            Err(error) => Err(error.into()),
        };
        ratatui::restore();
        outcome.map(|()| Vec::new())
    }

    fn show(&self, mut terminal: DefaultTerminal, mut before: Snapshot) -> Result<()> {
        /// The first rates should not take a whole period to appear.
        const FIRST_PERIOD: Duration = Duration::from_millis(250);
        let mut screen = Screen::new(Report::new(&before, &before));
        let mut due = Instant::now() + self.period.min(FIRST_PERIOD);
        loop {
            terminal.draw(|frame| screen.draw(frame))?;
            if Instant::now() >= due || !event::poll(due.saturating_duration_since(Instant::now()))?
            {
                let now = Snapshot::take()?;
                screen.update(Report::new(&before, &now));
                before = now;
                due = Instant::now() + self.period;
            } else if let Event::Key(key) = event::read()? {
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                        return Ok(());
                    }
                    KeyCode::Down | KeyCode::Char('j') => screen.scroll(1),
                    KeyCode::Up | KeyCode::Char('k') => screen.scroll(-1),
                    _ => {}
                }
            }
        }
    }
}
