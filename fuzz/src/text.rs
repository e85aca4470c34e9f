//! Changes one word or number of a text and keeps its punctuation, so that it still parses.

use fastrand::Rng;

use crate::awkward_number;

/// `text` with one number changed, or with one word or number replaced by another that it holds.
pub fn mutate(text: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_%.-".contains(byte);
    let mut pieces: Vec<&[u8]> = text.chunk_by(|a, b| is_word(a) == is_word(b)).collect();
    let places = |starts: &dyn Fn(&u8) -> bool| {
        (0..pieces.len())
            .filter(|&at| starts(&pieces[at][0]))
            .collect()
    };
    let words: Vec<_> = places(&is_word);
    let numbers: Vec<_> = places(&|&byte| byte == b'-' || byte.is_ascii_digit());
    let number = awkward_number(rng).to_string();
    let (place, replacement) = match rng.u8(..4) {
        0 => (rng.choice(&words)?, pieces[*rng.choice(&words)?]),
        _ => (rng.choice(&numbers)?, number.as_bytes()),
    };
    pieces[*place] = replacement;
    Some(pieces.concat())
}
