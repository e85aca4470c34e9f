//! Finds the texts or images of a data set, with their labels.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use schwann_architectures::training::Subject;
use schwann_data::documents::{self, DocumentReader, Format, Source};
use schwann_train::finetune::{Content, Item};

use super::splits::{self, Member, Split};

use crate::{table, terminal};

const IMAGE_LAYOUT: &str =
    "this model learns from a folder that has a folder of images for each label";

/// A file or a folder of data, which has not been read yet.
pub struct DataSet<'a> {
    path: &'a Path,
    subject: Subject,
    hints: &'a DocumentReader,
    /// The files of a folder that the model can read.
    members: Vec<Member>,
}

/// What was read.
#[derive(Default)]
pub struct Items {
    pub items: Vec<Item>,
    /// What is wrong with each file or row that gives no item.
    pub problems: Vec<String>,
}

impl<'a> DataSet<'a> {
    pub fn open(
        path: &'a Path,
        subject: Subject,
        hints: &'a DocumentReader,
        has_splits: bool,
    ) -> Result<Self> {
        let assign = |files, has_classes| {
            if has_splits {
                splits::assign(path, files, has_classes)
            } else {
                Ok(splits::unsplit(path, files))
            }
        };
        ensure!(
            path.exists(),
            "there is no file or folder `{}`",
            path.display()
        );
        let members = if subject == Subject::Images {
            ensure!(
                path.is_dir(),
                "`{}` is a file; {IMAGE_LAYOUT}",
                path.display()
            );
            let mut files = documents::files(path).collect::<Result<Vec<_>, _>>()?;
            files.retain(|file| documents::is_image(file));
            ensure!(
                !files.is_empty(),
                "`{}` holds no images; {IMAGE_LAYOUT}",
                path.display()
            );
            assign(files, true)?
        } else if path.is_dir() {
            // The reader names what cannot be opened.
            let files = documents::files(path)
                .flatten()
                .filter(|file| documents::is_text(file));
            assign(files.collect(), false)?
        } else {
            Vec::new()
        };
        Ok(Self {
            path,
            subject,
            hints,
            members,
        })
    }

    pub fn has(&self, split: Split) -> bool {
        self.members
            .iter()
            .any(|member| member.split == Some(split))
    }

    /// Reads its split for training, or all that is in no split.
    pub fn training(&self) -> Result<Items> {
        let is_wanted = |split| matches!(split, None | Some(Split::Train));
        ensure!(
            self.members.is_empty() || self.members.iter().any(|member| is_wanted(member.split)),
            "`{}` has only splits for validation or testing, and no `train`",
            self.path.display()
        );
        Ok(self.read(is_wanted))
    }

    /// Reads its split for validation, or all of it if it has none for training either.
    pub fn validation(&self) -> Result<Items> {
        if self.has(Split::Validation) {
            return Ok(self.read(|split| split == Some(Split::Validation)));
        }
        ensure!(
            !self.has(Split::Train),
            "`{}` has splits, but none for validation; give `--validation` the one to measure on",
            self.path.display()
        );
        Ok(self.read(|_| true))
    }

    /// Tells what becomes of the files in `split`, if there are any.
    pub fn remark(&self, split: Split, fate: &str) {
        let mut members = self
            .members
            .iter()
            .filter(|member| member.split == Some(split));
        if let Some(first) = members.next() {
            let more = match members.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            terminal::note(&format!("note: {fate}: `{}`{more}", first.path.display()));
        }
    }

    fn read(&self, is_wanted: impl Fn(Option<Split>) -> bool) -> Items {
        let members = self.members.iter().filter(|member| is_wanted(member.split));
        if self.subject == Subject::Images {
            images(members)
        } else {
            self.texts(members.map(|member| member.path.clone()))
        }
    }

    fn texts(&self, files: impl Iterator<Item = PathBuf>) -> Items {
        // A language model learns where lines end too.
        let plain = (self.subject == Subject::Language && self.hints.options.column.is_none())
            .then_some(Format::Document);
        let reader = DocumentReader {
            fallback_format: plain,
            selection: Some(Arc::new(files.collect())),
            ..self.hints.clone()
        };
        let mut found = Items::default();
        for document in reader.read(vec![Source::Path(self.path.into())]) {
            let origin = document.origin.to_string();
            match document.content {
                Ok(documents::Content::Text(text))
                    if document.label.is_some() == (self.subject == Subject::Texts) =>
                {
                    found.items.push(Item {
                        origin,
                        content: Content::Text(text),
                        label: document.label,
                    });
                }
                Ok(_) => found.problems.push(format!(
                    "{origin}: it has no label; give a CSV or JSON Lines file"
                )),
                Err(error) => found.problems.push(format!("{origin}: {error:#}")),
            }
        }
        found
    }
}

fn images<'a>(members: impl Iterator<Item = &'a Member>) -> Items {
    let mut found = Items::default();
    for Member { path, class, .. } in members {
        let origin = path.display().to_string();
        match class {
            Some(_) => found.items.push(Item {
                origin,
                content: Content::Image(path.clone()),
                label: class.clone(),
            }),
            None => found
                .problems
                .push(format!("{origin}: it has no label; {IMAGE_LAYOUT}")),
        }
    }
    found
}

/// Names the `problems`, and fails unless it `skips` them.
pub fn report(problems: &[String], skips: bool) -> Result<()> {
    const MAX_SHOWN: usize = 20;
    let kind = if skips { "warning" } else { "error" };
    terminal::notes(
        &problems
            .iter()
            .take(MAX_SHOWN)
            .map(|problem| format!("{kind}: {problem}"))
            .collect::<Vec<_>>(),
    );
    let count = table::count(problems.len(), "input");
    match (problems.is_empty(), skips) {
        (true, _) => {}
        (false, true) => terminal::note(&format!("warning: leaving out {count}")),
        (false, false) => bail!("{count} cannot be used; mend the data, or give `--skip-bad`"),
    }
    Ok(())
}
