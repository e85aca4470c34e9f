//! Every family gives the logits of transformers, however its tokens are fed.

use schwann_ir::{DType, Module};

use crate::driver::{Chunk, Driver, prefill};
use crate::fixtures::{floats, ids, path, relative_error};

/// Prefills the first `skipped` tokens without logits, and decodes the rest. Another sequence is
/// prefilled in the batch of the first decode.
fn decode(module: &Module, skipped: usize) -> Vec<f64> {
    let tokens = &ids("tokens");
    let source = &ids("source");
    let mut driver = Driver::new(module, 2);
    let own = |new| Chunk {
        sequence: 0,
        tokens,
        source,
        new,
    };
    let other = |new| Chunk {
        sequence: 1,
        tokens: source,
        source: &tokens[..5],
        new,
    };
    assert!(driver.run(&[own(0..skipped)], 0..0).is_empty());
    let mut logits = driver.run(&[other(0..20), own(skipped..skipped + 1)], 20..21);
    logits.extend((skipped + 1..tokens.len()).flat_map(|at| driver.run(&[own(at..at + 1)], 0..1)));
    logits
}

fn check(checkpoint: &str, expected: &str) {
    const SKIPPED: usize = 13;
    let (module, model_config) =
        schwann_architectures::import(&path(checkpoint), Some(DType::F32)).unwrap();
    module.graph.verify().unwrap();
    let expected = floats(expected);
    let errors = [
        relative_error(&prefill(&module), &expected),
        relative_error(
            &decode(&module, SKIPPED),
            &expected[SKIPPED * model_config.vocab_size..],
        ),
    ];
    assert!(errors.iter().all(|&error| error < 1e-5), "{errors:?}");
}

macro_rules! folders {
    ($($test:ident $name:literal),*) => {$(
        #[test]
        fn $test() {
            check($name, concat!($name, "/logits.npy"));
        }
    )*};
}

folders! {
    llama2 "llama2", llama3 "llama3", mistral "mistral", qwen2 "qwen2", qwen3 "qwen3", qwen3_sliding "qwen3-sliding",
    gpt2 "gpt2", gptj "gptj", neox "neox", neox_serial "neox-serial", opt "opt", opt_post_norm "opt-post-norm",
    bloom "bloom", t5 "t5", flan_t5 "flan-t5"
}

#[test]
fn gguf() {
    for name in ["llama2", "llama3", "mistral", "qwen3"] {
        check(&format!("gguf/{name}.gguf"), &format!("gguf/{name}.npy"));
    }
}

#[test]
fn gguf_in_parts() {
    check("gguf/qwen2-00001-of-00002.gguf", "gguf/qwen2.npy");
}

#[test]
fn a_bf16_cache_costs_little() {
    let (module, _) = schwann_architectures::import(&path("llama3"), Some(DType::BF16)).unwrap();
    let error = relative_error(&prefill(&module), &floats("llama3/logits.npy"));
    assert!((1e-4..2e-2).contains(&error), "{error}");
}
