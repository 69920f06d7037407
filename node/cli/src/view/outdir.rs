//! `--outdir`: each host's stdout in `HOST`, its stderr in `HOST.stderr`, and what is missing from
//! either in `HOST.cut`.

use std::collections::HashSet;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_report::Stream;

const STDERR: &str = ".stderr";
const CUT: &str = ".cut";

pub(super) struct Outdir {
    folder: PathBuf,
    /// The running hosts whose files from any earlier job have been cleared.
    begun: HashSet<String>,
}

impl Outdir {
    pub(super) fn create(folder: &Path) -> anyhow::Result<Self> {
        let writable = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable.with_context(|| format!("cannot write in the folder {}", folder.display()))?;
        Ok(Self { folder: folder.into(), begun: HashSet::new() })
    }

    pub(super) fn push(&mut self, host: &str, stream: Stream, bytes: &[u8]) -> anyhow::Result<()> {
        self.append(host, if stream == Stream::Stdout { "" } else { STDERR }, bytes)
    }

    pub(super) fn mark_cut(&mut self, host: &str, what: &str) -> anyhow::Result<()> {
        self.append(host, CUT, format!("{what}\n").as_bytes())
    }

    /// A host that printed nothing gets an empty file.
    pub(super) fn finish(&mut self, host: &str) -> anyhow::Result<()> {
        self.append(host, "", &[])?;
        self.begun.remove(host);
        Ok(())
    }

    /// No file stays open, since there may be more hosts than descriptors.
    fn append(&mut self, host: &str, suffix: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let path = |suffix| self.folder.join(format!("{host}{suffix}"));
        if !self.begun.contains(host) {
            covey_hosts::check_name("host name", host)?;
            for suffix in ["", STDERR, CUT] {
                _ = fs::remove_file(path(suffix));
            }
            self.begun.insert(host.into());
        }
        let file = OpenOptions::new().append(true).create(true).open(path(suffix));
        let written = file.and_then(|mut file| file.write_all(bytes));
        written.with_context(|| format!("cannot write {}", path(suffix).display()))
    }
}
