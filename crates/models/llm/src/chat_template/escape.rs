//! Keeps the control tokens that a conversation spells out apart from those that its template
//! writes.
//!
//! Searching each string for tokens is not enough, since a template joins, cuts and edits strings.
//! So every character that could begin a token is swapped for a private-use one, which passes
//! through the template in its place. In the result they are swapped back, and their offsets tell
//! the tokenizer which matches are only text.

use std::collections::{HashMap, HashSet};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::{Map, Value};

use super::{Rendered, USUAL_ROLES, Variables};
use crate::Error;

/// The two private-use planes.
pub const PRIVATE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// Knows which characters to replace by placeholders, for one template.
pub struct Escaper {
    tokens: AhoCorasick,
    /// The characters that tokens begin with.
    initials: HashSet<char>,
    /// Strings such as `</think>`, which begin like a token but are left alone, since the template
    /// may look for them.
    tags: Vec<String>,
    /// The rest of each token that the template begins and leaves to a value, as in `<{{ key }}>`.
    endings: Vec<String>,
    /// The template's names of fields, roles and so on. A string that is just one of them stays.
    words: HashSet<String>,
    private_in_source: HashSet<char>,
}

/// The characters that were swapped in one conversation.
pub struct Placeholders {
    by_original: HashMap<char, char>,
    /// The private-use characters that the conversation or the template contains already.
    taken: HashSet<char>,
    unused: std::ops::RangeInclusive<char>,
}

impl Escaper {
    pub fn new(source: &str, tokens: &[&str]) -> Result<Self, Error> {
        let tokens: Vec<&str> = tokens.iter().map(|token| token.trim_start()).collect();
        let initials: HashSet<char> = tokens
            .iter()
            .filter_map(|token| token.chars().next())
            .collect();
        let mut fragments = HashSet::new();
        for (start, initial) in source.match_indices(|character| initials.contains(&character)) {
            fragments.insert(fragment(&source[start..], initial.len()));
        }

        let mut tags = Vec::new();
        let mut endings = Vec::new();
        for fragment in fragments {
            let rests = tokens
                .iter()
                .filter_map(|token| token.strip_prefix(fragment));
            endings.extend(rests.filter(|rest| !rest.is_empty()).map(String::from));
            if !tokens
                .iter()
                .any(|token| token.starts_with(fragment) || fragment.starts_with(token))
            {
                tags.push(fragment.to_owned());
            }
        }

        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(&tokens);
        let matcher = matcher.map_err(|error| Error::Tokenizer(error.to_string()))?;
        let words = source
            .split(|character: char| !character.is_alphanumeric() && character != '_')
            .chain(USUAL_ROLES);
        Ok(Self {
            words: words
                .filter(|word| !matcher.is_match(word))
                .map(String::from)
                .collect(),
            tokens: matcher,
            initials,
            tags,
            endings,
            private_in_source: source
                .chars()
                .filter(|character| PRIVATE.contains(character))
                .collect(),
        })
    }

    /// A copy of `conversation` with placeholders, or `None` if it needs none.
    pub fn escape(
        &self,
        conversation: &Variables,
    ) -> Result<Option<(Variables, Placeholders)>, Error> {
        let mut taken = self.private_in_source.clone();
        for value in conversation.values() {
            collect_private(value, &mut taken);
        }
        let mut placeholders = Placeholders {
            by_original: HashMap::new(),
            taken,
            unused: PRIVATE,
        };
        let mut escaped = Variables::new();
        for (name, value) in conversation {
            escaped.insert(name.clone(), self.escape_value(value, &mut placeholders)?);
        }
        Ok(if placeholders.by_original.is_empty() {
            None
        } else {
            Some((escaped, placeholders))
        })
    }

    fn escape_value(&self, value: &Value, placeholders: &mut Placeholders) -> Result<Value, Error> {
        Ok(match value {
            Value::String(text) => self.escape_text(text, placeholders)?.into(),
            Value::Array(items) => items
                .iter()
                .map(|item| self.escape_value(item, placeholders))
                .collect::<Result<_, _>>()?,
            Value::Object(fields) => {
                let mut escaped = Map::new();
                for (key, item) in fields {
                    escaped.insert(
                        self.escape_text(key, placeholders)?,
                        self.escape_value(item, placeholders)?,
                    );
                }
                escaped.into()
            }
            _ => value.clone(),
        })
    }

    fn escape_text(&self, text: &str, placeholders: &mut Placeholders) -> Result<String, Error> {
        let core = text.trim();
        if core.is_empty() || self.words.contains(text) {
            return Ok(text.into());
        }
        let may_end_token = self
            .endings
            .iter()
            .any(|ending| ending.starts_with(core) || core.starts_with(ending));
        let core_start = text.len() - text.trim_start().len();
        let mut escaped = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            let may_begin_token = self.initials.contains(&character)
                && !self.tags.iter().any(|tag| text[offset..].starts_with(tag));
            if may_begin_token || (may_end_token && offset == core_start) {
                escaped.push(placeholders.of(character)?);
            } else {
                escaped.push(character);
            }
        }
        Ok(escaped)
    }

    pub fn have_same_tokens(&self, first: &str, second: &str) -> bool {
        let tokens = |text| {
            self.tokens
                .find_iter::<&str>(text)
                .map(|found| found.pattern())
        };
        tokens(first).eq(tokens(second))
    }
}

/// The start of `text`, which is template source, up to the end of a tag or to where its literal
/// text ends.
fn fragment(text: &str, least: usize) -> &str {
    const MAX_BYTES: usize = 128;
    let text = &text[..text.floor_char_boundary(MAX_BYTES)];
    match text[least..]
        .find(['>', ']', '\'', '"', '{', '\\', '\n'])
        .map(|end| least + end)
    {
        Some(end) if text[end..].starts_with(['>', ']']) => &text[..=end],
        Some(end) => &text[..end],
        None => text,
    }
}

fn collect_private(value: &Value, found: &mut HashSet<char>) {
    match value {
        Value::String(text) => {
            found.extend(text.chars().filter(|character| PRIVATE.contains(character)))
        }
        Value::Array(items) => {
            for item in items.iter() {
                collect_private(item, found);
            }
        }
        Value::Object(fields) => {
            for (key, item) in fields {
                found.extend(key.chars().filter(|character| PRIVATE.contains(character)));
                collect_private(item, found);
            }
        }
        _ => {}
    }
}

impl Placeholders {
    fn of(&mut self, original: char) -> Result<char, Error> {
        if let Some(&placeholder) = self.by_original.get(&original) {
            return Ok(placeholder);
        }
        let free = self
            .unused
            .find(|character| !self.taken.contains(character));
        let placeholder = free.ok_or_else(|| {
            Error::Template(
                "it holds every private-use character of Unicode; leave some of them out".into(),
            )
        })?;
        self.by_original.insert(original, placeholder);
        Ok(placeholder)
    }

    pub fn characters(&self) -> Vec<char> {
        self.by_original.values().copied().collect()
    }

    pub fn restore(&self, escaped: &str) -> Rendered {
        let originals: HashMap<char, char> = self
            .by_original
            .iter()
            .map(|(&own, &other)| (other, own))
            .collect();
        let mut rendered = Rendered {
            text: String::with_capacity(escaped.len()),
            literal_offsets: Vec::new(),
        };
        for character in escaped.chars() {
            match originals.get(&character) {
                Some(&original) => {
                    rendered.literal_offsets.push(rendered.text.len());
                    rendered.text.push(original);
                }
                None => rendered.text.push(character),
            }
        }
        rendered
    }
}
