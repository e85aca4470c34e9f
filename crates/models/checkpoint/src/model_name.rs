//! Tells hub ids from paths. Every part of an id is safe to use as a relative path.

use std::path::{Path, PathBuf};

const MODEL_EXTENSIONS: &[&str] = &[
    "onnx",
    "schwann",
    "ort",
    "pb",
    "gguf",
    "mlir",
    "stablehlo",
    "safetensors",
    "bin",
    "pt",
    "pth",
    "npy",
    "npz",
];

/// `organization/name[@revision][:file]`.
#[derive(Debug, PartialEq)]
pub struct HubId<'a> {
    /// The user or the organization that owns the repository.
    pub organization: &'a str,
    /// The repository's name.
    pub name: &'a str,
    /// A branch, a tag or a commit; `main` if the id names none.
    pub revision: &'a str,
    /// A path inside the repository.
    pub file: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// The id that `model` spells, unless it is a local path or could be meant as one.
    pub fn recognize(model: &'a Path) -> Option<Self> {
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        let id = Self::parse(model.to_str()?)?;
        (!exists(model) && !exists(Path::new(id.organization))).then_some(id)
    }

    /// `organization/name`.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.organization, self.name)
    }

    fn parse(text: &'a str) -> Option<Self> {
        let (rest, file) = text
            .split_once(':')
            .map_or((text, None), |(rest, file)| (rest, Some(file)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let (organization, name) = repository.split_once('/')?;
        let is_valid = is_name(organization) && is_name(name) && stays_inside(revision);
        let is_id = is_valid && file.map_or(!has_model_extension(rest), stays_inside);
        is_id.then_some(Self {
            organization,
            name,
            revision,
            file,
        })
    }
}

/// The hub's rule. It forbids `--`, which separates the parts of a folder's name in the cache.
fn is_name(text: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let has_plain_ends = !text.starts_with(['-', '.']) && !text.ends_with(['-', '.']);
    !text.is_empty()
        && has_plain_ends
        && text.chars().all(is_inner)
        && !text.contains("--")
        && !text.contains("..")
}

fn has_model_extension(text: &str) -> bool {
    let is_known = |extension: &str| {
        MODEL_EXTENSIONS
            .iter()
            .any(|known| known.eq_ignore_ascii_case(extension))
    };
    text.rsplit_once('.')
        .is_some_and(|(_, extension)| is_known(extension))
}

/// Whether `path` names something below whichever folder it is joined to.
pub fn stays_inside(path: &str) -> bool {
    !path.contains(['\\', ':']) && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Whether `revision` is a full commit hash.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The name of the local model at `path`, without an extension. A folder has no extension, whatever
/// dots are in its name, and may be given as `.`.
pub fn stem(path: &Path) -> PathBuf {
    match std::path::absolute(path) {
        Ok(folder) if folder.is_dir() => folder.file_name().unwrap_or("model".as_ref()).into(),
        _ => path.file_stem().unwrap_or_default().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_part() {
        let id = |name, revision, file| {
            Some(HubId {
                organization: "org",
                name,
                revision,
                file,
            })
        };
        assert_eq!(HubId::parse("org/bge-v1.5"), id("bge-v1.5", "main", None));
        assert_eq!(
            HubId::parse("org/net@refs/pr/1"),
            id("net", "refs/pr/1", None)
        );
        assert_eq!(
            HubId::parse("org/net@v2:a/b.onnx"),
            id("net", "v2", Some("a/b.onnx"))
        );
        assert_eq!(
            HubId::parse("org/net.onnx:b.onnx"),
            id("net.onnx", "main", Some("b.onnx"))
        );
    }

    #[test]
    fn leaves_paths_alone() {
        let paths = [
            "net",
            "./net",
            "../net",
            "/net",
            "~/net",
            "~me/net",
            ".hidden/net",
            "a/b/c",
            "a/",
            "a b/c",
        ];
        let files = [
            "a/b.onnx",
            "a/b.ONNX",
            "a/b.schwann",
            "a/b@2.onnx",
            "C:/b",
            "https://host/b",
        ];
        let escapes = ["a/b:../c", "a/b:/c", "a/b@../c", "a/b:", "a/b@"];
        for text in [&paths[..], &files, &escapes].concat() {
            assert_eq!(HubId::parse(text), None, "{text}");
        }
        assert_eq!(
            HubId::recognize(Path::new("src/missing")),
            None,
            "its first component exists"
        );
    }
}
