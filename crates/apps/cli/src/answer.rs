//! Shows an answer as it comes, and then how fast it came.

use std::time::{Duration, Instant};

use anyhow::Result;
use schwann::{Chunk, DraftStats, Finish, Stream};

use crate::{table, terminal};

/// Prints what `show` makes of each chunk of one output, and gives all that text; or none if the
/// reader has left.
pub fn print(mut stream: Stream, mut show: impl FnMut(&Chunk) -> String) -> Result<Option<String>> {
    let start = Instant::now();
    let prompt_tokens = stream.prompt_tokens();
    let mut text = String::new();
    let mut tokens = 0;
    let mut prefill_time = None;
    let mut finish = None;
    for chunk in &mut stream {
        let chunk = chunk.inspect_err(|_| end_line(&text))?;
        prefill_time.get_or_insert_with(|| start.elapsed());
        tokens += chunk.token_ids.len();
        finish = chunk.finish;
        let piece = show(&chunk);
        if !terminal::print_prose(&piece)? {
            return Ok(None);
        }
        text += &piece;
    }
    let prefill_time = prefill_time.unwrap_or_default();
    let total_time = start.elapsed();
    terminal::print_prose("\n")?;
    // The first token comes from the prefill.
    let decode_speed = if tokens > 1 {
        format!(" at {}", speed(tokens - 1, total_time - prefill_time))
    } else {
        String::new()
    };
    let limit = if finish == Some(Finish::Length) {
        ", and reached the limit"
    } else {
        ""
    };
    let prefill = format!(
        "{} at {}",
        table::count(prompt_tokens, "token"),
        speed(prompt_tokens, prefill_time)
    );
    let drafts = drafts(stream.draft_stats());
    terminal::note(&format!(
        "Read {prefill}, wrote {tokens}{decode_speed}{limit}{drafts}"
    ));
    Ok(Some(text))
}

/// Ends the line of `text`, so that an error starts a line of its own.
fn end_line(text: &str) {
    if !text.is_empty() {
        terminal::note("");
    }
}

pub fn speed(tokens: usize, time: Duration) -> String {
    format!("{:.1} tokens/s", tokens as f64 / time.as_secs_f64())
}

/// A clause on speculative decoding, or nothing if there were no drafts.
pub fn drafts(stats: DraftStats) -> String {
    let Some(rate) = stats.acceptance_rate() else {
        return String::new();
    };
    format!(
        "; accepted {:.0}% of {}, for {:.2} tokens a step",
        100.0 * rate,
        table::count(stats.drafted_tokens, "draft token"),
        stats.tokens_per_step()
    )
}
