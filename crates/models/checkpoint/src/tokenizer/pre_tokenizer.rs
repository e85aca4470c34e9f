//! The pre-tokenizers of byte-level vocabularies, which split a text into words. A GGUF file only
//! names its pre-tokenizer.

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum PreTokenizer {
    Gpt2,
    Llama3,
    Qwen2,
    SmolLm,
    Tekken,
}

/// The values of GGUF's `tokenizer.ggml.pre`.
pub const PRE_TOKENIZERS: [(&str, PreTokenizer); 8] = [
    ("deepseek-r1-qwen", PreTokenizer::Qwen2),
    ("gpt-2", PreTokenizer::Gpt2),
    ("llama-bpe", PreTokenizer::Llama3),
    ("llama-v3", PreTokenizer::Llama3),
    ("llama3", PreTokenizer::Llama3),
    ("qwen2", PreTokenizer::Qwen2),
    ("smollm", PreTokenizer::SmolLm),
    ("tekken", PreTokenizer::Tekken),
];

impl PreTokenizer {
    /// The pre-tokenizers of a `tokenizer.json`.
    pub fn steps(self) -> Vec<Value> {
        const WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
        let split = |kinds: [&str; 3]| {
            let pattern = format!(r"{}|\s*[\r\n]+|\s+(?!\S)|\s+", kinds.join("|"));
            let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            vec![split, byte_level(false)]
        };
        match self {
            Self::Gpt2 => vec![byte_level(true)],
            Self::Llama3 => split([WORD, r"\p{N}{1,3}", SIGNS]),
            Self::Qwen2 => split([WORD, r"\p{N}", SIGNS]),
            Self::SmolLm => vec![
                json!({"type": "Digits", "individual_digits": true}),
                byte_level(true),
            ],
            Self::Tekken => {
                let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
                let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
                let lead = r"[^\r\n\p{L}\p{N}]?";
                let word = format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*");
                split([&word, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"])
            }
        }
    }
}

/// The step that maps between bytes and the characters that stand for them. If `splits` is set, it
/// also splits text as GPT-2 does.
pub fn byte_level(splits: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits})
}

/// The decoder of a SentencePiece vocabulary that falls back on bytes. It drops the space that was
/// added to a text.
pub fn sentence_piece_decoder(adds_space: bool) -> Value {
    let mut steps = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if adds_space {
        steps.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": steps})
}
