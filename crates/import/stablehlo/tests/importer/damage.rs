use fastrand::Rng;
use schwann_stablehlo::import;

use crate::programs;

/// `text` with one word, number or run of punctuation replaced or removed.
fn damaged(text: &str, rng: &mut Rng) -> String {
    const AWKWARD: [&str; 10] = [
        "",
        "0",
        "1",
        "2",
        "3",
        "-1",
        "?",
        "33",
        "2147483647",
        "9223372036854775807",
    ];
    let class = |byte: &u8| {
        (
            byte.is_ascii_digit(),
            byte.is_ascii_alphabetic() || *byte == b'_',
        )
    };
    let pieces = text.as_bytes().chunk_by(|a, b| class(a) == class(b));
    let mut pieces: Vec<&str> = pieces.map(|piece| str::from_utf8(piece).unwrap()).collect();
    let at = rng.usize(..pieces.len());
    let alike = pieces
        .iter()
        .filter(|piece| class(&piece.as_bytes()[0]) == class(&pieces[at].as_bytes()[0]));
    let other = *rng.choice(alike.collect::<Vec<_>>()).unwrap();
    pieces[at] = if rng.bool() {
        other
    } else {
        rng.choice(AWKWARD).unwrap()
    };
    pieces.concat()
}

#[test]
fn damaged_programs_are_refused_or_valid() {
    for entry in programs().read_dir().unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        let mut rng = Rng::with_seed(0);
        let changed = (0..1000).map(|_| damaged(&text, &mut rng));
        for text in changed.chain((0..text.len()).step_by(7).map(|len| text[..len].into())) {
            match import(&text, Vec::new()) {
                Ok(module) => module.graph.verify().unwrap(),
                Err(error) => assert!(error.to_string().contains("line "), "{error}"),
            }
        }
    }
}
