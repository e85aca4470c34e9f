//! Counts the values in JSON before it is parsed. A value of two bytes can take hundreds once it is
//! parsed into a tree.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::ApiError;

/// The most JSON values in one request.
const MAX_VALUES: usize = 100_000;

/// The JSON values that have been counted in a request's body.
#[derive(Default)]
pub struct ValueCount(Cell<usize>);

impl ValueCount {
    /// Counts a body, but for what is under the keys of `uncounted`, a path through objects and
    /// their lists. Whoever reads that part must bound its memory.
    pub fn of_body(json: &[u8], uncounted: &[&str]) -> Result<Self, ApiError> {
        let count = Self::default();
        let outcome = count.visit(json, uncounted);
        count.check()?;
        outcome
            .map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))?;
        Ok(count)
    }

    /// Adds more JSON. If that is invalid, it counts as far as a parser would get.
    pub fn add(&self, json: &str) -> Result<(), ApiError> {
        _ = self.visit(json.as_bytes(), &[]);
        self.check()
    }

    fn visit(&self, json: &[u8], uncounted: &[&str]) -> serde_json::Result<()> {
        Counter {
            count: &self.0,
            uncounted,
        }
        .deserialize(&mut serde_json::Deserializer::from_slice(json))
    }

    fn check(&self) -> Result<(), ApiError> {
        if self.0.get() > MAX_VALUES {
            return Err(ApiError::invalid(format!(
                "the request has more than {MAX_VALUES} JSON values; send fewer"
            )));
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    count: &'a Cell<usize>,
    uncounted: &'a [&'a str],
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.count.set(self.count.get() + 1);
        if self.count.get() > MAX_VALUES {
            return Err(de::Error::custom("too many values"));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            match self.uncounted {
                [last] if key == *last => _ = fields.next_value::<IgnoredAny>()?,
                [first, rest @ ..] if key == *first => fields.next_value_seed(Self {
                    uncounted: rest,
                    ..self
                })?,
                _ => fields.next_value_seed(Self {
                    uncounted: &[],
                    ..self
                })?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}
