//! Decides which commit a model comes from: the one that the hub names now, or else the cached one.

use std::path::PathBuf;

use crate::file_names::CONFIG;
use crate::hub::cache::Cache;
use crate::hub::client::{Answer, Client};
use crate::hub::error::Problem;
use crate::hub::model::{Model, Query};
use crate::hub::settings::Settings;
use crate::hub::snapshot::Snapshot;
use crate::hub::{Cancelled, Wanted, warn};
use crate::model_name::is_commit;

/// The path of the whole model in the cache.
pub fn fetch(query: &Query, cancelled: Cancelled) -> Result<PathBuf, Problem> {
    let settings = Settings::from_environment()?;
    let cache = Cache::new(&settings, query.id);
    let revision = query.id.revision;
    let cached_commit = cache.commit_of(revision);
    let cached = match cached_commit.clone() {
        Some(commit) => query.fetch(&mut Snapshot::new(cache.at(commit), None)),
        None => Err(Problem::NotCached(query.files().join("` or `"))),
    };
    if let Some(variable) = settings.offline {
        return match cached {
            Ok(model) => Ok(model.path),
            Err(miss) if miss.is_cache_miss() => Err(Problem::Offline {
                miss: miss.into(),
                variable,
            }),
            Err(problem) => Err(problem),
        };
    }
    let has_snapshot = cached_commit
        .as_ref()
        .is_some_and(|commit| cache.at(commit.clone()).path("").is_dir());
    let fall_back = |problem: Problem, cached: Result<Model, Problem>| match cached {
        Ok(model) => Ok(model.path),
        Err(miss) if miss.is_cache_miss() && has_snapshot => Err(Problem::NoFallback {
            problem: problem.into(),
            miss: miss.into(),
        }),
        Err(_) => Err(problem),
    };

    let client = Client::new(&settings, query.id, cancelled)?;
    client.has_fallback.set(cached.is_ok());
    let mut snapshot = match current_snapshot(query, &client, &cache, cached.as_ref().ok()) {
        Ok(Some(snapshot)) => snapshot,
        // A broken gateway answers 404 to everything too.
        Ok(None) => {
            return cached
                .map(|model| model.path)
                .map_err(|_| query.not_found());
        }
        Err(problem) if problem.is_outage() => return fall_back(problem, cached),
        Err(problem) => return Err(problem),
    };
    let has_moved = cached_commit.as_deref() != Some(snapshot.commit());
    client.has_fallback.set(cached.is_ok() && !has_moved);

    match query.fetch(&mut snapshot) {
        Ok(model) => {
            snapshot.save_marks();
            // Last, so that the revision never leads away from a whole model to a part of one.
            if cached_commit.is_none()
                || !matches!(query.wanted, Wanted::Config | Wanted::Preprocessor)
            {
                cache.set_revision(revision, snapshot.commit())?;
            }
            Ok(model.path)
        }
        Err(problem) if !problem.is_outage() || cached.is_err() => Err(problem),
        Err(problem) if has_moved => {
            warn(&format!(
                "using the cached {}, since its newer commit failed: {problem}",
                query.id.repository()
            ));
            fall_back(problem, cached)
        }
        Err(problem) => {
            // The hub may just have told of a file that the cached model lacks.
            snapshot.save_marks();
            snapshot.go_offline();
            fall_back(problem, query.fetch(&mut snapshot))
        }
    }
}

/// The commit that the revision names now, which any answer about a file tells. None if there are
/// only bare 404s.
fn current_snapshot<'a>(
    query: &Query,
    client: &'a Client<'a>,
    cache: &'a Cache,
    cached: Option<&Model>,
) -> Result<Option<Snapshot<'a>>, Problem> {
    let revision = query.id.revision;
    if is_commit(revision) {
        return Ok(Some(Snapshot::new(cache.at(revision.into()), Some(client))));
    }
    // The cached file comes first, so that its size is checked with the same request.
    let mut files: Vec<&str> = cached.iter().map(|model| model.file.as_str()).collect();
    files.extend(query.files());
    files.push(CONFIG);
    // Twice, since one bare 404 may be a transient error.
    for file in files.repeat(2) {
        let answer = client.head(revision, file)?;
        let commit = match &answer {
            Answer::Found(remote) => remote.commit.clone(),
            Answer::NoEntry { commit } => commit.clone(),
            Answer::NotFound => continue,
        };
        let mut snapshot = Snapshot::new(cache.at(commit), Some(client));
        snapshot.learn(file, answer);
        return Ok(Some(snapshot));
    }
    Ok(None)
}
