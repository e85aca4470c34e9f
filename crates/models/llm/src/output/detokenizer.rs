//! Incremental detokenization: gives pieces of text that join to the text of all the tokens.
//!
//! A token's text depends on its neighbours: a character may span several tokens, and some
//! tokenizers drop the space that starts a text. So the latest tokens are detokenized together with
//! those before them, whose text is then cut off.

use std::sync::Arc;

use crate::Error;
use crate::tokenizer::Tokenizer;

/// The most tokens that a character spans.
const MAX_CHARACTER_TOKENS: usize = 4;

#[derive(Clone)]
pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    /// The latest tokens whose text has been given out.
    context: Vec<u32>,
    /// Tokens that end in the middle of a character.
    pending: Vec<u32>,
    /// The end of the text, while what follows may still remove a space from it.
    held: String,
}

/// What transformers replaces, in this order, for a tokenizer with `clean_up_tokenization_spaces`.
const CLEANUPS: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

/// The text of `tokens`, all at once.
pub fn detokenize(tokenizer: &Tokenizer, tokens: &[u32]) -> Result<String, Error> {
    Ok(clean_up(tokenizer, tokenizer.decode(tokens)?))
}

fn clean_up(tokenizer: &Tokenizer, mut text: String) -> String {
    if tokenizer.cleans_up_spaces {
        for (spaced, joined) in CLEANUPS {
            text = text.replace(spaced, joined);
        }
    }
    text
}

/// The start of the suffix of `text` that later text could still turn into one of the [`CLEANUPS`].
fn start_of_undecided(text: &str) -> usize {
    let is_inner = |character| {
        CLEANUPS
            .iter()
            .any(|(spaced, _)| spaced[..spaced.len() - 1].contains(character))
    };
    let run = text
        .trim_end_matches(|character: char| is_inner(character))
        .len();
    text[run..]
        .find(' ')
        .map_or(text.len(), |space| run + space)
}

fn ends_mid_character(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

impl Detokenizer {
    /// The text will read as the continuation of `preceding`.
    pub fn new(tokenizer: Arc<Tokenizer>, preceding: &[u32]) -> Result<Self, Error> {
        let mut context = Vec::new();
        for &token in preceding
            .iter()
            .rev()
            .filter(|&&token| tokenizer.is_text(token))
            .take(MAX_CHARACTER_TOKENS)
        {
            context.insert(0, token);
            if !ends_mid_character(&tokenizer.decode(&context)?) {
                break;
            }
        }
        Ok(Self {
            tokenizer,
            context,
            pending: Vec::new(),
            held: String::new(),
        })
    }

    /// The text that `token` completes.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        if self.tokenizer.whole_text(token).is_none() && !self.tokenizer.is_text(token) {
            return Ok(String::new());
        }
        self.pending.push(token);
        let mut text = self.raw_pending_text()?;
        if ends_mid_character(&text) {
            return Ok(String::new());
        }
        std::mem::swap(&mut self.context, &mut self.pending);
        self.pending.clear();
        let decided = if self.tokenizer.cleans_up_spaces {
            start_of_undecided(&text)
        } else {
            text.len()
        };
        self.held = text.split_off(decided);
        Ok(clean_up(&self.tokenizer, text))
    }

    /// The text that is held back, with replacement characters for what is incomplete.
    pub fn pending_text(&self) -> Result<String, Error> {
        Ok(clean_up(&self.tokenizer, self.raw_pending_text()?))
    }

    fn raw_pending_text(&self) -> Result<String, Error> {
        if let [token] = self.pending[..]
            && let Some(text) = self.tokenizer.whole_text(token)
        {
            return Ok(self.held.clone() + text);
        }
        let before = self.tokenizer.decode(&self.context)?;
        let after = self
            .tokenizer
            .decode(&[&self.context[..], &self.pending].concat())?;
        // With byte fallback, one invalid byte spoils its whole run of bytes, which may reach into
        // the context.
        match after.strip_prefix(&before) {
            Some(text) => Ok(self.held.clone() + text),
            None => Ok(self.held.clone() + self.tokenizer.decode(&self.pending)?.as_str()),
        }
    }
}

#[cfg(test)]
mod tests {
    use schwann_checkpoint::ModelConfig;
    use serde_json::{Map, Value, json};

    use super::*;

    /// Like Llama 2's: it marks spaces, drops the first one, and spells what it lacks in bytes.
    fn tokenizer(cleans_up_spaces: bool) -> Arc<Tokenizer> {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let pieces = bytes.chain(["<s>", "▁", "a", "▁a"].map(String::from));
        let vocab: Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
        let file = json!({
            "added_tokens": [{
                "id": 256, "content": "<s>", "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }],
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
            "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "a"]], "byte_fallback": true},
        });
        Arc::new(
            Tokenizer::parse(
                &file.to_string(),
                &ModelConfig {
                    cleans_up_spaces,
                    ..ModelConfig::default()
                },
            )
            .unwrap(),
        )
    }

    fn streamed(tokenizer: &Arc<Tokenizer>, preceding: &[u32], tokens: &[u32]) -> String {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), preceding).unwrap();
        let text: String = tokens
            .iter()
            .map(|&token| detokenizer.push(token).unwrap())
            .collect();
        text + &detokenizer.pending_text().unwrap()
    }

    #[test]
    fn pieces_join_to_the_whole_wherever_the_prompt_ends() {
        let tokenizer = tokenizer(false);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let parts = ["a", " ", " a", "\n", "é", "語", "🦀", "<s>"];
            let text: String = (0..10).map(|_| random.choice(parts).unwrap()).collect();
            let tokens = tokenizer.encode(&text, usize::MAX).unwrap();
            let whole = tokenizer.decode(&tokens).unwrap();
            for (preceding, rest) in (0..tokens.len()).map(|length| tokens.split_at(length)) {
                let start = tokenizer.decode(preceding).unwrap();
                if !ends_mid_character(&start) {
                    assert_eq!(
                        start + &streamed(&tokenizer, preceding, rest),
                        whole,
                        "{text:?} after {preceding:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn pieces_of_a_byte_level_tokenizer_join_to_the_whole() {
        // `Ã©` spells the two bytes of `é`, and `Ġ` a space.
        let vocab = json!({"a": 0, "Ġa": 1, "Ã": 2, "©": 3, "Ã©": 4, "©a": 5, "aÃ": 6});
        let file = json!({
            "decoder": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true},
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        });
        let config = ModelConfig {
            vocab_size: 8,
            ..ModelConfig::default()
        };
        let tokenizer = Arc::new(Tokenizer::parse(&file.to_string(), &config).unwrap());
        assert_eq!(
            [4, 5, 7].map(|token| tokenizer.whole_text(token)),
            [Some("é"), None, None]
        );
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let tokens: Vec<u32> = (0..8).map(|_| random.u32(..8)).collect();
            let whole = tokenizer.decode(&tokens).unwrap();
            assert_eq!(streamed(&tokenizer, &[], &tokens), whole, "{tokens:?}");
        }
    }

    #[test]
    fn spaces_are_cleaned_up_across_tokens() {
        let tokenizer = tokenizer(true);
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let parts = ["a", " ", " ", "'", "n", "t", "s", "ve", "re", ".", "é"];
            let text: String = (0..12).map(|_| random.choice(parts).unwrap()).collect();
            let tokens = tokenizer.encode(&text, usize::MAX).unwrap();
            assert_eq!(
                streamed(&tokenizer, &[], &tokens),
                detokenize(&tokenizer, &tokens).unwrap(),
                "{text:?}"
            );
        }
        let tokens = tokenizer.encode("it 's n't so .", usize::MAX).unwrap();
        assert_eq!(streamed(&tokenizer, &[], &tokens), "it'sn't so.");
    }

    #[test]
    fn an_unfinished_character_is_replaced() {
        assert_eq!(
            streamed(&tokenizer(false), &[], &[0x0a, 0xe8]),
            "\n\u{fffd}"
        );
    }
}
