//! The files of a repository at one commit: which exist, and bringing them into the cache.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::hub::cache::{CommitCache, Mark};
use crate::hub::client::{Answer, Client, RemoteFile};
use crate::hub::download::download;
use crate::hub::error::Problem;
use crate::hub::sleep;

/// Whether a commit has a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Present,
    Absent,
    /// The cache does not say, and the hub cannot be asked.
    Unknown,
}

pub struct Snapshot<'a> {
    cache: CommitCache<'a>,
    /// Absent if only the cache is used.
    client: Option<&'a Client<'a>>,
    /// What has been found out in this run.
    marks: BTreeMap<String, Mark>,
    /// The metadata of the files that the hub has described in this run.
    described: BTreeMap<String, RemoteFile>,
}

impl<'a> Snapshot<'a> {
    pub fn new(cache: CommitCache<'a>, client: Option<&'a Client<'a>>) -> Self {
        Self {
            cache,
            client,
            marks: BTreeMap::new(),
            described: BTreeMap::new(),
        }
    }

    pub fn commit(&self) -> &str {
        &self.cache.commit
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.cache.path(file)
    }

    pub fn is_online(&self) -> bool {
        self.client.is_some()
    }

    /// From now on it uses only the cache, and what the hub has said so far.
    pub fn go_offline(&mut self) {
        self.client = None;
    }

    /// Finds out whether `file` exists, without downloading it.
    pub fn probe(&mut self, file: &str) -> Result<Presence, Problem> {
        let mark = match (self.marks.get(file).copied(), self.client) {
            (Some(mark), _) => Some(mark),
            (None, None) => self.cache.mark(file),
            (None, Some(client)) => match self.cache.mark(file) {
                stored @ (None | Some(Mark::NoExist | Mark::Unconfirmed)) => {
                    Some(self.ask(client, file, stored)?)
                }
                stored => stored,
            },
        };
        let Some(mark) = mark else {
            return Ok(Presence::Unknown);
        };
        self.marks.insert(file.into(), mark);
        Ok(if mark == Mark::Exists {
            Presence::Present
        } else {
            Presence::Absent
        })
    }

    /// Finds out whether `file` exists, and downloads it into the cache if it does.
    pub fn fetch(&mut self, file: &str) -> Result<Presence, Problem> {
        let presence = self.probe(file)?;
        if presence != Presence::Present {
            return Ok(presence);
        }
        let is_cached = self.path(file).is_file();
        let Some(client) = self.client else {
            return if is_cached {
                Ok(presence)
            } else {
                Err(Problem::NotCached(file.into()))
            };
        };
        if !is_cached
            && !self.described.contains_key(file)
            && self.ask(client, file, Some(Mark::Exists))? != Mark::Exists
        {
            return Err(Problem::Withheld(file.into()));
        }
        if let Some(remote) = self.described.get(file) {
            self.cache.add(remote, client.cancelled, |partial| {
                download(client, remote, partial)
            })?;
        }
        Ok(presence)
    }

    /// Downloads `file` into the cache, and fails if it does not exist.
    pub fn require(&mut self, file: &str) -> Result<(), Problem> {
        match self.fetch(file)? {
            Presence::Present => Ok(()),
            Presence::Absent => Err(Problem::NoFile {
                file: file.into(),
                revision: self.commit().into(),
            }),
            Presence::Unknown => Err(Problem::NotCached(file.into())),
        }
    }

    /// The error for a `file` whose presence matters and is unknown. `model` is the path that would
    /// serve without it.
    pub fn undecided(&self, file: &str, model: &str) -> Problem {
        Problem::Undecided {
            file: file.into(),
            folder: self.path(model),
        }
    }

    /// Records an answer about this commit. A bare 404 is no evidence, and gives `None`.
    pub fn learn(&mut self, file: &str, answer: Answer) -> Option<Mark> {
        let mark = match answer {
            Answer::Found(remote) => {
                self.described.insert(file.into(), remote);
                Mark::Exists
            }
            Answer::NoEntry { .. } => Mark::Denied,
            Answer::NotFound => return None,
        };
        self.marks.insert(file.into(), mark);
        Some(mark)
    }

    /// Stores what has been found out, for use without the hub.
    pub fn save_marks(&self) {
        for (file, &mark) in &self.marks {
            self.cache.set_mark(file, mark);
        }
    }

    /// Whether the server still has a file that is known to exist. A broken gateway answers 404 for
    /// that too.
    fn is_serving(&self, client: &Client) -> Result<bool, Problem> {
        let Some((file, _)) = self.marks.iter().find(|(_, mark)| **mark == Mark::Exists) else {
            return Ok(true);
        };
        Ok(matches!(
            client.head(self.commit(), file)?,
            Answer::Found(_)
        ))
    }

    /// Asks the hub whether `file` exists. `stored` is what the cache knows already.
    fn ask(&mut self, client: &Client, file: &str, stored: Option<Mark>) -> Result<Mark, Problem> {
        if client
            .known_listing()
            .is_some_and(|files| !files.contains(file))
        {
            return Ok(Mark::Unlisted);
        }
        let mut retries = client.retries();
        let mut is_second_404 = stored == Some(Mark::Unconfirmed);
        loop {
            let answer = client.head(self.commit(), file)?;
            if let Some(mark) = self.learn(file, answer) {
                return Ok(mark);
            }
            // A bare 404 may be transient. It is believed only if it comes twice, from a working
            // server that has neither listings nor error codes.
            let is_doubtful = match client.listing(self.commit())? {
                Some(files) if !files.contains(file) => return Ok(Mark::Unlisted),
                Some(_) => true,
                None => {
                    client.sends_error_codes()
                        || stored == Some(Mark::Exists)
                        || !self.is_serving(client)?
                }
            };
            if is_doubtful {
                let delay = retries
                    .next_delay(None)
                    .ok_or_else(|| Problem::Withheld(file.into()))?;
                sleep(delay, client.cancelled)?;
            } else if is_second_404 {
                return Ok(Mark::Unconfirmed);
            }
            is_second_404 = true;
        }
    }
}
