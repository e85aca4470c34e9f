//! Finds the texts or images of a data set, with their labels.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use schwann_finetune::{Content, Item};
use schwann_models::training::Subject;

use crate::documents::{self, Format, Hints, Reader, Source};
use crate::{table, terminal};

/// The items at `path`, and what is wrong with each file or row that gives none.
pub fn read(path: &Path, subject: Subject, hints: &Hints) -> Result<(Vec<Item>, Vec<String>)> {
    ensure!(path.exists(), "there is no file or folder `{}`", path.display());
    let found: Vec<Result<Item, String>> =
        if subject == Subject::Images { images(path)? } else { texts(path, subject, hints) };
    let (mut items, mut problems) = (Vec::new(), Vec::new());
    found
        .into_iter()
        .for_each(|outcome| outcome.map_or_else(|problem| problems.push(problem), |item| items.push(item)));
    Ok((items, problems))
}

fn images(folder: &Path) -> Result<Vec<Result<Item, String>>> {
    let layout = "this model learns from a folder that has a folder of images for each label";
    ensure!(folder.is_dir(), "`{}` is a file; {layout}", folder.display());
    let mut found = Vec::new();
    for file in documents::files(folder) {
        let file = file?;
        let (origin, inside) = (file.display().to_string(), file.strip_prefix(folder)?);
        if documents::is_image(&file) {
            let label = inside.parent().and_then(|above| above.iter().next()).map(|name| name.to_string_lossy().into());
            found.push(match label {
                Some(_) => Ok(Item { origin, content: Content::Image(file), label }),
                None => Err(format!("{origin}: it has no label; {layout}")),
            });
        }
    }
    ensure!(!found.is_empty(), "`{}` holds no images; {layout}", folder.display());
    Ok(found)
}

fn texts(path: &Path, subject: Subject, hints: &Hints) -> Vec<Result<Item, String>> {
    // A language model learns where lines end too.
    let plain = (subject == Subject::Language && hints.column.is_none()).then_some(Format::Document);
    let documents = Reader { plain, ..Reader::new(hints.clone(), false) }.read(vec![Source::Path(path.into())]);
    let item = |document: documents::Document| {
        let (origin, label) = (document.origin.to_string(), document.label);
        match document.content {
            Ok(documents::Content::Text(text)) if label.is_some() == (subject == Subject::Texts) => {
                Ok(Item { origin, content: Content::Text(text), label })
            }
            Ok(_) => Err(format!("{origin}: it has no label; give a CSV or JSON Lines file")),
            Err(error) => Err(format!("{origin}: {error:#}")),
        }
    };
    documents.map(item).collect()
}

/// Names the `problems`, and fails unless it `skips` them.
pub fn report(problems: &[String], skips: bool) -> Result<()> {
    const MAX_SHOWN: usize = 20;
    let kind = if skips { "warning" } else { "error" };
    terminal::notes(&problems.iter().take(MAX_SHOWN).map(|problem| format!("{kind}: {problem}")).collect::<Vec<_>>());
    let count = table::count(problems.len(), "input");
    match (problems.is_empty(), skips) {
        (true, _) => {}
        (false, true) => terminal::note(&format!("warning: leaving out {count}")),
        (false, false) => bail!("{count} cannot be used; mend the data, or give `--skip-bad`"),
    }
    Ok(())
}
