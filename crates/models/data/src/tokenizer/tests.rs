//! Chunks, special tokens and truncation, against what the tokenizers library makes of whole texts.

use std::path::Path;

use tokenizers::TruncationParams;

use super::Tokenizer;
use super::chunked::CHUNK_BYTES;
use crate::task_config::Text;

/// Like Llama 2's: it sees a whole text as one word, and puts a space before it.
const UNSPLIT: &str = r#"{
    "normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "_"}, {"type": "Replace", "pattern": {"String": " "}, "content": "_"}]},
    "model": {"type": "BPE", "unk_token": "?", "fuse_unk": true,
        "vocab": {"?": 0, "_": 1, "a": 2, "_a": 3, "aa": 4, "aaaa": 5, "__": 6, "t": 7, "at": 8},
        "merges": [["_", "a"], ["a", "a"], ["aa", "aa"], ["_", "_"], ["a", "t"]]}
}"#;
/// Like Llama 3's: it takes digits in threes from the start of a number.
const DIGITS: &str = r#"{
    "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\d{1,3}"}, "behavior": "Isolated", "invert": false},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "123": 1, "231": 2, "312": 3}}
}"#;

fn miniature(name: &str) -> String {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests");
    std::fs::read_to_string(tests.join(name).join("tokenizer.json")).unwrap()
}

/// This crate's tokenizer and the library's, with the same limit.
fn both(json: &str, max_length: usize) -> (Tokenizer, tokenizers::Tokenizer) {
    let settings = Text {
        prefix: String::new(),
        lowercase: false,
        max_length,
        longest: None,
    };
    let mut theirs: tokenizers::Tokenizer = json.parse().unwrap();
    let limit = TruncationParams {
        max_length,
        ..TruncationParams::default()
    };
    theirs
        .with_padding(None)
        .with_truncation(Some(limit))
        .unwrap();
    (Tokenizer::parse(json, &settings).unwrap(), theirs)
}

#[test]
fn chunks_give_the_tokens_of_the_whole_text() {
    let prose = "The café's cat  sat, e\u{301}\t猫が🙂 [SEP]<|im_end|></s>.";
    let mut texts = [prose, "a", " ", "123", "猫"]
        .map(|unit| unit.repeat(5 * CHUNK_BYTES / 4 / unit.len()) + " at")
        .to_vec();
    texts.push(format!("a cat{}{}", "\n".repeat(CHUNK_BYTES), texts[0]));
    let mut tokenizers = [
        "encoders/bert",
        "encoders/roberta",
        "encoders/xlm-roberta",
        "generation/chat",
    ]
    .map(miniature)
    .to_vec();
    tokenizers.extend([UNSPLIT.into(), DIGITS.into()]);
    for (kind, json) in tokenizers.iter().enumerate() {
        let (ours, theirs) = both(json, usize::MAX);
        for (index, text) in texts.iter().enumerate() {
            let whole = theirs.encode_fast(&**text, true).unwrap();
            assert!(
                ours.encode(text, None).unwrap().ids == whole.get_ids(),
                "tokenizer {kind}, text {index}"
            );
        }
    }
}

#[test]
fn texts_and_pairs_are_cut_as_the_library_cuts_them() {
    for name in ["encoders/bert", "encoders/xlm-roberta"] {
        let json = miniature(name);
        let (_, unlimited) = both(&json, usize::MAX);
        let texts =
            [0, 1, 3, 4, 5, 8, 9, 10, 40, 41].map(|words| "a ".repeat(words).trim().to_owned());
        for max_length in [11, 12] {
            let (ours, theirs) = both(&json, max_length);
            for first in &texts {
                for second in texts.iter().map(|text| Some(&**text)).chain([None]) {
                    // The library's `encode` may stop before it knows which text is the longer.
                    let whole = |text: &str| unlimited.encode_fast(text, false).unwrap();
                    let framed = |tokenizer: &tokenizers::Tokenizer| {
                        tokenizer
                            .post_process(whole(first), second.map(whole), true)
                            .unwrap()
                    };
                    let found = ours.encode(first, second).unwrap();
                    let expected = framed(&theirs);
                    assert_eq!(
                        (&*found.ids, &*found.types),
                        (expected.get_ids(), expected.get_type_ids())
                    );
                    assert_eq!(found.is_truncated, framed(&unlimited).len() > max_length);
                }
            }
        }
    }
}

#[test]
fn a_long_stretch_without_tokens_is_passed() {
    let (ours, _) = both(&miniature("encoders/bert"), 8);
    let gap = " ".repeat(2 * CHUNK_BYTES);
    for end in ["cat", "cat on a mat in the sun"] {
        let found = ours.encode(&format!("the{gap}{end}{gap}"), None).unwrap();
        let expected = ours.encode(&format!("the {end}"), None).unwrap();
        assert_eq!(
            (found.ids, found.is_truncated),
            (expected.ids, end != "cat")
        );
    }
}
