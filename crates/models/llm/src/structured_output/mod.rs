//! Structured output: keeps an output to a JSON schema by masking the tokens that cannot lead to a
//! valid value. llguidance computes the masks.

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

fn schema_error(problem: impl Display) -> Error {
    // The further lines dump the parser's state.
    match problem.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => Error::Schema("it leaves no token that could come next".into()),
        line => Error::Schema(line.into()),
    }
}

/// The bytes of each token.
pub fn token_bytes(model_config: &ModelConfig) -> Result<Vec<Vec<u8>>, Error> {
    let tokenizer = model_config
        .tokenizer
        .as_deref()
        .ok_or(Error::NoTokenizer("a JSON schema"))?;
    let unsuited = |problem| {
        schema_error(format!(
            "that needs a tokenizer that can spell any byte ({problem})"
        ))
    };
    token_bytes_from_tokenizer_json(&serde_json::from_str(tokenizer).map_err(schema_error)?)
        .map_err(unsuited)
}

/// Compiles schemas against a trie of the model's vocabulary, which they all share.
pub struct SchemaCompiler {
    factory: ParserFactory,
    end_tokens: Arc<[u32]>,
}

impl SchemaCompiler {
    pub fn new(model_config: &ModelConfig) -> Result<Self, Error> {
        let mut token_bytes = token_bytes(model_config)?;
        token_bytes.resize(model_config.vocab_size, Vec::new());
        for &token in &model_config.end_tokens {
            if let Some(bytes) = token_bytes.get_mut(token as usize) {
                bytes.clear();
            }
        }
        // A model may have several end tokens or none, so one more token stands for them all.
        token_bytes.push(Vec::new());
        let info = TokRxInfo::new(token_bytes.len() as u32, model_config.vocab_size as u32);
        let environment: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &token_bytes)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(schema_error)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self {
            factory,
            end_tokens: model_config.end_tokens.as_slice().into(),
        })
    }

    pub fn compile(&self, schema: &str) -> Result<Constraint, Error> {
        let mut schema: Value = serde_json::from_str(schema)
            .map_err(|error| schema_error(format!("it is not JSON ({error})")))?;
        let levels = limits::measure(&schema).map_err(schema_error)?;
        let keywords = schema
            .as_object_mut()
            .ok_or_else(|| schema_error("it must be a JSON object"))?;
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
                    .map_err(schema_error)
            };
            let compiling = builder.spawn_scoped(scope, compile).map_err(schema_error)?;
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

/// The state of one output in the grammar of its schema.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    end_tokens: Arc<[u32]>,
}

impl Constraint {
    /// Sets the logits of the tokens that may not come next to minus infinity.
    pub fn apply(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(schema_error)?;
        let vocab_size = logits.len() as u32;
        let may_end = allowed.is_allowed(vocab_size);
        for &token in self.end_tokens.iter().filter(|&&token| token < vocab_size) {
            allowed.set(token as usize, may_end);
        }
        for (logits, &bits) in logits
            .chunks_mut(u32::BITS as usize)
            .zip(allowed.as_slice())
        {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 {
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
        self.matcher.consume_token(token).map_err(schema_error)?;
        Ok(self.matcher.is_stopped())
    }
}
