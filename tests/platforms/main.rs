//! Fleets with the builds that `scripts/dist` makes, under a master from this one.

mod linux;
mod mixed;
#[path = "../support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "most of it is for the other tests")]
mod support;
mod windows;
mod wine;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

/// `None` if the test must be skipped.
fn built(name: &str) -> Option<PathBuf> {
    let folder = std::env::var("DIST").unwrap_or("target/dist".into());
    let path = in_repository(&folder).join(name);
    needs(&format!("{folder}/{name}"), path.exists()).then_some(path)
}

/// Compiles a few lines of C.
fn compile(compiler: &str, source: &str, to: &Path, flags: &[&str]) {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut command = Command::new(compiler);
    Process::spawn(command.arg(file.path()).arg("-o").arg(to).args(flags)).wait().exits(0);
}
