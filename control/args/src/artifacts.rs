//! The commands about artifacts and syncs that are also steps of a flow.

use std::ffi::OsString;

use clap::Args;
use covey_chunking::FilterRules;
use covey_spec::{PathTemplate, PushRequest};
use covey_types::parse_rate;

use crate::{ExcludeFiles, PatternFlags};

#[derive(Args)]
pub struct PutArgs {
    #[arg(value_name = "NAME:VERSION")]
    pub reference: String,
    /// A file or a folder, here or at HOST:PATH; or a container image, as oci:DIR or docker://IMAGE
    pub source: OsString,
    /// Return once this many keepers have it [default: 2, or 1 where there is one keeper]
    #[arg(long, value_name = "N")]
    pub copies: Option<u32>,
    #[command(flatten)]
    pub patterns: PatternFlags,
    /// The OS user that reads a HOST:PATH source
    #[arg(short = 'l', long, value_name = "USER")]
    pub source_user: Option<String>,
    /// SOURCE is a file or folder that you have uploaded to the master by its API
    #[arg(long)]
    pub on_master: bool,
    /// At most this much, like 50MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub limit_rate: Option<u64>,
}

#[derive(Args)]
pub struct TagArgs {
    /// The version, or another tag that names it
    #[arg(value_name = "NAME:VERSION")]
    pub reference: String,
    pub tag: String,
    /// Move the tag only if it names this version now, so that another user's release is not undone
    #[arg(long, value_name = "VERSION")]
    pub from: Option<String>,
}

#[derive(Args)]
pub struct SyncWaitArgs {
    pub name: String,
    /// Fail unless the tag names this version [default: the one that it names when the wait begins]
    #[arg(long = "for", value_name = "VERSION")]
    pub version: Option<String>,
    /// Fail if it is not current within this time [default: no limit]
    #[arg(short = 'u', value_name = "TIME", value_parser = covey_types::parse_duration)]
    pub limit: Option<std::time::Duration>,
}

impl PutArgs {
    pub fn request(&self, files: &ExcludeFiles) -> PushRequest {
        PushRequest {
            publish: Some(self.reference.clone()),
            copies: self.copies,
            source: Some(PathTemplate::from_os(&self.source)),
            filter: FilterRules { exclude: self.patterns.rules(files), ..FilterRules::default() },
            source_user: self.source_user.clone(),
            on_master: self.on_master,
            bytes_per_second: self.limit_rate,
            ..PushRequest::default()
        }
    }
}
