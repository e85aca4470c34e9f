//! Keeps an output to a JSON schema, by ruling out the tokens that cannot lead to a valid value.

mod limits;

use std::fmt::Display;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, token_bytes_from_tokenizer_json};
use schwann_checkpoint::ModelConfig;
use serde_json::{Value, json};

use crate::Error;

/// The stack that the grammar compiler gets for each level of a schema, twice what it was seen to
/// use.
const STACK_BYTES_PER_LEVEL: usize = 24 << 10;
/// It also recurses along an object's properties. Only what it touches costs memory.
const MIN_STACK_BYTES: usize = 16 << 20;

fn refusal(problem: impl Display) -> Error {
    // The further lines dump the parser's state.
    match problem.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => Error::Schema("it leaves no token that could come next".into()),
        line => Error::Schema(line.into()),
    }
}

/// The bytes of each token.
pub fn spellings(card: &ModelConfig) -> Result<Vec<Vec<u8>>, Error> {
    let tokenizer = card
        .tokenizer
        .as_deref()
        .ok_or(Error::NoTokenizer("a JSON schema"))?;
    let unsuited = |problem| {
        refusal(format!(
            "that needs a tokenizer that can spell any byte ({problem})"
        ))
    };
    token_bytes_from_tokenizer_json(&serde_json::from_str(tokenizer).map_err(refusal)?)
        .map_err(unsuited)
}

/// An index of a model's vocabulary, which all schemas share.
pub struct SchemaCompiler {
    factory: ParserFactory,
    end_tokens: Arc<[u32]>,
}

impl SchemaCompiler {
    pub fn new(card: &ModelConfig) -> Result<Self, Error> {
        let mut spellings = spellings(card)?;
        spellings.resize(card.vocab_size, Vec::new());
        for &token in &card.end_tokens {
            spellings.get_mut(token as usize).map(std::mem::take);
        }
        // A model may have several end tokens or none, so one more token stands for them all.
        spellings.push(Vec::new());
        let info = TokRxInfo::new(spellings.len() as u32, card.vocab_size as u32);
        let environment: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &spellings)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(refusal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self {
            factory,
            end_tokens: card.end_tokens.as_slice().into(),
        })
    }

    pub fn compile(&self, schema: &str) -> Result<Constraint, Error> {
        let mut schema: Value = serde_json::from_str(schema)
            .map_err(|error| refusal(format!("it is not JSON ({error})")))?;
        let levels = limits::measure(&schema).map_err(refusal)?;
        let keywords = schema
            .as_object_mut()
            .ok_or_else(|| refusal("it must be a JSON object"))?;
        // Given the freedom, a small model may write blanks for ever.
        let layout =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        keywords.entry("x-guidance").or_insert(layout);

        // The compiler recurses along references and properties, and the caller's stack may be of
        // any size.
        let builder =
            thread::Builder::new().stack_size(MIN_STACK_BYTES + levels * STACK_BYTES_PER_LEVEL);
        let parser = thread::scope(|scope| {
            let compile = || {
                self.factory
                    .create_parser(TopLevelGrammar::from_json_schema(schema))
                    .map_err(refusal)
            };
            let compiling = builder.spawn_scoped(scope, compile).map_err(refusal)?;
            compiling
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(Constraint {
            matcher: Matcher::new(Ok(parser)),
            end_tokens: self.end_tokens.clone(),
        })
    }
}

/// How far one output has come in its schema.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    end_tokens: Arc<[u32]>,
}

impl Constraint {
    /// Makes the tokens that may not come next impossible.
    pub fn apply(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(refusal)?;
        let vocabulary = logits.len() as u32;
        let may_end = allowed.is_allowed(vocabulary);
        for &token in self.end_tokens.iter().filter(|&&token| token < vocabulary) {
            allowed.set(token as usize, may_end);
        }
        for (logits, &bits) in logits
            .chunks_mut(u32::BITS as usize)
            .zip(allowed.as_slice())
        {
            for (place, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> place & 1 == 1 {
                    *logit
                } else {
                    f32::NEG_INFINITY
                };
            }
        }
        Ok(())
    }

    /// Takes a token that was allowed, and tells whether the value is complete.
    pub fn advance(&mut self, token: u32) -> Result<bool, Error> {
        if self.end_tokens.contains(&token) {
            return Ok(true);
        }
        self.matcher.consume_token(token).map_err(refusal)?;
        Ok(self.matcher.is_stopped())
    }
}
