//! Hands a command's script and input to its hosts, each at its own pace.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use bytes::Bytes;
use covey_api::InputState;
use covey_job::wire::{Down, Input, InputEnd, Supply, Want};
use covey_job::{Exec, HostId, JobId, Program, UnixMs, format_duration};
use tokio::sync::watch;

use super::jobs::Job;
use super::{Caller, Failure, Fleet, steady_ms};
use crate::files::{self, Files};
use crate::store::{JOBS, LOST};

/// A client with nothing to send says so every two seconds.
const MIN_PATIENCE_MS: u64 = 6000;
const PRUNE_EVERY_MS: u64 = 60_000;

pub(super) struct Supplies {
    chunk_bytes: usize,
    script: Option<(PathBuf, u64)>,
    stdin: Option<Stdin>,
}

struct Stdin {
    path: PathBuf,
    size_bytes: u64,
    /// The furthest that any host has asked for. The client may not run far ahead of it.
    asked: watch::Sender<u64>,
    /// The hosts that have had all there is.
    waiting: HashMap<HostId, Want>,
    patience_ms: u64,
    /// When to give up on the client, while the input is still open.
    due: Option<UnixMs>,
}

impl Supplies {
    /// `patience_ms` is `None` for an input that has ended.
    pub(super) fn new(files: &Files, job: JobId, exec: &Exec, patience_ms: Option<u64>) -> Self {
        let script = match &exec.program {
            Program::Script(script, _) => {
                Some((files.script((*script.blake3).into()), script.size_bytes))
            }
            Program::Shell(_) | Program::Argv(_) => None,
        };
        let (path, patience_ms) = (files.stdin(job), patience_ms.map(|ms| ms.max(MIN_PATIENCE_MS)));
        let stdin = exec.stdin.then(|| Stdin {
            size_bytes: std::fs::metadata(&path).map_or(0, |file| file.len()),
            path,
            asked: watch::Sender::new(0),
            waiting: HashMap::new(),
            patience_ms: patience_ms.unwrap_or_default(),
            due: patience_ms.map(|ms| steady_ms() + ms),
        });
        Self { chunk_bytes: exec.share.input_bytes, script, stdin }
    }

    pub(super) fn deadline(&self) -> Option<UnixMs> {
        self.stdin.as_ref()?.due
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.script.iter().map(|(path, _)| path).chain(self.stdin.iter().map(|stdin| &stdin.path))
    }
}

impl Fleet {
    pub(super) fn handle_want(&mut self, id: JobId, host: HostId, want: Want) {
        // A lost host's task may still be running, and must not wait for ever.
        let cut =
            |reason: String| Input { want, bytes: Bytes::new(), end: Some(InputEnd::Cut(reason)) };
        let job = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host));
        let Some((supplies, record)) =
            job.and_then(|job| Some((job.supplies.as_mut()?, &job.record)))
        else {
            let input = cut("the job had given up on this host".into());
            return self.tree.send(host, Down::Input { job: id, input });
        };
        let (path, size_bytes, end) = match (want.supply, &supplies.script, &mut supplies.stdin) {
            (Supply::Script, Some((path, size_bytes)), _) => {
                (path, *size_bytes, Some(InputEnd::Whole))
            }
            (Supply::Stdin, _, Some(stdin)) => {
                stdin.asked.send_if_modified(|asked| {
                    std::mem::replace(asked, want.offset.max(*asked)) < want.offset
                });
                if want.offset >= stdin.size_bytes && record.input_end.is_none() {
                    stdin.waiting.insert(host, want);
                    return;
                }
                (&stdin.path, stdin.size_bytes, record.input_end.clone())
            }
            _ => return,
        };
        let length = size_bytes.saturating_sub(want.offset).min(supplies.chunk_bytes as u64);
        let read = if length > 0 {
            files::read(path, want.offset, length as usize)
        } else {
            Ok(Vec::new())
        };
        let input = match read {
            Ok(bytes) if bytes.len() as u64 == length => {
                let end = end.filter(|_| want.offset + length >= size_bytes);
                Input { want, bytes: bytes.into(), end }
            }
            Ok(_) => cut("the master's copy is cut short".into()),
            Err(error) => cut(format!("the master cannot read its copy: {error}")),
        };
        self.tree.send(host, Down::Input { job: id, input });
    }

    /// A client is there. Gives how much input there is, and how far hosts have asked, while it is open.
    pub(crate) fn hear_input(
        &mut self,
        id: JobId,
        caller: &Caller,
    ) -> Result<Option<(u64, watch::Receiver<u64>)>, Failure> {
        if self.jobs.get(&id).is_some_and(|job| job.record.user != caller.name()) {
            return Err(Failure::Forbidden(format!("another user gives job {id} its input")));
        }
        Ok(self.open_stdin(id).map(|stdin| {
            stdin.due = Some(steady_ms() + stdin.patience_ms);
            (stdin.size_bytes, stdin.asked.subscribe())
        }))
    }

    /// The input's file now has this many bytes, and with `end` will have no more.
    pub(crate) fn grow_input(
        &mut self,
        id: JobId,
        size_bytes: u64,
        end: Option<InputEnd>,
    ) -> InputState {
        let Some(stdin) = self.open_stdin(id) else {
            return InputState { bytes: size_bytes, open: false };
        };
        stdin.size_bytes = stdin.size_bytes.max(size_bytes);
        stdin.due.take_if(|_| end.is_some());
        let state = InputState { bytes: stdin.size_bytes, open: end.is_none() };
        let waiting = std::mem::take(&mut stdin.waiting);
        if let Some(Job { record, .. }) = self.jobs.get_mut(&id) {
            (record.input_bytes, record.input_end) = (state.bytes, end);
            self.staged.extend((!state.open).then(|| JOBS.put(id, record)));
        }
        waiting.into_iter().for_each(|(host, want)| self.handle_want(id, host, want));
        state
    }

    pub(super) fn check_input(&mut self, now: UnixMs, id: JobId) {
        if let Some(stdin) = self.open_stdin(id).filter(|stdin| stdin.due <= Some(now)) {
            let time = format_duration(stdin.patience_ms);
            self.grow_input(
                id,
                0,
                Some(InputEnd::Cut(format!("the client was out of touch for {time}"))),
            );
        }
    }

    /// Tells the hosts that wait for more input, when their job is over, that none will come.
    pub(super) fn close_input(&mut self, id: JobId, supplies: Supplies) {
        if supplies.paths().next().is_some() {
            self.prune_files();
        }
        let waiting = supplies.stdin.into_iter().flat_map(|stdin| stdin.waiting);
        let lost =
            |&(host, _): &(HostId, Want)| matches!(self.state.get(LOST, (id, host)), Ok(Some(_)));
        for (host, want) in Vec::from_iter(waiting.filter(lost)) {
            self.handle_want(id, host, want);
        }
    }

    pub(crate) fn prune_files(&mut self) {
        if steady_ms() >= self.prune_at {
            self.prune_at = steady_ms() + PRUNE_EVERY_MS;
            let supplies = self.jobs.values().filter_map(|job| job.supplies.as_ref());
            let in_use = HashSet::from_iter(supplies.flat_map(Supplies::paths).cloned());
            let files = self.files.clone();
            tokio::task::spawn_blocking(move || files.prune(&in_use));
        }
    }

    fn open_stdin(&mut self, id: JobId) -> Option<&mut Stdin> {
        let stdin = self.jobs.get_mut(&id)?.supplies.as_mut()?.stdin.as_mut()?;
        stdin.due.is_some().then_some(stdin)
    }
}
