//! `--samples`: the arrays, images or texts that a model's error is measured on.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use schwann::{Input, Samples};

use crate::documents::{self, Hints, Reader, Source};
use crate::{npz, terminal};

/// Texts are held in memory, and each sample is run many times.
const MAX_TEXTS: usize = 1000;

/// The samples in a file, or in a folder: its `.npz` files, or else its images, or else its texts.
pub fn open_samples(path: &Path) -> Result<Samples> {
    open(path, &Hints::default(), None)
}

/// Each text is paired with `query`, if there is one.
pub fn open(path: &Path, hints: &Hints, query: Option<&str>) -> Result<Samples> {
    let files =
        list(path).with_context(|| format!("cannot read the samples in `{}`", path.display()))?;
    let select = |is_wanted: fn(&Path) -> bool| {
        files
            .iter()
            .filter(|file| is_wanted(file))
            .cloned()
            .collect()
    };
    let archives: Vec<_> = select(is_archive);
    let images: Vec<_> = select(documents::is_image);
    if archives.is_empty() && images.is_empty() || *hints != Hints::default() {
        return texts(path, hints, query);
    }
    let cannot_read = |file: &Path| format!("cannot read `{}`", file.display());
    Ok(if archives.is_empty() {
        Samples::of_inputs(images.len(), move |index| {
            fs::read(&images[index])
                .map(Input::image)
                .with_context(|| cannot_read(&images[index]))
        })
    } else {
        Samples::new(archives.len(), move |index| {
            let read = || npz::read(BufReader::new(File::open(&archives[index])?));
            read().with_context(|| cannot_read(&archives[index]))
        })
    })
}

fn list(path: &Path) -> Result<Vec<PathBuf>> {
    if path.metadata()?.is_dir() {
        Ok(documents::files(path).collect::<Result<_, _>>()?)
    } else {
        Ok(vec![path.into()])
    }
}

fn is_archive(file: &Path) -> bool {
    file.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
}

fn texts(path: &Path, hints: &Hints, query: Option<&str>) -> Result<Samples> {
    let mut inputs = Vec::new();
    let mut problems = Vec::new();
    for document in Reader::new(hints.clone(), false).read(vec![Source::Path(path.into())]) {
        if inputs.len() + problems.len() == MAX_TEXTS {
            terminal::note(&format!(
                "note: the samples are the first {MAX_TEXTS} texts of `{}`",
                path.display()
            ));
            break;
        }
        match document.content {
            Ok(content) => inputs.push(content.into_input(query)),
            Err(error) => problems.push(format!("{}: {error:#}", document.origin)),
        }
    }
    ensure!(
        !inputs.is_empty(),
        "`{}` holds no samples; give .npz files of inputs, images or texts ({})",
        path.display(),
        problems.first().map_or("it is empty", String::as_str)
    );
    for problem in problems.iter() {
        terminal::note(&format!("note: not among the samples: {problem}"));
    }
    Ok(Samples::of_inputs(inputs.len(), move |index| {
        anyhow::Ok(inputs[index].clone())
    }))
}
