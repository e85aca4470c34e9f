//! Writes warnings and notes to standard error, at the level that `SCHWANN_LOG` sets.

use std::io::{self, Write};

use crate::error::Cause;
use crate::options::UnknownChoice;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Log {
    Off,
    Warn,
    Info,
}

impl Log {
    pub(crate) fn from_environment() -> Result<Self, Cause> {
        const VARIABLE: &str = "SCHWANN_LOG";
        let level = std::env::var_os(VARIABLE).unwrap_or_default();
        match &*level.to_string_lossy().to_lowercase() {
            "off" | "error" => Ok(Self::Off),
            "" | "warn" => Ok(Self::Warn),
            "info" | "debug" | "trace" => Ok(Self::Info),
            other => Err(Cause::from(UnknownChoice {
                setting: VARIABLE,
                name: other.into(),
                choices: vec!["off", "warn", "info"],
            })),
        }
    }

    pub(crate) fn warn(self, message: String) {
        self.write(Self::Warn, "warning", &message);
    }

    pub(crate) fn info(self, message: String) {
        self.write(Self::Info, "note", &message);
    }

    fn write(self, level: Self, label: &str, message: &str) {
        if self >= level {
            // There is nowhere left to report a failure.
            _ = writeln!(
                io::stderr(),
                "schwann: {label}: {}",
                message.replace(char::is_control, " ")
            );
        }
    }
}
