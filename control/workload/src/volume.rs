//! A file or folder of the host's that a sandboxed task sees.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a sandboxed task sees its instance's folder.
pub const TASK_FOLDER: &str = "/task";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// Both are absolute, with no `.`, `..` or needless slash.
    pub source: String,
    pub target: String,
    pub is_read_only: bool,
}

impl FromStr for Volume {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = Vec::from_iter(text.split(':'));
        let mode = parts.pop_if(|last| matches!(*last, "ro" | "rw"));
        let (source, target) = match parts[..] {
            [path] => (path, path),
            [source, target] => (source, target),
            _ => return Err(format!("`{text}` is not like /srv/data:/data or /srv/data:/data:ro")),
        };
        let (source, target) = (tidy(source)?, tidy(target)?);
        if ["/", TASK_FOLDER, "/proc"].contains(&&*target) || target.starts_with("/proc/") {
            return Err(format!("a volume cannot be at {target}, which the sandbox has"));
        }
        Ok(Self { source, target, is_read_only: mode == Some("ro") })
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.source, self.target, if self.is_read_only { ":ro" } else { "" })
    }
}

fn tidy(path: &str) -> Result<String, String> {
    let names = Vec::from_iter(path.split('/').filter(|name| !matches!(*name, "" | ".")));
    if path.starts_with('/') && !names.contains(&"..") {
        Ok(format!("/{}", names.join("/")))
    } else {
        Err(format!("`{path}` must be a path that starts with / and has no `..`"))
    }
}
