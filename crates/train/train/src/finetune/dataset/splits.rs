//! Tells the splits of a data set from its classes, by the names of its folders.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::ensure;

/// The part of a data set that a file belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Split {
    Train,
    Validation,
    Test,
    /// What lies beside a `train` split, such as a README.
    Other,
}

/// A file of a data set.
pub(super) struct DataFile {
    pub path: PathBuf,
    /// `None` if the data set has no training split, and the file is in no other.
    pub split: Option<Split>,
    /// The outermost folder above the file that is not a split.
    pub class: Option<String>,
}

/// Finds the split and the class of each of `files`, which are below `root`. With `has_classes`, a
/// folder may be a class that is called `train`.
pub(super) fn assign(
    root: &Path,
    files: Vec<PathBuf>,
    has_classes: bool,
) -> Result<Vec<DataFile>, Error> {
    let folders: Vec<Vec<String>> = files.iter().map(|file| folders_above(root, file)).collect();
    let stems: Vec<String> = files
        .iter()
        .map(|file| {
            file.file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into()
        })
        .collect();
    // The name of an image says nothing of a split.
    let names = SplitNames::of(
        folders
            .iter()
            .flatten()
            .chain(stems.iter().filter(|_| !has_classes)),
    );
    let (depth, splits) = match level_of_splits(&folders, &names) {
        Some(found) => found,
        None if has_classes => (0, among_classes(root, &folders, &names)?),
        None => (0, among_texts(&files, &folders, &names)),
    };
    let has_train = splits.contains(&Some(Split::Train));
    let mut assigned = Vec::new();
    for ((path, folders), split) in files.into_iter().zip(folders).zip(splits) {
        let class = folders
            .into_iter()
            .nth(usize::from(split.is_some() && depth == 0));
        assigned.push(DataFile {
            path,
            split: split.or(has_train.then_some(Split::Other)),
            class,
        });
    }
    Ok(assigned)
}

/// Finds the class of each of `files`, and takes no folder for a split.
pub(super) fn unsplit(root: &Path, files: Vec<PathBuf>) -> Vec<DataFile> {
    let entry = |path: PathBuf| DataFile {
        class: folders_above(root, &path).into_iter().next(),
        split: None,
        path,
    };
    files.into_iter().map(entry).collect()
}

fn folders_above(root: &Path, file: &Path) -> Vec<String> {
    let folder = file.strip_prefix(root).ok().and_then(Path::parent);
    folder
        .into_iter()
        .flatten()
        .map(|name| name.to_string_lossy().into())
        .collect()
}

/// The depth at which every folder is a split, as in `train/cat` or `cat/train`, and the split of
/// each file.
fn level_of_splits(
    folders: &[Vec<String>],
    known: &SplitNames,
) -> Option<(usize, Vec<Option<Split>>)> {
    (0..folders.iter().map(Vec::len).min()?).find_map(|depth| {
        let splits: Vec<_> = folders
            .iter()
            .map(|names| known.split(&names[depth]))
            .collect();
        (!splits.contains(&None) && splits.contains(&Some(Split::Train))).then_some((depth, splits))
    })
}

/// The split of each image, where top folders may be classes or splits. A class holds its images
/// directly, and a split holds folders of images.
fn among_classes(
    root: &Path,
    folders: &[Vec<String>],
    known: &SplitNames,
) -> Result<Vec<Option<Split>>, Error> {
    // For each top folder, by how many its nested images outnumber its own.
    let mut nesting = BTreeMap::<&str, isize>::new();
    for names in folders.iter().filter(|names| !names.is_empty()) {
        *nesting.entry(&names[0]).or_default() += if names.len() > 1 { 1 } else { -1 };
    }
    let train = nesting
        .keys()
        .find(|name| nesting[*name] > 0 && known.split(name) == Some(Split::Train));
    if let Some(train) = train {
        ensure!(
            nesting.len() == 1
                || nesting
                    .keys()
                    .any(|name| name != train && known.split(name).is_some()),
            "`{}` may be a split or a class; give it as `--data` if it is a split, or else move its images out of its folders",
            root.join(train).display()
        );
    }
    let split = |names: &Vec<String>| {
        let top = names.first()?;
        known
            .split(top)
            .filter(|_| train.is_some() || nesting[&**top] > 0)
    };
    Ok(folders.iter().map(split).collect())
}

/// The split of each text file. A file such as `test.csv` is a split too, if there is a training
/// split.
fn among_texts(
    files: &[PathBuf],
    folders: &[Vec<String>],
    known: &SplitNames,
) -> Vec<Option<Split>> {
    let by_folder = |names: &Vec<String>| known.split(names.first()?);
    let by_either = |(file, names): (&PathBuf, &Vec<String>)| {
        if names.is_empty() && !schwann_data::documents::is_prose(file) {
            known.split(&file.file_stem()?.to_string_lossy())
        } else {
            by_folder(names)
        }
    };
    let splits: Vec<_> = files.iter().zip(folders).map(by_either).collect();
    if splits.contains(&Some(Split::Train)) {
        splits
    } else {
        folders.iter().map(by_folder).collect()
    }
}

/// Tells which of the names in a data set are those of splits.
struct SplitNames {
    /// The other words of names such as `imdb_train` and `imdb_test`. They must go with training
    /// and with another split, or else `train_station` would be one.
    shared_words: BTreeSet<Vec<String>>,
}

impl SplitNames {
    fn of<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        let mut with_train = BTreeSet::new();
        let mut with_other = BTreeSet::new();
        for (split, words) in names.filter_map(|name| split_and_words(name)) {
            if split == Split::Train {
                with_train.insert(words);
            } else {
                with_other.insert(words);
            }
        }
        Self {
            shared_words: &with_train & &with_other,
        }
    }

    /// The split that `name` stands for, also if it is like `Train`, `val2017` and `test_set`.
    fn split(&self, name: &str) -> Option<Split> {
        let (split, words) = split_and_words(name)?;
        (words.is_empty() || self.shared_words.contains(&words)).then_some(split)
    }
}

/// The split that a word of `name` stands for, and the other words of `name` but fillers such as
/// `set`.
fn split_and_words(name: &str) -> Option<(Split, Vec<String>)> {
    let name = name.to_lowercase();
    let words = name.split(|c: char| !c.is_alphabetic());
    let mut words: Vec<&str> = words
        .filter(|word| !["", "set", "data", "images", "split", "of"].contains(word))
        .collect();
    let (index, split) = words
        .iter()
        .enumerate()
        .find_map(|(index, word)| match *word {
            "train" | "training" => Some((index, Split::Train)),
            "val" | "valid" | "validation" | "dev" | "eval" => Some((index, Split::Validation)),
            "test" | "testing" => Some((index, Split::Test)),
            _ => None,
        })?;
    words.remove(index);
    Some((split, words.into_iter().map(String::from).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The split and the class of each file, with `-` for none.
    fn assigned(files: &str, has_classes: bool) -> Result<String, Error> {
        let files = files
            .split(' ')
            .map(|file| Path::new("d").join(file))
            .collect();
        let described = |entry: DataFile| {
            let split = entry.split.map_or("-".into(), |split| format!("{split:?}"));
            if has_classes {
                format!("{split}:{}", entry.class.unwrap_or("-".into()))
            } else {
                split
            }
        };
        Ok(assign(Path::new("d"), files, has_classes)?
            .into_iter()
            .map(described)
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn splits_are_told_from_classes() {
        for (files, expected) in [
            (
                "Train/cat/1 val2017/cat/x/2 test_set/3",
                "Train:cat Validation:cat Test:-",
            ),
            ("train/train/1 train/test/2", "Train:train Train:test"),
            (
                "cat/train/1 cat/valid/2 dog/test/3",
                "Train:cat Validation:cat Test:dog",
            ),
            (
                "train/cat/1 test/2 extra/3 4",
                "Train:cat Test:- Other:extra Other:-",
            ),
            (
                "cat/1 dog/2 dev/cat/3 test/dog/4",
                "-:cat -:dog Validation:cat Test:dog",
            ),
            (
                "bus/1 train/2 train_station/x/3",
                "-:bus -:train -:train_station",
            ),
            (
                "seg_train/a/1 seg_test/a/2 seg_pred/3",
                "Train:a Test:a Other:seg_pred",
            ),
            ("invalid/1 valid/2", "-:invalid -:valid"),
        ] {
            assert_eq!(assigned(files, true).unwrap(), expected);
        }
        assert!(
            assigned("car/old/1 train/old/2", true)
                .unwrap_err()
                .to_string()
                .contains("a split or a class")
        );
    }

    #[test]
    fn texts_are_split_by_folder_or_by_file() {
        for (files, expected) in [
            (
                "train/a.txt dev/b.txt test/c.txt README.md",
                "Train Validation Test Other",
            ),
            (
                "train.csv validation.jsonl test.csv",
                "Train Validation Test",
            ),
            (
                "wiki.train.txt wiki.valid.txt imdb_test.csv",
                "Train Validation Other",
            ),
            ("a.txt test.txt test/b.txt", "- - Test"),
            ("install.md train.md test.md", "- - -"),
        ] {
            assert_eq!(assigned(files, false).unwrap(), expected);
        }
    }
}
