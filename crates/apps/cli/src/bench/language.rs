//! Times a language model under clients that each send one request after another. Its JSON is
//! public, so fields can be added and never changed.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use schwann::{Decoding, LLM};
use serde::Serialize;
use serde_json::json;

use super::results::tabulate;
use super::timing::{StopAfter, Timings, percentile};
use crate::table;

/// The requests of one setting.
#[derive(Clone, Copy)]
pub struct Load {
    /// The tokens of each prompt.
    pub context: usize,
    pub clients: usize,
    pub max_tokens: usize,
}

#[derive(Serialize)]
pub struct LanguageReport {
    pub device: String,
    pub isa: String,
    pub results: Vec<LanguageMeasurement>,
    /// The settings that could not run, each with its error.
    pub failures: Vec<String>,
}

/// The speed of one setting.
#[derive(Serialize)]
pub struct LanguageMeasurement {
    pub precision: String,
    pub threads: usize,
    #[serde(flatten)]
    pub speed: Speed,
    /// Of a million output tokens.
    pub cost_per_million: Option<f64>,
}

#[derive(Serialize)]
pub struct Speed {
    context: usize,
    clients: usize,
    requests: usize,
    output_tokens: usize,
    first_token_p50_seconds: f64,
    first_token_p99_seconds: f64,
    /// The prompt's tokens over the median time to the first token.
    prefill_tokens_per_second: f64,
    /// What one client gets after its first token: the median over the requests. Absent if no
    /// answer had a second token.
    decode_tokens_per_second: Option<f64>,
    /// The output tokens of all clients, over all the time.
    pub output_tokens_per_second: f64,
}

/// The times of one request.
struct Answer {
    tokens: usize,
    first_token_seconds: f64,
    seconds: f64,
}

impl Load {
    /// `llm` must have neither a prefix cache nor a drafter, since all prompts are alike.
    pub fn measure(self, llm: &LLM, stop: StopAfter) -> Result<Speed> {
        // This touches the weights, and the pages of the KV cache that one client needs.
        self.request(llm, 2)?;
        let answers = Mutex::new(Vec::new());
        let run = || {
            let answer = self.request(llm, self.max_tokens)?;
            let mut answers = answers.lock().unwrap_or_else(PoisonError::into_inner);
            answers.push(answer);
            Ok(())
        };
        let seconds = Timings::measure(run, self.clients, stop)?.seconds;
        let answers = answers.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(self.summarize(&answers, seconds))
    }

    fn request(self, llm: &LLM, max_tokens: usize) -> Result<Answer> {
        let decoding = Decoding::new()
            .max_tokens(max_tokens)
            .temperature(0.0)
            .ignore_eos(true);
        let start = Instant::now();
        let mut tokens = 0;
        let mut first_token_seconds = None;
        // Which tokens they are makes no difference to the time.
        for chunk in llm.stream(vec![0_u32; self.context], &decoding)? {
            tokens += chunk?.token_ids.len();
            first_token_seconds.get_or_insert_with(|| start.elapsed().as_secs_f64());
        }
        let seconds = start.elapsed().as_secs_f64();
        Ok(Answer {
            tokens,
            first_token_seconds: first_token_seconds.unwrap_or(seconds),
            seconds,
        })
    }

    fn summarize(self, answers: &[Answer], seconds: f64) -> Speed {
        let mut waits = Vec::new();
        let mut rates = Vec::new();
        for answer in answers {
            waits.push(answer.first_token_seconds);
            if answer.tokens > 1 {
                let decode_seconds = answer.seconds - answer.first_token_seconds;
                rates.push((answer.tokens - 1) as f64 / decode_seconds);
            }
        }
        waits.sort_by(f64::total_cmp);
        rates.sort_by(f64::total_cmp);
        let output_tokens = answers.iter().map(|answer| answer.tokens).sum();
        Speed {
            context: self.context,
            clients: self.clients,
            requests: answers.len(),
            output_tokens,
            first_token_p50_seconds: percentile(&waits, 50),
            first_token_p99_seconds: percentile(&waits, 99),
            prefill_tokens_per_second: self.context as f64 / percentile(&waits, 50),
            decode_tokens_per_second: (!rates.is_empty()).then(|| percentile(&rates, 50)),
            output_tokens_per_second: output_tokens as f64 / seconds,
        }
    }
}

impl LanguageReport {
    pub fn csv(&self) -> String {
        let rows = self.results.iter().map(|result| json!(result));
        let rows: Vec<_> = rows.filter_map(|row| row.as_object().cloned()).collect();
        schwann::text::csv(&rows)
    }

    pub fn lines(&self) -> Vec<String> {
        let common = vec![("device", self.device.clone()), ("isa", self.isa.clone())];
        let results: Vec<_> = self
            .results
            .iter()
            .map(LanguageMeasurement::fields)
            .collect();
        table::paragraphs(tabulate(common, &results))
    }
}

impl LanguageMeasurement {
    fn fields(&self) -> Vec<(&str, String)> {
        let speed = &self.speed;
        let rate = |rate: f64| format!("{rate:.1}");
        let decode = speed.decode_tokens_per_second.map_or("-".into(), rate);
        let mut fields = vec![
            ("precision", self.precision.clone()),
            ("threads", self.threads.to_string()),
            ("context", speed.context.to_string()),
            ("clients", speed.clients.to_string()),
            ("requests", speed.requests.to_string()),
            (
                "first token p50",
                table::time(speed.first_token_p50_seconds),
            ),
            (
                "first token p99",
                table::time(speed.first_token_p99_seconds),
            ),
            ("prefill tokens/s", rate(speed.prefill_tokens_per_second)),
            ("decode tokens/s", decode),
            ("output tokens/s", rate(speed.output_tokens_per_second)),
        ];
        if let Some(cost) = self.cost_per_million {
            fields.push(("cost/million", format!("{cost:.4}")));
        }
        fields
    }
}
