//! A position in the text, and the tokens that can be taken from there. Space and comments are
//! passed over.

use super::Parsed;
use crate::ImportError;

/// How deeply regions and attributes may nest, since reading them recurses.
const MAX_DEPTH: usize = 48;

#[derive(Clone)]
pub struct Cursor<'t> {
    rest: &'t str,
    line: usize,
    depth: usize,
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '.')
}

impl<'t> Cursor<'t> {
    pub fn new(text: &'t str) -> Self {
        let mut cursor = Self {
            rest: text,
            line: 1,
            depth: 0,
        };
        cursor.take(0);
        cursor
    }

    /// The line of the next token.
    pub fn line(&self) -> usize {
        self.line
    }

    /// Takes `len` bytes, and what lies between them and the next token.
    fn take(&mut self, len: usize) -> &'t str {
        let (taken, after) = self.rest.split_at(len);
        let mut next = after.trim_ascii_start();
        while next.starts_with("//") {
            next = next.trim_start_matches(|c| c != '\n').trim_ascii_start();
        }
        // An error at the end belongs to the last line that has anything in it.
        if !next.is_empty() {
            self.line += self.rest[..self.rest.len() - next.len()]
                .matches('\n')
                .count();
        }
        self.rest = next;
        taken
    }

    pub fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'t str {
        self.take(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()))
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn sees(&self, token: &str) -> bool {
        self.rest.starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let is_there = self.sees(token);
        if is_there {
            self.take(token.len());
        }
        is_there
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) {
            Ok(())
        } else {
            self.expected(&format!("`{token}`"))
        }
    }

    pub fn fail<T>(&self, problem: String) -> Parsed<T> {
        Err(ImportError::Malformed {
            line: self.line,
            problem,
        })
    }

    pub fn expected<T>(&self, what: &str) -> Parsed<T> {
        let found: String = self
            .rest
            .chars()
            .take_while(|c| !c.is_ascii_whitespace())
            .take(24)
            .collect();
        let found = if found.is_empty() {
            "the end".into()
        } else {
            format!("`{found}`")
        };
        self.fail(format!("expected {what}, found {found}"))
    }

    /// A name or a number.
    pub fn word(&mut self) -> Parsed<&'t str> {
        let is_number = self
            .rest
            .starts_with(|c: char| c == '-' || c.is_ascii_digit());
        let word = self.take_while(|c| is_in_word(c) || is_number && matches!(c, '-' | '+'));
        if word.is_empty() {
            self.expected("a name or a number")
        } else {
            Ok(word)
        }
    }

    pub fn number(&mut self) -> Parsed<usize> {
        let before = self.clone();
        self.take_while(|c| c.is_ascii_digit())
            .parse()
            .or_else(|_| before.expected("a number"))
    }

    /// What stands between quotes, with its escapes.
    pub fn quoted(&mut self) -> Parsed<&'t str> {
        if !self.sees("\"") {
            return self.expected("a string");
        }
        let mut is_escaped = false;
        let end = self.rest.bytes().skip(1).position(|byte| {
            let ends = byte == b'\n' || byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
            ends
        });
        match end.filter(|end| self.rest.as_bytes()[end + 1] == b'"') {
            Some(end) => Ok(&self.take(end + 2)[1..=end]),
            None => self.fail("a string does not end".into()),
        }
    }

    pub fn string(&mut self) -> Parsed<String> {
        let mut rest = self.quoted()?.as_bytes();
        let mut bytes = Vec::new();
        loop {
            let digit = |at: usize| char::from(*rest.get(at)?).to_digit(16);
            let (byte, len) = match (rest, digit(1).zip(digit(2))) {
                ([], _) => return Ok(String::from_utf8_lossy(&bytes).into()),
                ([b'\\', ..], Some((high, low))) => ((16 * high + low) as u8, 3),
                ([b'\\', b'n', ..], _) => (b'\n', 2),
                ([b'\\', b't', ..], _) => (b'\t', 2),
                ([b'\\', byte, ..], _) => (*byte, 2),
                ([byte, ..], _) => (*byte, 1),
            };
            bytes.push(byte);
            rest = &rest[len..];
        }
    }

    /// `@name` or `@"name"`.
    pub fn symbol(&mut self) -> Parsed<String> {
        self.expect("@")?;
        if self.sees("\"") {
            self.string()
        } else {
            self.word().map(Into::into)
        }
    }

    /// Passes over everything up to the `close` of an `open` that has been taken, and gives that
    /// text.
    pub fn rest_of_brackets(&mut self, open: &str, close: &str) -> Parsed<&'t str> {
        let start = self.clone();
        let mut depth = 1_usize;
        loop {
            let len = start.rest.len() - self.rest.len();
            if self.sees("\"") {
                self.quoted()?;
            } else if self.eat(open) {
                depth += 1;
            } else if self.eat(close) {
                depth -= 1;
                if depth == 0 {
                    return Ok(&start.rest[..len]);
                }
            } else if !self.eat("->") {
                let Some(next) = self.peek() else {
                    return start.fail(format!("a `{open}` is never closed"));
                };
                self.take(next.len_utf8());
            }
        }
    }

    /// Items with commas between them, up to and with `close`.
    pub fn until<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(",") {
                return self.expected(&format!("`,` or `{close}`"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// One or more items with commas between them.
    pub fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MAX_DEPTH {
            return self.fail(format!(
                "regions and attributes nest more than {MAX_DEPTH} deep"
            ));
        }
        self.depth += 1;
        let read = read(self);
        self.depth -= 1;
        read
    }
}
