//! Finds stop strings in text that comes in pieces, and holds back whatever could be the start of
//! one.

use std::sync::Arc;

#[derive(Clone)]
pub struct StopFilter {
    /// The stop strings, none of which is empty.
    stops: Arc<[String]>,
    held: String,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        Self {
            stops: stops.into(),
            held: String::new(),
        }
    }

    /// The text that is now known to come before any stop string, and whether one follows it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + piece;
        if let Some(start) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(start);
            return (text, true);
        }
        let could_start = |&offset: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&text[offset..]))
        };
        if let Some(offset) = text
            .char_indices()
            .map(|(offset, _)| offset)
            .find(could_start)
        {
            self.held = text.split_off(offset);
        }
        (text, false)
    }

    /// What is left when no more text comes.
    pub fn held(&self) -> &str {
        &self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_a_stop_string_comes_out() {
        let mut filter = StopFilter::new(&["ééx".into(), "\n\n".into()]);
        let steps = [
            ("aé", "a"),
            ("é", ""),
            ("é", "é"),
            ("\n", "éé"),
            ("bé", "\nb"),
        ];
        for (piece, released) in steps {
            assert_eq!(filter.push(piece), (released.into(), false), "{piece:?}");
        }
        assert_eq!(filter.held(), "é");
        assert_eq!(filter.push("éx\n\nmore"), (String::new(), true));
    }
}
