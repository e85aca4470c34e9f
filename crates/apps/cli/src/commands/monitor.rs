//! `schwann monitor`.

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use schwann_telemetry::{Report, Snapshot, metrics};

use super::serve::SiteArguments;
use crate::running::{parse_count, parse_seconds};
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  schwann monitor --period 1 | jq '.processes[].models[] | {name, runs_per_second}'
  schwann monitor --port 9464
  schwann monitor --dashboard > schwann.json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("allow_origin", |option| option.requires("port")))]
#[command(mut_arg("allow_host", |option| option.requires("port")))]
pub struct Monitor {
    /// The time between two lines of JSON
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_seconds)]
    period: Duration,
    /// End after this many lines
    #[arg(long, value_name = "N", value_parser = parse_count)]
    count: Option<NonZeroUsize>,
    /// Serve /metrics for Prometheus on this port instead; 0 takes a free one
    #[arg(long, conflicts_with_all = ["period", "count"])]
    port: Option<u16>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1", requires = "port")]
    host: String,
    #[command(flatten)]
    sites: SiteArguments,
    /// Print a Grafana dashboard for the Prometheus metrics
    #[arg(long, exclusive = true)]
    dashboard: bool,
}

impl Monitor {
    pub fn execute(&self) -> Result<Vec<String>> {
        if self.dashboard {
            return Ok(include_str!("dashboard.json")
                .lines()
                .map(String::from)
                .collect());
        }
        // Fails at once if the counters cannot be read, also when they are to be served.
        let first = Snapshot::take()?;
        match self.port {
            Some(port) => self.serve_metrics(port)?,
            None => self.print_reports(first)?,
        }
        Ok(Vec::new())
    }

    fn serve_metrics(&self, port: u16) -> Result<()> {
        let listener = TcpListener::bind((&*self.host, port))
            .map_err(|error| super::serve::cannot_listen(&self.host, port, &error))?;
        let address = listener.local_addr()?;
        terminal::print(&[format!("Listening on http://{address}/metrics")])?;
        let scrape = || Snapshot::take().map(metrics);
        schwann_serve::export(listener, &self.host, self.sites.sites(), scrape)?;
        Ok(())
    }

    fn print_reports(&self, mut before: Snapshot) -> Result<()> {
        let mut due = Instant::now();
        for _ in 0..self.count.map_or(usize::MAX, usize::from) {
            // After the process was suspended it goes on from now, and does not catch up.
            due = (due + self.period).max(Instant::now() + self.period / 2);
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let now = Snapshot::take()?;
            let line = serde_json::to_string(&Report::new(&before, &now))?;
            let has_reader = terminal::print(&[line])?;
            if !has_reader {
                break;
            }
            before = now;
        }
        Ok(())
    }
}
