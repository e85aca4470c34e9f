//! A model's companion files, which say how it reads texts or images and what its outputs mean.
//!
//! Online, all of them are fetched. Offline, the cache has to know of each *decisive* file whether
//! it exists. The other files are rare, or repeat a decisive one, and other programs that fill the
//! cache do not ask for them. Such a file counts as absent unless the cache knows that it exists.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;

use crate::file_names::{
    ADDED_TOKENS, CHAT_TEMPLATE, COMPANIONS, CONFIG, GENERATION_CONFIG, MODULES,
    PREPROCESSOR_CONFIG, SENTENCE_MODULE_CONFIGS, SENTENCE_TRANSFORMERS_CONFIG, TOKENIZER,
    TOKENIZER_CONFIG, WEIGHTS, WORD_PIECES,
};
use crate::hub::Kind;
use crate::hub::error::Problem;
use crate::hub::snapshot::{Presence, Snapshot};
use crate::model_name;

/// The current name of the config of a sentence-transformers model's first module.
const SENTENCE_CONFIG: &str = SENTENCE_MODULE_CONFIGS[0];

const DECISIVE_FOR_LANGUAGE: [&str; 4] = [
    TOKENIZER,
    TOKENIZER_CONFIG,
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
];
const DECISIVE_FOR_ENCODERS: [&str; 3] = [MODULES, CONFIG, SENTENCE_TRANSFORMERS_CONFIG];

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
    /// For each name, the path of the nearest file that is not known to be absent.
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
        companions.find(snapshot, PREPROCESSOR_CONFIG)?;
        companions.find(snapshot, TOKENIZER)?;
        if !companions.has(TOKENIZER) {
            companions.find(snapshot, WORD_PIECES)?;
        }
        if model.ends_with(".onnx") && !companions.has_preprocessing() {
            return Ok(companions);
        }
        companions.find(snapshot, MODULES)?;
        companions.find(snapshot, SENTENCE_CONFIG)?;
        let needs_older_name = companions.has(MODULES) && !companions.has(SENTENCE_CONFIG);
        for name in COMPANIONS {
            let is_older_name = SENTENCE_MODULE_CONFIGS.contains(&name);
            if name != WORD_PIECES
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
        // A damaged list, or a module that lacks a file, passes here: importing the model gives the
        // better error.
        let text = fs::read(snapshot.path(list)).unwrap_or_default();
        let modules: Vec<Module> = serde_json::from_slice(&text).unwrap_or_default();
        for Module { path, class } in modules
            .into_iter()
            .filter(|module| model_name::stays_inside(&module.path))
        {
            let names: &[_] = match class.rsplit('.').next() {
                Some("Pooling") => &[CONFIG],
                Some("Dense") => &[CONFIG, WEIGHTS],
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
        if !self.has_preprocessing() {
            return vec![TOKENIZER, WORD_PIECES, PREPROCESSOR_CONFIG];
        }
        let mut names = Vec::from(DECISIVE_FOR_ENCODERS);
        if self.has(MODULES) {
            names.push(SENTENCE_CONFIG);
        }
        if self.has(TOKENIZER) || self.has(WORD_PIECES) {
            names.extend([TOKENIZER, TOKENIZER_CONFIG]);
        }
        if self.has(WORD_PIECES) {
            names.push(ADDED_TOKENS);
        }
        names
    }

    fn has_preprocessing(&self) -> bool {
        [TOKENIZER, WORD_PIECES, PREPROCESSOR_CONFIG]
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
