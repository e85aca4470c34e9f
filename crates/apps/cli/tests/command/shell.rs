//! A scratch folder that holds the example model and its inputs, and runs commands there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub struct Shell(TempDir);

impl Shell {
    /// Starts with `model.onnx` and `inputs.npz`.
    pub fn new() -> Self {
        let shell = Self(TempDir::new().unwrap());
        for file in ["model.onnx", "inputs.npz"] {
            let example = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../../../examples/digits")
                .join(file);
            fs::copy(example, shell.path(file)).unwrap();
        }
        shell
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// Makes `name` a symbolic link to a file or a folder.
    pub fn link(&self, name: &str, target: impl AsRef<std::path::Path>) {
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(target, self.path(name));
        #[cfg(windows)]
        let linked = if target.as_ref().is_dir() {
            std::os::windows::fs::symlink_dir(target, self.path(name))
        } else {
            std::os::windows::fs::symlink_file(target, self.path(name))
        };
        linked.unwrap();
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(file), contents).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_schwann"));
        command
            .args(line.split_whitespace())
            .current_dir(self.0.path())
            .env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Its stdout.
    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.command(line).output().unwrap();
        assert!(
            status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&stderr)
        );
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json"))).unwrap()
    }

    /// Expects exit code 1, and one line that has `cause`.
    #[track_caller]
    pub fn fails(&self, line: &str, cause: &str) {
        let message = self.exits_with(1, line, cause);
        assert_eq!(message.lines().count(), 1, "{line}: {message}");
    }

    /// Expects exit code 2, and a message that has `cause`.
    #[track_caller]
    pub fn refuses(&self, line: &str, cause: &str) {
        self.exits_with(2, line, cause);
    }

    #[track_caller]
    fn exits_with(&self, code: i32, line: &str, cause: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.command(line).output().unwrap();
        let message = String::from_utf8(stderr).unwrap();
        assert_eq!(status.code(), Some(code), "{line}: {message}");
        assert!(
            stdout.is_empty() && message.starts_with("error: ") && message.contains(cause),
            "{line}: {message}"
        );
        assert!(!message.contains("has a bug"), "{line}: {message}");
        message
    }
}
