//! Measures what a schema expands to, before the grammar compiler builds it.
//!
//! The compiler merges the subschemas that hold for one value: those of `allOf`, and a `$ref` or an
//! `anyOf` with the keywords beside it. It copies them for each alternative, so a few kilobytes can
//! expand to gigabytes, and it recurses along references. The walk here merges in the same way, but
//! only counts, and stops at the first limit.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Map, Value};

/// The deepest nesting of subschemas within one definition. Each alternative and each merged
/// reference is a level too.
const MAX_DEPTH: usize = 128;
/// The most distinct targets of references.
const MAX_REFERENCES: usize = 1000;
/// The limit on the JSON depths of all those targets, added up. A chain of references can lead
/// through all of them.
const MAX_TOTAL_DEPTH: usize = 8000;
/// The most parts of an expanded schema. A part is a subschema, a property, a constant, or some
/// text.
const MAX_PARTS: usize = 100_000;
const TEXT_BYTES_PER_PART: usize = 64;
const MAX_PATTERN_BYTES: usize = 4096;
/// The compiler's remainders have 32 bits, and would overflow.
const MAX_MULTIPLE_DIGITS: usize = 8;

/// The keywords that leave a `$ref` beside them a plain reference. With any other, its target is
/// copied.
const ANNOTATIONS: [&str; 15] = [
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "contentEncoding",
    "contentMediaType",
    "default",
    "definitions",
    "description",
    "examples",
    "id",
    "readOnly",
    "title",
    "writeOnly",
];
const COMBINATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "const", "enum"];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Excess {
    #[error(
        "it is nested more than {MAX_DEPTH} levels deep, or a recursive `$ref` has other keywords beside it; flatten it"
    )]
    Depth,
    #[error("it refers to more than {MAX_REFERENCES} definitions; use fewer")]
    References,
    #[error(
        "the definitions that it refers to are nested more than {MAX_TOTAL_DEPTH} levels deep in all; use fewer"
    )]
    TotalDepth,
    #[error(
        "it expands to more than {MAX_PARTS} parts; use fewer alternatives, or no keywords beside `$ref` and `anyOf`"
    )]
    Parts,
    #[error("a pattern has more than {MAX_PATTERN_BYTES} bytes; shorten it")]
    Pattern,
    #[error("`multipleOf` has more than {MAX_MULTIPLE_DIGITS} digits")]
    Multiple,
    #[error("`type` names a type twice")]
    RepeatedType,
}

/// A condition on a value.
#[derive(Clone, Copy)]
enum Term<'a> {
    /// A subschema, with its combinators.
    Schema(&'a Value),
    /// The other keywords of a subschema.
    Keywords(&'a Map<String, Value>),
    Reference(&'a str),
    AnyOf(&'a [Value]),
    Enum(&'a [Value]),
    Constant(&'a Value),
}

struct Walk<'a> {
    root: &'a Value,
    references: HashSet<&'a str>,
    /// The targets of plain references that are still to be walked. Each is compiled once.
    pending: Vec<&'a Value>,
    parts: usize,
}

/// Checks the limits, and gives the most levels that the compiler may recurse through.
pub fn measure(schema: &Value) -> Result<usize, Excess> {
    let mut walk = Walk {
        root: schema,
        references: HashSet::new(),
        pending: vec![schema],
        parts: 0,
    };
    // These options of the compiler are patterns too.
    for option in schema["x-guidance"]
        .as_object()
        .into_iter()
        .flat_map(Map::values)
        .filter_map(Value::as_str)
    {
        walk.count_pattern(option)?;
    }
    let mut total_depth = 0;
    while let Some(definition) = walk.pending.pop() {
        total_depth += json_depth(definition);
        if total_depth > MAX_TOTAL_DEPTH {
            return Err(Excess::TotalDepth);
        }
        walk.merge(vec![Term::Schema(definition)], 0)?;
    }
    Ok(total_depth)
}

/// The nesting of `value`. The recursion is bounded, since the parser refuses more than 128 levels.
fn json_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(json_depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(json_depth).max().unwrap_or(0),
        _ => 0,
    }
}

impl<'a> Walk<'a> {
    /// Counts the schema that holds where all `terms` do.
    fn merge(&mut self, terms: Vec<Term<'a>>, depth: usize) -> Result<(), Excess> {
        if depth > MAX_DEPTH {
            return Err(Excess::Depth);
        }
        let mut terms = self.split(terms)?;
        if let [Term::Reference(reference)] = terms[..] {
            return self.target(reference).map(drop);
        }
        let is_open =
            |term: &Term| matches!(term, Term::Reference(_) | Term::AnyOf(_) | Term::Enum(_));
        let alternatives = match terms
            .iter()
            .position(is_open)
            .map(|place| terms.swap_remove(place))
        {
            Some(Term::Reference(reference)) => vec![Term::Schema(self.target(reference)?)],
            Some(Term::AnyOf(schemas)) => schemas.iter().map(Term::Schema).collect(),
            Some(Term::Enum(constants)) => constants.iter().map(Term::Constant).collect(),
            _ => return self.merge_members(&terms, depth),
        };
        // The compiler has built the other terms before it finds that there is no alternative.
        if alternatives.is_empty() {
            return self.merge(terms, depth + 1);
        }
        for alternative in alternatives {
            self.merge([&terms[..], &[alternative]].concat(), depth + 1)?;
        }
        Ok(())
    }

    /// `terms` with each subschema split into its combinators and its other keywords.
    fn split(&mut self, mut terms: Vec<Term<'a>>) -> Result<Vec<Term<'a>>, Excess> {
        let mut split = Vec::new();
        while let Some(term) = terms.pop() {
            self.count(1)?;
            let Term::Schema(schema) = term else {
                split.push(term);
                continue;
            };
            let Some(keywords) = schema.as_object() else {
                continue;
            };
            let mut has_others = false;
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("$ref", Value::String(reference)) => {
                        self.count(reference.len() / TEXT_BYTES_PER_PART)?;
                        split.push(Term::Reference(reference));
                    }
                    ("allOf", Value::Array(schemas)) => {
                        terms.extend(schemas.iter().map(Term::Schema))
                    }
                    ("anyOf" | "oneOf", Value::Array(schemas)) => split.push(Term::AnyOf(schemas)),
                    ("enum", Value::Array(constants)) => split.push(Term::Enum(constants)),
                    ("const", constant) => split.push(Term::Constant(constant)),
                    (other, _) => {
                        has_others |= !ANNOTATIONS.contains(&other) && !COMBINATORS.contains(&other)
                    }
                }
            }
            self.count(keywords.len() / ANNOTATIONS.len())?;
            if has_others {
                split.push(Term::Keywords(keywords));
            }
        }
        Ok(split)
    }

    /// Counts the properties and the items of `terms`, which are all keywords or constants.
    fn merge_members(&mut self, terms: &[Term<'a>], depth: usize) -> Result<(), Excess> {
        let mut names = BTreeSet::new();
        let mut positions = 0;
        for &term in terms {
            self.count_own(term)?;
            names.extend(
                term.properties()
                    .into_iter()
                    .flat_map(Map::keys)
                    .map(String::as_str),
            );
            names.extend(term.list("required").iter().filter_map(Value::as_str));
            positions = positions.max(term.positions());
        }
        // Measured: the compiler's time grows with the square of an object's properties. If their
        // number is bounded, it also builds a list of them for each optional one.
        self.count(names.len().pow(2) / 512)?;
        if terms.iter().any(|term| {
            term.keyword("minProperties")
                .or(term.keyword("maxProperties"))
                .is_some()
        }) {
            let required: HashSet<_> = terms
                .iter()
                .flat_map(|term| term.list("required"))
                .filter_map(Value::as_str)
                .collect();
            self.count(4 * names.len() * (names.len() - required.len()))?;
        }
        for name in names.into_iter().map(Some).chain([None]) {
            self.count(name.map_or(0, |name| terms.len() + name.len() / TEXT_BYTES_PER_PART))?;
            self.merge_member(
                terms.iter().flat_map(|term| term.property(name)).collect(),
                depth,
            )?;
        }
        for position in 0..=positions {
            self.merge_member(
                terms.iter().flat_map(|term| term.item(position)).collect(),
                depth,
            )?;
        }
        Ok(())
    }

    fn merge_member(&mut self, terms: Vec<Term<'a>>, depth: usize) -> Result<(), Excess> {
        if terms.is_empty() {
            Ok(())
        } else {
            self.merge(terms, depth + 1)
        }
    }

    /// Counts what `term` holds besides subschemas.
    fn count_own(&mut self, term: Term<'a>) -> Result<(), Excess> {
        if let Term::Constant(Value::String(text)) = term {
            self.count(text.len() / TEXT_BYTES_PER_PART)?;
        }
        // The compiler builds all other keywords once for each entry.
        let types = term.list("type");
        if types
            .iter()
            .filter_map(Value::as_str)
            .collect::<HashSet<_>>()
            .len()
            < types.len()
        {
            return Err(Excess::RepeatedType);
        }
        self.count(term.list("required").len() / 2)?;
        let multiple = term
            .keyword("multipleOf")
            .and_then(Value::as_f64)
            .unwrap_or(1.0)
            .abs()
            .to_string();
        if multiple.trim_start_matches('0').replace('.', "").len() > MAX_MULTIPLE_DIGITS {
            return Err(Excess::Multiple);
        }
        if let Some(pattern) = term.keyword("pattern").and_then(Value::as_str) {
            self.count_pattern(pattern)?;
        }
        if let Some(patterns) = term.keyword("patternProperties").and_then(Value::as_object) {
            // Each is compared with each of the others.
            for _ in 0..patterns.len() {
                patterns
                    .keys()
                    .try_for_each(|pattern| self.count_pattern(pattern))?;
            }
        }
        Ok(())
    }

    /// A byte of a pattern costs as much as a subschema.
    fn count_pattern(&mut self, pattern: &str) -> Result<(), Excess> {
        if pattern.len() > MAX_PATTERN_BYTES {
            Err(Excess::Pattern)
        } else {
            self.count(1 + pattern.len())
        }
    }

    fn count(&mut self, parts: usize) -> Result<(), Excess> {
        self.parts = self.parts.saturating_add(parts);
        if self.parts > MAX_PARTS {
            Err(Excess::Parts)
        } else {
            Ok(())
        }
    }

    /// What `reference` points to, found as the compiler finds it. Null if nothing, which the
    /// compiler will refuse.
    fn target(&mut self, reference: &'a str) -> Result<&'a Value, Excess> {
        let mut target = self.root;
        if let Some(path) = reference.strip_prefix("#/").filter(|path| !path.is_empty()) {
            for segment in path.split('/') {
                target = match segment.parse::<usize>() {
                    Ok(index) if target.is_array() => &target[index],
                    _ => &target[segment],
                };
            }
        } else if !matches!(reference, "#" | "#/") {
            target = &Value::Null;
        }
        if self.references.insert(reference) {
            self.pending.push(target);
        }
        if self.references.len() > MAX_REFERENCES {
            Err(Excess::References)
        } else {
            Ok(target)
        }
    }
}

impl<'a> Term<'a> {
    fn keyword(self, name: &str) -> Option<&'a Value> {
        if let Self::Keywords(keywords) = self {
            keywords.get(name)
        } else {
            None
        }
    }

    fn list(self, name: &str) -> &'a [Value] {
        self.keyword(name)
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }

    fn properties(self) -> Option<&'a Map<String, Value>> {
        if let Self::Constant(constant) = self {
            constant.as_object()
        } else {
            self.keyword("properties")?.as_object()
        }
    }

    /// What may hold for the property `name`, or without one for those that no term names.
    fn property(self, name: Option<&str>) -> Vec<Self> {
        let named = name.and_then(|name| self.properties()?.get(name));
        if let Self::Constant(_) = self {
            return named.map(Self::Constant).into_iter().collect();
        }
        let patterns = self
            .keyword("patternProperties")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(Map::values);
        named
            .or(self.keyword("additionalProperties"))
            .into_iter()
            .chain(patterns)
            .map(Self::Schema)
            .collect()
    }

    /// How many items have a condition of their own.
    fn positions(self) -> usize {
        match self {
            Self::Constant(constant) => constant.as_array().map_or(0, Vec::len),
            _ => self.list("prefixItems").len().max(self.list("items").len()),
        }
    }

    /// What may hold for an item. Drafts of JSON Schema differ in these keywords, so all of them
    /// count.
    fn item(self, position: usize) -> Vec<Self> {
        if let Self::Constant(constant) = self {
            return constant
                .get(position)
                .map(Self::Constant)
                .into_iter()
                .collect();
        }
        let own = [
            self.list("prefixItems").get(position),
            self.list("items").get(position),
        ];
        let rest = [
            self.keyword("items").filter(|items| !items.is_array()),
            self.keyword("additionalItems"),
        ];
        let schemas = if own == [None; 2] { rest } else { own };
        schemas.into_iter().flatten().map(Self::Schema).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `count` definitions, each of which `link` makes from a reference to the next.
    fn chain(count: usize, link: impl Fn(String) -> Value) -> Value {
        let mut definitions: Map<_, _> = (0..count)
            .map(|index| (index.to_string(), link(format!("#/$defs/{}", index + 1))))
            .collect();
        definitions.insert(count.to_string(), json!({"type": "integer"}));
        json!({"$ref": "#/$defs/0", "$defs": definitions})
    }

    fn properties(count: usize, schema: &Value) -> Value {
        (0..count)
            .map(|index| (format!("p{index}"), schema.clone()))
            .collect()
    }

    #[test]
    fn large_schemas_of_the_usual_kinds_pass() {
        let choices = json!({"type": "string", "enum": Vec::from_iter(0..20)});
        let mixins: Vec<_> = (0..8)
            .map(|index| json!({"properties": {format!("p{index}"): choices}}))
            .collect();
        let node = json!({"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": null}}});
        for schema in [
            json!({"properties": properties(5000, &json!({"type": "string", "description": "text"}))}),
            json!({"type": "integer", "enum": Vec::from_iter(0..10_000)}),
            json!({"allOf": mixins}),
            node,
            // Plain references are not copied, so this does not double with each link.
            chain(
                999,
                |next| json!({"properties": properties(2, &json!({"$ref": next, "title": "t"}))}),
            ),
        ] {
            assert!(measure(&schema).is_ok());
        }
    }

    #[test]
    fn what_would_expand_is_refused() {
        let either = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
        let wide = json!({"properties": properties(500, &json!({"type": "null"}))});
        let doubling =
            |next| json!({"properties": properties(2, &json!({"type": "object", "$ref": next}))});
        let cases = [
            (
                chain(1000, |next| json!({"items": {"$ref": next}})),
                Excess::References,
            ),
            (
                chain(999, |next| {
                    (0..9).fold(json!({"$ref": next}), |x, _| json!({"items": x}))
                }),
                Excess::TotalDepth,
            ),
            (
                json!({"properties": properties(8000, &json!(true))}),
                Excess::Parts,
            ),
            (
                chain(200, |next| json!({"type": "array", "$ref": next})),
                Excess::Depth,
            ),
            (json!({"type": "array", "$ref": "#"}), Excess::Depth),
            (chain(30, doubling), Excess::Parts),
            (json!({"allOf": vec![either; 30]}), Excess::Parts),
            (
                json!({"allOf": [wide, {"additionalProperties": wide}]}),
                Excess::Parts,
            ),
            (json!({"items": wide, "const": vec![0; 500]}), Excess::Parts),
            (
                json!({"allOf": [wide], "enum": Vec::from_iter(0..500)}),
                Excess::Parts,
            ),
            (json!({"allOf": [wide], "minProperties": 1}), Excess::Parts),
            (
                json!({"patternProperties": properties(500, &json!(true))}),
                Excess::Parts,
            ),
            (json!({"pattern": "a".repeat(5000)}), Excess::Pattern),
            (json!({"multipleOf": 1e9}), Excess::Multiple),
            (json!({"type": ["array", "array"]}), Excess::RepeatedType),
        ];
        for (schema, excess) in cases {
            assert_eq!(measure(&schema), Err(excess));
        }
    }
}
