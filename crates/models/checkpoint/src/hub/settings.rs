//! The environment variables of `huggingface_hub` that bear on a download, with its meanings.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use crate::hub::error::Problem;

pub struct Settings {
    /// It may hold a password.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    /// The variable that forbids all requests, if one does.
    pub offline: Option<&'static str>,
    pub uses_symlinks: bool,
    pub etag_timeout: Option<Duration>,
    pub download_timeout: Option<Duration>,
}

impl Settings {
    pub fn from_environment() -> Result<Self, Problem> {
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let named_cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let offline_variable = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
            .into_iter()
            .find(|name| text(name).is_some());
        Ok(Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: token(home.as_deref()),
            cache: named_cache
                .or_else(|| Some(home?.join("hub")))
                .ok_or(Problem::NoHome)?,
            offline: offline_variable.filter(|name| is_on(name)),
            uses_symlinks: !is_on("HF_HUB_DISABLE_SYMLINKS"),
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        })
    }
}

fn token(home: Option<&Path>) -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    // Where `hf auth login` leaves it.
    let saved = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
    let token = match text("HF_PROFILE") {
        Some(profile) => profile_token(&saved?.with_file_name("stored_tokens"), &profile)?,
        None => {
            let named = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
            named.or_else(|| fs::read_to_string(saved?).ok())?
        }
    };
    Some(token.trim().to_string()).filter(|token| !token.is_empty())
}

/// The file has a section `[oauth-PROFILE]` for each profile, with a line `hf_token = TOKEN`.
fn profile_token(file: &Path, profile: &str) -> Option<String> {
    let stored = fs::read_to_string(file).ok()?;
    let heading = format!("[oauth-{profile}]");
    let section = stored
        .lines()
        .skip_while(|line| line.trim() != heading)
        .skip(1);
    let mut fields = section
        .take_while(|line| !line.starts_with('['))
        .filter_map(|line| line.split_once('='));
    fields
        .find(|(name, _)| name.trim() == "hf_token")
        .map(|(_, token)| token.into())
}

fn text(variable: &str) -> Option<String> {
    env::var(variable)
        .ok()
        .map(|value| value.trim().to_string())
        .filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| {
        matches!(
            value.to_ascii_lowercase().as_str(),
            "1" | "on" | "yes" | "true"
        )
    })
}

fn seconds(variable: &str) -> Option<Duration> {
    let seconds: u32 = text(variable)?.parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
