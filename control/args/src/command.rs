//! The commands that start a job, which the CLI and flows share, and the requests that they stand for.
//! No file is read here, so host files, files of patterns and scripts are left to the caller.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use covey_chunking::FilterRules;
use covey_hosts::Selection;
use covey_spec::{ExecRequest, JobOptions, PathTemplate, PullRequest, PushRequest, ScriptName};

use crate::{
    CopyFlags, ExcludeFiles, ExecFlags, JobFlags, PushFlags, SelectionFlags, ShowFlags,
    TransferFlags,
};

#[derive(Args)]
#[command(mut_arg("secret", |secret| secret.hide(true)))]
pub struct PingArgs {
    #[command(flatten)]
    pub selection: SelectionFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub struct ExecArgs {
    #[command(flatten)]
    pub selection: SelectionFlags,
    #[command(flatten)]
    pub exec: ExecFlags,
    #[command(flatten)]
    pub show: ShowFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

// All the arguments of `verify`, which a push has too.
#[derive(Args)]
#[command(override_usage = "covey verify [OPTIONS] <SOURCE>... <DEST>")]
#[command(mut_arg("secret", |secret| secret.hide(true)))]
pub struct CopyArgs {
    /// Files or folders, here or at HOST:PATH, or artifact://NAME:VERSION. A folder that ends in a slash stands for its contents. In a push, - is stdin
    source: OsString,
    /// A folder, or the new name of a single file. It may contain {host}, {ip}, {zone}, {job}, {random} and {date}
    // Any further sources, and then DEST. Were those part of SOURCE, clap would allow no flag between the paths.
    #[arg(value_name = "DEST", required = true)]
    rest: Vec<OsString>,
    #[command(flatten)]
    pub selection: SelectionFlags,
    #[command(flatten)]
    pub transfer: TransferFlags,
    #[command(flatten)]
    pub wanted: CopyFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
#[command(
    override_usage = "covey push [OPTIONS] <SOURCE>... <DEST>\n       covey push [OPTIONS] --from-exec <HOST:COMMAND> <DEST>"
)]
#[command(mut_arg("rest", |dest| dest.required(false).required_unless_present("from_exec")))]
pub struct PushArgs {
    #[command(flatten)]
    pub copy: CopyArgs,
    #[command(flatten)]
    pub push: PushFlags,
}

#[derive(Args)]
#[command(override_usage = "covey pull [OPTIONS] <SOURCE>... <DEST>")]
#[command(mut_arg("secret", |secret| secret.hide(true)))]
pub struct PullArgs {
    /// Files or folders on each host, which expands any wildcards. A folder that ends in a slash stands for its contents
    source: OsString,
    /// A folder, here or at HOST:PATH. Files land in DEST/{host}/ unless it holds {host} or {ip}. For one file, - is stdout
    // Any further sources, and then DEST.
    #[arg(value_name = "DEST", required = true)]
    rest: Vec<OsString>,
    #[command(flatten)]
    pub selection: SelectionFlags,
    #[command(flatten)]
    pub transfer: TransferFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

/// `--cpus` is infinite or NaN, which JSON has no way to carry.
#[derive(Debug, thiserror::Error)]
#[error("--cpus must be a number")]
pub struct CpusNotFinite;

impl ExecArgs {
    /// The request, in which a script has no id yet.
    pub fn request(&self) -> Result<ExecRequest, CpusNotFinite> {
        let exec = self.exec.clone();
        if exec.cpus.is_some_and(|cpus| !cpus.is_finite()) {
            return Err(CpusNotFinite);
        }
        let mut request = ExecRequest {
            cwd: exec.cwd,
            env: exec.env.into_iter().collect(),
            stored_secrets: self.job.stored_secrets().cloned().collect(),
            ok_codes: Some(exec.ok_codes).filter(|codes| !codes.is_empty()),
            cpus: exec.cpus,
            memory_bytes: exec.memory,
            priority: exec.priority,
            allow_dangerous: exec.allow_dangerous,
            ..ExecRequest::default()
        };
        match exec.script {
            Some(path) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into();
                request.script = Some(ScriptName { id: String::new(), name, args: exec.words });
            }
            None if exec.argv => request.argv = Some(exec.words),
            None => request.command = Some(exec.words.join(" ")),
        }
        Ok(request)
    }
}

impl CopyArgs {
    /// With `--from-exec` there are none.
    pub fn sources(&self) -> Vec<PathBuf> {
        let mut paths =
            Vec::from_iter([&self.source].into_iter().chain(&self.rest).map(PathBuf::from));
        paths.pop();
        paths
    }

    pub fn verify_request(&self, files: &ExcludeFiles) -> PushRequest {
        PushRequest { verify: true, ..self.request(files) }
    }

    fn request(&self, files: &ExcludeFiles) -> PushRequest {
        let CopyFlags { delete, owner, mode, diff, source_user, on_master } = self.wanted.clone();
        let mut paths = templates(&self.source, &self.rest);
        PushRequest {
            dest: paths.next_back(),
            source: paths.next(),
            more_sources: paths.collect(),
            filter: self.transfer.filter(files),
            bytes_per_second: self.transfer.limit_rate,
            rehash: self.transfer.rehash,
            archive: self.transfer.archive,
            numeric_ids: self.transfer.numeric_ids,
            delete,
            owner,
            mode: mode.map(|mode| format!("{mode:03o}")),
            diff,
            source_user,
            on_master,
            ..PushRequest::default()
        }
    }
}

impl PushArgs {
    pub fn request(&self, files: &ExcludeFiles) -> PushRequest {
        let PushFlags { atomic, basis, link_dest, live, inplace, from_exec, env, allow_dangerous } =
            self.push.clone();
        PushRequest {
            dry_run_on_hosts: self.copy.job.dry_run,
            atomic,
            basis,
            link_dest,
            live,
            inplace,
            from_exec,
            env: env.into_iter().collect(),
            allow_dangerous,
            ..self.copy.request(files)
        }
    }
}

impl PullArgs {
    pub fn request(&self, files: &ExcludeFiles) -> PullRequest {
        let mut paths = templates(&self.source, &self.rest);
        PullRequest {
            dest: paths.next_back(),
            source: paths.next(),
            more_sources: paths.collect(),
            on_master: false,
            filter: self.transfer.filter(files),
            bytes_per_second: self.transfer.limit_rate,
            rehash: self.transfer.rehash,
            archive: self.transfer.archive,
            numeric_ids: self.transfer.numeric_ids,
        }
    }
}

/// A transfer's sources, and then its DEST.
fn templates<'a>(
    first: &'a OsString,
    rest: &'a [OsString],
) -> impl DoubleEndedIterator<Item = String> {
    [first].into_iter().chain(rest).map(|path| PathTemplate::from_os(path))
}

impl TransferFlags {
    fn filter(&self, files: &ExcludeFiles) -> FilterRules {
        FilterRules { matches: self.matches.clone(), exclude: self.patterns.rules(files) }
    }
}

impl SelectionFlags {
    /// The selection, without the hosts that `--hostfile` lists.
    pub fn without_files(&self) -> Selection {
        let Self { sets: mut hosts, all, groups, filters, exclude, pick, .. } = self.clone();
        let names = groups.iter().flat_map(|group| group.split(','));
        hosts.extend(names.map(|name| format!("@{}", name.trim().trim_start_matches('@'))));
        Selection { hosts, all, filters, exclude, pick }
    }
}

impl JobFlags {
    /// The options, with each flag that was given in place of its default.
    pub fn options_over(&self, defaults: JobOptions) -> JobOptions {
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        JobOptions {
            skip_offline: self.skip_offline || defaults.skip_offline,
            run_as: self.run_as.clone().or(defaults.run_as),
            wait_seconds: seconds(self.wait).or(defaults.wait_seconds),
            lost_after_seconds: seconds(self.lost_after).or(defaults.lost_after_seconds),
            limit_seconds: seconds(self.limit).or(defaults.limit_seconds),
            fanout: self.fanout.or(defaults.fanout),
            batch: if self.batch.is_empty() { defaults.batch } else { self.batch.clone() },
            pause: self.pause.or(defaults.pause),
            max_errors: self.max_errors.or(defaults.max_errors),
            utc_offset_seconds: defaults.utc_offset_seconds,
            rsync_patterns: defaults.rsync_patterns,
            retry_of: defaults.retry_of,
        }
    }
}

/// A warning if the host's shell would split one of a command's words again.
pub fn warn_of_quotes(words: &[String]) -> Option<String> {
    loses_quotes(words).map(|word| {
        format!(
            "the words are joined with spaces for the host's shell, so the quotes around {word:?} \
             are dropped; quote the whole command, or give `exec` --argv"
        )
    })
}

/// A word that only quotes kept whole. One that is all operator, like `'|'`, is meant for the host.
fn loses_quotes(words: &[String]) -> Option<&String> {
    let is_operator = |c: char| ";|&".contains(c);
    let splits = |word: &&String| {
        let inside = word.trim_matches(is_operator);
        word.is_empty()
            || word.contains(char::is_whitespace)
            || (inside.contains(is_operator) && !inside.contains(">&"))
    };
    words.iter().find(splits).filter(|_| words.len() > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_that_the_hosts_shell_would_split_is_warned_of() {
        let warned = |words: &[&str]| {
            loses_quotes(&Vec::from_iter(words.iter().map(|&it| it.into()))).cloned()
        };
        for word in ["a b", "", "a|b", "a\nb"] {
            assert_eq!(warned(&["grep", word, "file"]).as_deref(), Some(word));
        }
        assert_eq!(warned(&["grep 'a b' file"]), None);
        assert_eq!(
            warned(&["ls", "*.log;", "echo", "$HOME", "2>&1", "|", "wc", "&&", "true"]),
            None
        );
    }
}
