//! The files that say how a model reads texts or images, and what its outputs mean.
//!
//! With the hub, all of them are fetched. Without it, the
//! cache has to know of each *decisive* one whether it exists. The others are rare, or repeat a
//! decisive one, and other programs that fill the cache do not ask for them. Such a file counts as
//! absent unless the cache knows that it exists.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;

use crate::file_names::COMPANIONS;
use crate::hub::checkpoint::{CONFIG, GENERATION, WEIGHTS};
use crate::hub::error::Problem;
use crate::hub::snapshot::{Presence, Snapshot};
use crate::hub::{Kind, id};

pub const TOKENIZER: &str = "tokenizer.json";
pub const VOCABULARY: &str = "vocab.txt";
pub const PREPROCESSOR: &str = "preprocessor_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const MODULES: &str = "modules.json";
const SENTENCE_CONFIG: &str = "sentence_bert_config.json";

const DECISIVE_FOR_LANGUAGE: [&str; 4] = [
    TOKENIZER,
    TOKENIZER_CONFIG,
    GENERATION,
    "chat_template.jinja",
];
const DECISIVE_FOR_ENCODERS: [&str; 3] = [MODULES, CONFIG, "config_sentence_transformers.json"];

/// An entry of sentence-transformers' `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// What is known of a model's companions.
pub struct Companions<'a> {
    /// The model's own file or folder.
    model: &'a str,
    /// Where they may lie, the nearest first. Each is empty or ends in a slash.
    folders: &'a [&'a str],
    /// By name: the path of the nearest that is not absent.
    found: BTreeMap<&'a str, (String, Presence)>,
}

impl<'a> Companions<'a> {
    /// Fetches the companions that exist and have an effect.
    pub fn fetch(
        snapshot: &mut Snapshot,
        model: &'a str,
        folders: &'a [&'a str],
    ) -> Result<Self, Problem> {
        let mut companions = Self {
            model,
            folders,
            found: BTreeMap::new(),
        };
        companions.find(snapshot, PREPROCESSOR)?;
        companions.find(snapshot, TOKENIZER)?;
        if !companions.has(TOKENIZER) {
            companions.find(snapshot, VOCABULARY)?;
        }
        if model.ends_with(".onnx") && !companions.reads_inputs() {
            return Ok(companions);
        }
        companions.find(snapshot, MODULES)?;
        companions.find(snapshot, SENTENCE_CONFIG)?;
        let needs_older_name = companions.has(MODULES) && !companions.has(SENTENCE_CONFIG);
        for name in COMPANIONS {
            let is_older_name = name.starts_with("sentence_");
            if name != VOCABULARY
                && name != TOKENIZER_CONFIG
                && (needs_older_name || !is_older_name)
            {
                companions.find(snapshot, name)?;
            }
        }
        // A decisive file comes last, so that a fetch that broke off leaves nothing that looks
        // whole.
        companions.find(snapshot, TOKENIZER_CONFIG)?;
        Ok(companions)
    }

    /// Fails if the presence of a decisive file is unknown. Fetches the modules of an encoder.
    pub fn complete(&self, snapshot: &mut Snapshot, kind: Kind) -> Result<(), Problem> {
        for name in self.decisive(kind) {
            if let Some((path, Presence::Unknown)) = self.found.get(name) {
                return Err(snapshot.undecided(path, self.model));
            }
        }
        let Some((list, Presence::Present)) =
            self.found.get(MODULES).filter(|_| kind == Kind::Encoder)
        else {
            return Ok(());
        };
        // Compiling a model with a damaged list, or with a module that lacks a file, says better
        // what is wrong.
        let text = fs::read(snapshot.path(list)).unwrap_or_default();
        let modules: Vec<Module> = serde_json::from_slice(&text).unwrap_or_default();
        for Module { path, class } in modules
            .into_iter()
            .filter(|module| id::stays_inside(&module.path))
        {
            let names: &[_] = match class.rsplit('.').next() {
                Some("Pooling") => &[CONFIG],
                Some("Dense") => &[CONFIG, WEIGHTS[0]],
                _ => &[],
            };
            for name in names {
                let file = format!("{}{path}/{name}", list.trim_end_matches(MODULES));
                if snapshot.fetch(&file)? == Presence::Unknown {
                    return Err(Problem::NotCached(file));
                }
            }
        }
        Ok(())
    }

    fn decisive(&self, kind: Kind) -> Vec<&'static str> {
        if kind == Kind::Language {
            return DECISIVE_FOR_LANGUAGE.into();
        }
        // Without a tokenizer or a preprocessor, no other file is read.
        if !self.reads_inputs() {
            return vec![TOKENIZER, VOCABULARY, PREPROCESSOR];
        }
        let mut names = Vec::from(DECISIVE_FOR_ENCODERS);
        if self.has(MODULES) {
            names.push(SENTENCE_CONFIG);
        }
        if self.has(TOKENIZER) || self.has(VOCABULARY) {
            names.extend([TOKENIZER, TOKENIZER_CONFIG]);
        }
        if self.has(VOCABULARY) {
            names.push("added_tokens.json");
        }
        names
    }

    fn reads_inputs(&self) -> bool {
        [TOKENIZER, VOCABULARY, PREPROCESSOR]
            .iter()
            .any(|name| self.has(name))
    }

    fn has(&self, name: &str) -> bool {
        matches!(self.found.get(name), Some((_, Presence::Present)))
    }

    fn find(&mut self, snapshot: &mut Snapshot, name: &'a str) -> Result<(), Problem> {
        for folder in self.folders {
            let path = format!("{folder}{name}");
            let presence = snapshot.fetch(&path)?;
            if presence != Presence::Absent {
                self.found.entry(name).or_insert((path, presence));
            }
            if presence == Presence::Present {
                break;
            }
        }
        Ok(())
    }
}
