//! The fields of a request. Each is taken once, and one that nobody takes is refused: it might have
//! changed the result.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::ApiError;
use crate::json::ValueCount;

/// Tags and hints for OpenAI's own records, billing and caches.
const WITHOUT_EFFECT: [&str; 8] = [
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// The fields that have not been taken yet. A null counts as absent.
pub struct Parameters<'a> {
    fields: BTreeMap<String, &'a RawValue>,
    pub values: ValueCount,
}

impl<'a> Parameters<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        // Token ids are cheap and may be many.
        let values = ValueCount::of_body(body, &["prompt"])?;
        let fields: BTreeMap<String, Option<&RawValue>> =
            serde_json::from_slice(body).map_err(|error| {
                ApiError::invalid(format!("the body is not a JSON object: {error}"))
            })?;
        let fields = fields
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect();
        Ok(Self { fields, values })
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.fields
            .remove(name)
            .map(|value| serde_json::from_str(value.get()))
            .transpose()
            .map_err(|error| {
                // The line and column would count from the start of this value.
                let problem = error.to_string().replace(
                    &format!(" at line {} column {}", error.line(), error.column()),
                    "",
                );
                ApiError::parameter(name, format!("is not valid: {problem}"))
            })
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.optional(name)?
            .ok_or_else(|| ApiError::parameter(name, "is missing"))
    }

    /// Takes the field `name` only if it has the form of a `T`.
    pub fn shaped<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        let value = serde_json::from_str(self.fields.get(name)?.get()).ok()?;
        self.fields.remove(name).map(|_| value)
    }

    /// Takes the field `name` if it is a `T`, or a list of them.
    pub fn one_or_many<T: DeserializeOwned>(&mut self, name: &str) -> Option<Vec<T>> {
        self.shaped(name).or_else(|| Some(vec![self.shaped(name)?]))
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    /// The length of the JSON of the field `name`.
    pub fn bytes(&self, name: &str) -> usize {
        self.fields.get(name).map_or(0, |value| value.get().len())
    }

    /// The number of items in the field `name`, if it is a list. They are not parsed.
    pub fn items(&self, name: &str) -> Option<usize> {
        serde_json::from_str::<Vec<IgnoredAny>>(self.fields.get(name)?.get())
            .ok()
            .map(|items| items.len())
    }

    /// Takes the field of an unsupported feature, and fails unless it has the `neutral` value that
    /// turns the feature off.
    pub fn allow_only(&mut self, name: &str, neutral: impl Into<Value>) -> Result<(), ApiError> {
        let neutral = neutral.into();
        match self.optional::<Value>(name)? {
            Some(value) if value != neutral => {
                Err(unsupported(name, &format!("can only be {neutral} here")))
            }
            _ => Ok(()),
        }
    }

    /// Fails if a field is left that might have had an effect.
    pub fn finish(self) -> Result<(), ApiError> {
        let unknown = self
            .fields
            .keys()
            .find(|name| !WITHOUT_EFFECT.contains(&name.as_str()));
        unknown.map_or(Ok(()), |name| {
            Err(unsupported(name, "is not supported here; leave it out"))
        })
    }
}

pub fn unsupported(name: &str, problem: &str) -> ApiError {
    ApiError::parameter(name, problem).with_code("unsupported_parameter")
}
