//! Hands a command's script and input to its hosts, each at its own pace.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use covey_api::InputState;
use covey_report::Status;
use covey_rollout::StopReason;
use covey_spec::{Exec, Program};
use covey_types::{HostId, JobId, UnixMs, format_duration};
use covey_wire::{Down, InputChunk, InputEnd, InputRequest, InputSource};
use tokio::sync::watch;

use super::jobs::Job;
use super::{Caller, Failure, Fleet, steady_ms};
use crate::store::{
    FILES, FileId, FileRecord, JOBS, JobRecord, LOST, State, input_of, note_file, remove_file,
    write_file,
};

/// A client with nothing to send says so every two seconds.
const MIN_PATIENCE_MS: u64 = 6000;

pub(super) struct Supplies {
    chunk_bytes: usize,
    script: Option<(FileId, u64)>,
    stdin: Option<Stdin>,
}

struct Stdin {
    file: FileId,
    /// What is durable, and what has been taken in.
    size_bytes: u64,
    staged_bytes: u64,
    /// The furthest that any host has asked for. The client may not run far ahead of it.
    asked: watch::Sender<u64>,
    /// The hosts that have had all there is.
    waiting: HashMap<HostId, InputRequest>,
    patience_ms: u64,
    /// When to give up on the client, while the input is still open.
    due: Option<UnixMs>,
}

/// An input that takes more bytes.
pub(crate) struct OpenInput {
    pub(crate) file: FileId,
    /// How much of it the store has.
    pub(crate) stored_bytes: u64,
    /// How far hosts have asked. Absent while the job waits for approval, which needs all of the input.
    pub(crate) asked: Option<watch::Receiver<u64>>,
}

impl Supplies {
    /// `patience_ms` is `None` for an input that has ended.
    pub(super) fn new(
        state: &State,
        job: &JobRecord,
        exec: &Exec,
        patience_ms: Option<u64>,
    ) -> Self {
        let script = match &exec.program {
            Program::Script(script, _) => Some(((*script.blake3).into(), script.size_bytes)),
            Program::Shell(_) | Program::Argv(_) => None,
        };
        let (file, patience_ms) = (
            input_of(job.input_of.unwrap_or(job.id)),
            patience_ms.map(|ms| ms.max(MIN_PATIENCE_MS)),
        );
        let stored =
            || state.get(FILES, file).ok().flatten().map_or(job.input_bytes, |it| it.size_bytes);
        let stdin = exec.stdin.then(stored).map(|size_bytes| Stdin {
            file,
            size_bytes,
            staged_bytes: size_bytes,
            asked: watch::Sender::new(0),
            waiting: HashMap::new(),
            patience_ms: patience_ms.unwrap_or_default(),
            due: patience_ms.map(|ms| steady_ms() + ms),
        });
        Self { chunk_bytes: exec.output_budget.input_bytes, script, stdin }
    }

    pub(super) fn deadline(&self) -> Option<UnixMs> {
        self.stdin.as_ref()?.due
    }

    /// The job has input, and its client may send more.
    pub(super) fn is_open(&self) -> bool {
        self.deadline().is_some()
    }

    fn files(&self) -> impl Iterator<Item = FileId> {
        self.script.iter().map(|it| it.0).chain(self.stdin.iter().map(|stdin| stdin.file))
    }
}

impl Fleet {
    pub(super) fn handle_want(&mut self, id: JobId, host: HostId, want: InputRequest) {
        // A lost host's task may still be running, and must not wait for ever.
        let cut = |reason: String| InputChunk {
            request: want,
            bytes: Bytes::new(),
            end: Some(InputEnd::Cut(reason)),
        };
        let job = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host));
        let Some((supplies, record)) =
            job.and_then(|job| Some((job.supplies.as_mut()?, &job.record)))
        else {
            let input = cut("the job had given up on this host".into());
            return self.tree.send(host, Down::Input { job: id, chunk: input });
        };
        let (file, size_bytes, end) = match (want.source, &supplies.script, &mut supplies.stdin) {
            (InputSource::Script, Some((file, size_bytes)), _) => {
                (*file, *size_bytes, Some(InputEnd::Complete))
            }
            (InputSource::Stdin, _, Some(stdin)) => {
                stdin.asked.send_if_modified(|asked| {
                    std::mem::replace(asked, want.offset.max(*asked)) < want.offset
                });
                let end =
                    record.input_end.clone().filter(|_| stdin.size_bytes == stdin.staged_bytes);
                if want.offset >= stdin.size_bytes && end.is_none() {
                    stdin.waiting.insert(host, want);
                    return;
                }
                (stdin.file, stdin.size_bytes, end)
            }
            _ => return,
        };
        let length = size_bytes.saturating_sub(want.offset).min(supplies.chunk_bytes as u64);
        let read = if length > 0 {
            self.state.read_file(file, want.offset, length as usize)
        } else {
            Ok(Vec::new())
        };
        let input = match read {
            Ok(bytes) if bytes.len() as u64 == length => {
                let end = end.filter(|_| want.offset + length >= size_bytes);
                InputChunk { request: want, bytes: bytes.into(), end }
            }
            Ok(_) => cut("the master's copy is cut short".into()),
            Err(error) => cut(format!("the master cannot read its copy: {error}")),
        };
        self.tree.send(host, Down::Input { job: id, chunk: input });
    }

    /// A client is there. Gives the job's input, if that is open.
    pub(crate) fn hear_input(
        &mut self,
        id: JobId,
        caller: &Caller,
    ) -> Result<Option<OpenInput>, Failure> {
        if self.jobs.get(&id).is_some_and(|job| job.record.user != caller.name()) {
            return Err(Failure::Forbidden(format!("another user gives job {id} its input")));
        }
        let awaits_approval = self.awaits_approval(id);
        Ok(self.open_stdin(id).map(|stdin| {
            stdin.due = Some(steady_ms() + stdin.patience_ms);
            let asked = (!awaits_approval).then(|| stdin.asked.subscribe());
            OpenInput { file: stdin.file, stored_bytes: stdin.size_bytes, asked }
        }))
    }

    /// Adds bytes at the end of an input. Hosts get them once they are durable.
    /// `None` if the input has grown past `offset`, so that these bytes must first be compared with it.
    pub(crate) fn append_input(
        &mut self,
        id: JobId,
        offset: u64,
        bytes: &[u8],
        end: Option<InputEnd>,
    ) -> Option<InputState> {
        let Some(held) = self.open_stdin(id).map(|stdin| stdin.staged_bytes) else {
            return Some(self.input_state(id));
        };
        match offset.cmp(&held) {
            Ordering::Less => None,
            Ordering::Equal => Some(self.grow_input(id, bytes, end)),
            Ordering::Greater => Some(
                self.cut_input(id, format!("the master lacks the bytes from {held} to {offset}")),
            ),
        }
    }

    /// No more of an input will come. Its tasks never see it end.
    pub(crate) fn cut_input(&mut self, id: JobId, reason: String) -> InputState {
        let state = self.grow_input(id, &[], Some(InputEnd::Cut(reason)));
        // A pipe that never gave a byte may be one that ssh or a CI system left open.
        if let Some(reason) = state.cut.as_ref().filter(|_| state.bytes > 0)
            && self.awaits_approval(id)
        {
            let error = format!("its input was cut short before it was approved: {reason}");
            self.halt(id, StopReason { status: Status::Failed, error, discard: false });
        }
        state
    }

    fn grow_input(&mut self, id: JobId, new: &[u8], end: Option<InputEnd>) -> InputState {
        let Some(stdin) = self.open_stdin(id) else { return self.input_state(id) };
        let (file, held) = (stdin.file, stdin.staged_bytes);
        stdin.staged_bytes += new.len() as u64;
        stdin.due.take_if(|_| end.is_some());
        let size_bytes = stdin.staged_bytes;
        if !new.is_empty() {
            self.staged
                .extend(write_file(file, held, new).chain([note_file(file, size_bytes, true)]));
        }
        if let Some(Job { record, .. }) = self.jobs.get_mut(&id) {
            (record.input_bytes, record.input_end) = (size_bytes, end);
            self.staged.extend(record.input_end.is_some().then(|| JOBS.put(id, record)));
        }
        self.after_commit(move |fleet| {
            let stdin =
                fleet.jobs.get_mut(&id).and_then(|job| job.supplies.as_mut()?.stdin.as_mut());
            let waiting = stdin.map(|stdin| {
                stdin.size_bytes = size_bytes;
                std::mem::take(&mut stdin.waiting)
            });
            waiting
                .into_iter()
                .flatten()
                .for_each(|(host, want)| fleet.handle_want(id, host, want));
        });
        self.input_state(id)
    }

    /// How a job's input stands. While that is open, its size is only in memory.
    pub(crate) fn input_state(&self, id: JobId) -> InputState {
        let closed =
            |record: &JobRecord| InputState::closed(record.input_bytes, record.input_end.as_ref());
        let Some(job) = self.jobs.get(&id) else {
            let record = self.state.get(JOBS, id).ok().flatten();
            return record.as_ref().map_or(InputState::closed(0, None), closed);
        };
        match job.supplies.as_ref().and_then(|it| it.stdin.as_ref()) {
            Some(stdin) if stdin.due.is_some() => InputState::open(stdin.staged_bytes),
            _ => closed(&job.record),
        }
    }

    pub(super) fn check_input(&mut self, now: UnixMs, id: JobId) {
        if let Some(stdin) = self.open_stdin(id).filter(|stdin| stdin.due <= Some(now)) {
            let time = format_duration(stdin.patience_ms);
            self.cut_input(id, format!("the client was out of touch for {time}"));
        }
    }

    /// Tells the hosts that wait for more input, when their job is over, that none will come.
    pub(super) fn close_input(&mut self, id: JobId, supplies: Supplies) {
        let waiting = supplies.stdin.into_iter().flat_map(|stdin| stdin.waiting);
        let lost = |&(host, _): &(HostId, InputRequest)| {
            matches!(self.state.get(LOST, (id, host)), Ok(Some(_)))
        };
        for (host, want) in Vec::from_iter(waiting.filter(lost)) {
            self.handle_want(id, host, want);
        }
    }

    /// But for those that a job needs, or that have been used again meanwhile.
    pub(crate) fn forget_files(&mut self, files: Vec<FileRecord>) -> Result<(), Failure> {
        let in_use = HashSet::<_>::from_iter(
            self.jobs
                .values()
                .filter_map(|job| job.supplies.as_ref())
                .flat_map(Supplies::files)
                .chain(self.scripts_of_flows()),
        );
        for FileRecord { id, size_bytes, used_ms, .. } in files {
            let id = (*id).into();
            if !in_use.contains(&id)
                && self.state.get(FILES, id)?.is_some_and(|it| it.used_ms == used_ms)
            {
                self.staged.extend(remove_file(id, size_bytes));
            }
        }
        Ok(())
    }

    /// Those that steps have yet to run, with their users' receipts.
    fn scripts_of_flows(&self) -> impl Iterator<Item = FileId> {
        let running =
            self.flows.values().map(|it| (&it.record.user, it.run.flow().source().scripts.clone()));
        let scheduled = self.schedules.all.values().map(|it| (&it.user, it.job.flow_scripts()));
        running.chain(scheduled).flat_map(|(user, scripts)| {
            let user = self.live_user(user).map_or(0, |it| it.id);
            let ids = scripts.into_values().flat_map(FileId::from_hex);
            ids.flat_map(move |id| [id, crate::store::receipt_of(id, user)])
        })
    }

    fn open_stdin(&mut self, id: JobId) -> Option<&mut Stdin> {
        let stdin = self.jobs.get_mut(&id)?.supplies.as_mut()?.stdin.as_mut()?;
        stdin.due.is_some().then_some(stdin)
    }
}
