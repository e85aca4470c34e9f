//! The files that say how a model reads texts or images, and what its outputs mean.

use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use crate::error::Problem;
use crate::{checkpoint, id};

const SETTINGS: [&str; 3] = [checkpoint::CONFIG, "config_sentence_transformers.json", "tokenizer_config.json"];

/// An entry of sentence-transformers' `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// Brings those that exist. `fetch` gives the path of a file if there is one.
pub fn fetch(fetch: impl Fn(&str) -> Result<Option<PathBuf>, Problem>) -> Result<(), Problem> {
    let exists = |name| Ok::<_, Problem>(fetch(name)?.is_some());
    let reads_images = exists("preprocessor_config.json")?;
    let has_tokenizer = exists("tokenizer.json")?;
    let has_vocabulary = !has_tokenizer && exists("vocab.txt")?;
    if !reads_images && !has_tokenizer && !has_vocabulary {
        return Ok(());
    }
    for name in SETTINGS.into_iter().chain(has_vocabulary.then_some("added_tokens.json")) {
        fetch(name)?;
    }
    let Some(list) = fetch("modules.json")? else { return Ok(()) };
    fetch("sentence_bert_config.json")?;
    // Compiling a model with a damaged list says better what is wrong with it.
    let modules: Vec<Module> =
        fs::read(list).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
    for Module { path, class } in modules.into_iter().filter(|module| id::stays_inside(&module.path)) {
        let names: &[_] = match class.rsplit('.').next() {
            Some("Pooling") => &[checkpoint::CONFIG],
            Some("Dense") => &[checkpoint::CONFIG, checkpoint::WEIGHTS[0]],
            _ => &[],
        };
        names.iter().try_for_each(|name| fetch(&format!("{path}/{name}")).map(drop))?;
    }
    Ok(())
}
