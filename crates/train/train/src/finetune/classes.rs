//! From the labels of a data set, as people spell them, to the classes of a classifier.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use crate::Error;
use crate::error::ensure;

/// What databases, spreadsheets and statistics programs write for a missing value, in lower case.
const MISSING: [&str; 24] = [
    "",
    "na",
    "n/a",
    "n.a",
    "<na>",
    "#na",
    "#n/a",
    "#n/a n/a",
    "nan",
    "-nan",
    "1.#qnan",
    "-1.#ind",
    "nat",
    "null",
    "(null)",
    "\\n",
    "undefined",
    "#value!",
    "#ref!",
    "#div/0!",
    "#name?",
    "#null!",
    "#num!",
    "(blank)",
];
/// Signs that people write for a missing value. They are classes if other labels are signs too.
const SIGNS: [&str; 6] = ["-", "--", "\u{2013}", "\u{2014}", "?", "."];
/// Ordinary names of classes, which mean a missing value only among numbers.
const WORDS: [&str; 4] = ["none", "nil", "missing", "unknown"];

/// The classes of a classifier, in the order of its logits.
pub(super) struct Classes {
    by_key: HashMap<String, usize>,
    /// A checkpoint may have classes whose names share a key.
    by_name: HashMap<String, usize>,
}

impl Classes {
    /// The classes with these `names`.
    pub fn new(names: &[String]) -> Self {
        let by_key = names.iter().map(|name| key(name)).zip(0..).collect();
        let by_name = names.iter().cloned().zip(0..).collect();
        Self { by_key, by_name }
    }

    /// The names of the classes among `labels`. If they are the model's `own` classes, they keep
    /// the model's names and order. Otherwise each has its commonest spelling, and they are sorted.
    /// A marker of a missing value is no class, unless it is `kept` or one of the model's.
    pub fn names_in<'a>(
        labels: impl Iterator<Item = &'a str>,
        kept: &[String],
        own: &[String],
    ) -> Result<Vec<String>, Error> {
        let mut spellings = BTreeMap::<String, BTreeMap<&str, usize>>::new();
        for label in labels {
            *spellings
                .entry(key(label))
                .or_default()
                .entry(label.trim())
                .or_default() += 1;
        }
        for label in kept {
            ensure!(
                spellings.contains_key(&key(label)),
                "`--keep-label` names `{label}`, which no example has"
            );
        }
        let known: BTreeSet<String> = kept.iter().chain(own).map(|label| key(label)).collect();
        let plain: Vec<&String> = spellings
            .keys()
            .filter(|key| !may_be_missing(key))
            .collect();
        let are_numbers = !plain.is_empty() && plain.iter().all(|key| number(key).is_some());
        let are_signs = plain.iter().any(|key| !key.contains(char::is_alphanumeric));
        spellings.retain(|key, spellings| {
            // `None`, spelled only so, is how Python writes a missing value.
            let is_python_none = spellings.keys().eq(&["None"]);
            let is_missing = MISSING.contains(&&**key)
                || SIGNS.contains(&&**key) && !are_signs
                || WORDS.contains(&&**key) && (are_numbers || is_python_none);
            !is_missing || known.contains(key)
        });

        let own_keys: BTreeSet<String> = own.iter().map(|name| key(name)).collect();
        if own.len() == spellings.len() && own_keys.iter().eq(spellings.keys()) {
            return Ok(own.to_vec());
        }
        let mut names = Vec::new();
        for (key, spellings) in &spellings {
            let best = match number(key) {
                Some(_) => spellings.iter().min_by_key(|(spelling, _)| spelling.len()),
                None => spellings.iter().min_by_key(|&(_, count)| Reverse(count)),
            };
            names.push(best.expect("a key has a spelling").0.to_string());
        }
        names.sort_by_cached_key(|name| name.to_lowercase());
        if spellings.keys().all(|key| number(key).is_some()) {
            let value = |name: &String| key(name).parse().unwrap_or(f64::NAN);
            names.sort_by(|a, b| value(a).total_cmp(&value(b)));
        }
        Ok(names)
    }

    /// The index of the class of `label`.
    pub fn index(&self, label: &str) -> Result<usize, Error> {
        if let Some(&index) = self
            .by_name
            .get(label)
            .or_else(|| self.by_key.get(&key(label)))
        {
            return Ok(index);
        }
        ensure!(
            !may_be_missing(&key(label)),
            "the label `{label}` is taken for a missing value; if it is a class, give `--keep-label '{label}'`"
        );
        Err(Error::Unsuitable(format!(
            "no example for training has the label `{label}`"
        )))
    }
}

fn may_be_missing(key: &str) -> bool {
    MISSING.contains(&key) || SIGNS.contains(&key) || WORDS.contains(&key)
}

/// The normalized form that all spellings of a label share.
fn key(label: &str) -> String {
    let visible: String = label
        .nfkc()
        .filter(|c| !matches!(c, '\u{200b}' | '\u{feff}'))
        .collect();
    // Upper case first, so that `ß` equals `SS`.
    let text = visible
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .to_uppercase()
        .to_lowercase();
    let without_period = text
        .strip_suffix('.')
        .filter(|rest| rest.ends_with(char::is_alphabetic));
    number(&text).unwrap_or_else(|| without_period.unwrap_or(&text).into())
}

/// A decimal number as its significant digits and a power of ten, such as `15e-1`. A float would
/// confuse long ids.
fn number(text: &str) -> Option<String> {
    let sign = if text.starts_with(['-', '\u{2212}']) {
        "-"
    } else {
        ""
    };
    let text = text.strip_prefix(['+', '-', '\u{2212}']).unwrap_or(text);
    // Only `,0` and `,00` are taken for decimals. Any other comma may separate thousands, or two
    // labels.
    let text = text
        .strip_suffix(",0")
        .or(text.strip_suffix(",00"))
        .unwrap_or(text);
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let zeros = digits.len() - digits.trim_end_matches('0').len();
    let exponent = i64::from(exponent.parse::<i32>().ok()?) + zeros as i64 - fraction.len() as i64;
    Some(match digits.trim_matches('0') {
        "" => "0".into(),
        significant => format!("{sign}{significant}e{exponent}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each list has `|` between its labels.
    fn names(labels: &str, kept: &str, own: &str) -> String {
        let list = |text: &str| {
            text.split_terminator('|')
                .map(String::from)
                .collect::<Vec<_>>()
        };
        Classes::names_in(labels.split('|'), &list(kept), &list(own))
            .unwrap()
            .join("|")
    }

    #[test]
    fn spellings_of_a_label_are_one_class() {
        assert_eq!(
            names(
                "1.0|01|+1|1e0|1|10E-1|1,0|1.|10|1e1|-0.0|0|2.50|2.5|-1|\u{2212}1",
                "",
                ""
            ),
            "-1|0|1|2.5|10"
        );
        assert_eq!(
            names(
                "very  good|Very good|very\u{a0}good|Very good |BAD|bad|bad",
                "",
                ""
            ),
            "bad|Very good"
        );
        assert_eq!(
            names("café|cafe\u{301}|café|Café.|ｃａｆé|cafe", "", ""),
            "cafe|café"
        );
        assert_eq!(
            names("9007199254740992|9007199254740993", "", ""),
            "9007199254740992|9007199254740993"
        );
        assert_eq!(
            names("1|1,000|1,2|e|1e|inf", "", ""),
            "1|1,000|1,2|1e|e|inf"
        );
        assert_eq!(
            names("positive|negative", "", "POSITIVE|NEGATIVE"),
            "POSITIVE|NEGATIVE"
        );
        assert_eq!(
            names("positive|negative", "", "POSITIVE|NEUTRAL"),
            "negative|positive"
        );
    }

    #[test]
    fn a_mark_of_a_missing_value_is_a_class_only_where_that_is_clear() {
        assert_eq!(
            names("a|b|NA|n/a|NaN|NULL|#N/A|<NA>|\\N|-|?|None| ", "", ""),
            "a|b"
        );
        assert_eq!(names("0|1|none|unknown", "", ""), "0|1");
        assert_eq!(
            names("mild|none|none|None|unknown", "", ""),
            "mild|none|unknown"
        );
        assert_eq!(names("+|-|NA", "", ""), "+|-");
        assert_eq!(names("EU|NA|None", "na", ""), "EU|NA");
        assert_eq!(names("mild|None", "", "None|mild"), "None|mild");
    }

    #[test]
    fn classes_that_share_a_key_are_told_apart_by_name() {
        let classes = Classes::new(&["1", "1.0", "cat"].map(String::from));
        assert_eq!(
            ["1", "1.0", "CAT"].map(|label| classes.index(label).unwrap()),
            [0, 1, 2]
        );
    }
}
