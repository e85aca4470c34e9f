//! The environment variables that `huggingface_hub` reads, with its meanings and defaults.

use std::path::PathBuf;
use std::{env, fs};

use crate::error::Problem;

pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self, Problem> {
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        // Where `hf auth login` leaves it.
        let saved_token = || fs::read_to_string(home.as_ref()?.join("token")).ok();
        let is_on = |value: String| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true");
        Ok(Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(saved_token).map(|token| token.trim().into()),
            cache: folder("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))).ok_or(Problem::NoHome)?,
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
        })
    }
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn folder(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
