//! Hands a command's script and stdin to its hosts, each at its own pace.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_spec::{Exec, Program};
use covey_types::{HostId, JobId, MonoTime, format_duration};
use covey_wire::{Down, InputChunk, InputEnd, InputRequest, InputSource};

use crate::api::{Effect, JobUpdate, OpenInput};
use crate::context::{Context, Event, JobEvent};
use crate::store::{
    FILES, FileId, FileRecord, JOBS, JobRecord, LOST, ReadTables, input_of, read_file, write_file,
};

/// A client with nothing to send says so every two seconds.
const MIN_CLIENT_TIMEOUT_MS: u64 = 6000;

pub(in crate::jobs) struct JobInputs {
    job: JobId,
    /// The most bytes in one answer.
    chunk_bytes: usize,
    script: Option<StoredFile>,
    stdin: Option<Stdin>,
}

#[derive(Clone, Copy)]
struct StoredFile {
    id: FileId,
    /// How much of the file is durable.
    size_bytes: u64,
}

struct Stdin {
    file: StoredFile,
    /// How much has been taken in, durable or not.
    staged_bytes: u64,
    /// The furthest offset that any host has asked for. The client may not run far ahead of it.
    requested: u64,
    /// The hosts that have had all there is, with what they have asked for.
    waiting: BTreeMap<HostId, InputRequest>,
    client_timeout_ms: u64,
    /// When to give up on the client. `None` once the input has ended or been cut.
    deadline: Option<MonoTime>,
}

impl JobInputs {
    pub(in crate::jobs) fn new(cx: &Context, job: &JobRecord, exec: &Exec) -> Self {
        let script = match &exec.program {
            Program::Script(script, _) => {
                Some(StoredFile { id: (*script.blake3).into(), size_bytes: script.size_bytes })
            }
            Program::Shell(_) | Program::Argv(_) => None,
        };
        let stdin = exec.stdin.then(|| {
            let id = input_of(job.input_of.unwrap_or(job.id));
            // The job's record is not rewritten while its input grows.
            let stored = cx.store.get(FILES, id).ok().flatten();
            let size_bytes = stored.map_or(job.input_bytes, |file| file.size_bytes);
            let client_timeout_ms = job.timeouts.lost_after_ms.max(MIN_CLIENT_TIMEOUT_MS);
            Stdin {
                file: StoredFile { id, size_bytes },
                staged_bytes: size_bytes,
                requested: 0,
                waiting: BTreeMap::new(),
                client_timeout_ms,
                deadline: job.input_end.is_none().then(|| cx.now.steady.plus_ms(client_timeout_ms)),
            }
        });
        Self { job: job.id, chunk_bytes: exec.output_budget.input_bytes, script, stdin }
    }

    pub(in crate::jobs) fn files(&self) -> impl Iterator<Item = FileId> {
        self.script.iter().chain(self.stdin.iter().map(|stdin| &stdin.file)).map(|file| file.id)
    }

    pub(in crate::jobs) fn deadline(&self) -> Option<MonoTime> {
        self.stdin.as_ref()?.deadline
    }

    /// The size of the stdin, while its client may send more.
    pub(in crate::jobs) fn open_bytes(&self) -> Option<u64> {
        self.stdin.as_ref().filter(|stdin| stdin.deadline.is_some()).map(|stdin| stdin.staged_bytes)
    }

    /// Says why to cut the stdin, if its client has been silent for too long.
    pub(in crate::jobs) fn overdue(&self, now: MonoTime) -> Option<String> {
        let stdin = self
            .stdin
            .as_ref()
            .filter(|stdin| stdin.deadline.is_some_and(|deadline| deadline <= now))?;
        Some(format!(
            "the client was out of touch for {}",
            format_duration(stdin.client_timeout_ms)
        ))
    }

    pub(in crate::jobs) fn touch(&mut self, now: MonoTime) -> Option<OpenInput> {
        let stdin = self.open_stdin()?;
        stdin.deadline = Some(now.plus_ms(stdin.client_timeout_ms));
        Some(OpenInput {
            file: stdin.file.id,
            stored_bytes: stdin.file.size_bytes,
            requested: Some(stdin.requested),
        })
    }

    /// Adds bytes to an open stdin, and perhaps ends it. Hosts get them once they are durable.
    pub(in crate::jobs) fn append(
        &mut self,
        cx: &mut Context,
        job: &mut JobRecord,
        bytes: &[u8],
        end: Option<InputEnd>,
    ) {
        let Some(stdin) = self.open_stdin() else { return };
        if !bytes.is_empty() {
            cx.stage_all(write_file(stdin.file.id, stdin.staged_bytes, bytes));
            stdin.staged_bytes += bytes.len() as u64;
            cx.stage(FileRecord::usable(stdin.file.id, stdin.staged_bytes, cx.now.wall).put());
        }
        job.input_bytes = stdin.staged_bytes;
        if end.is_some() {
            stdin.deadline = None;
            job.input_end = end;
            cx.stage(JOBS.put(job.id, job));
        }
        cx.emit_after_commit(Event::Job(
            job.id,
            JobEvent::InputStored { size_bytes: job.input_bytes },
        ));
    }

    /// Returns the requests that were waiting for more.
    pub(in crate::jobs) fn handle_stored(
        &mut self,
        size_bytes: u64,
    ) -> BTreeMap<HostId, InputRequest> {
        let Some(stdin) = &mut self.stdin else { return BTreeMap::new() };
        stdin.file.size_bytes = size_bytes;
        std::mem::take(&mut stdin.waiting)
    }

    /// Answers a running host's request, now or when there is more.
    pub(in crate::jobs) fn serve(
        &mut self,
        cx: &mut Context,
        job: &JobRecord,
        host: HostId,
        request: InputRequest,
    ) {
        let (file, end) = match (request.source, self.script, &mut self.stdin) {
            (InputSource::Script, Some(script), _) => (script, Some(InputEnd::Complete)),
            (InputSource::Stdin, _, Some(stdin)) => {
                if request.offset > stdin.requested {
                    stdin.requested = request.offset;
                    cx.effect(Effect::JobUpdate(
                        job.id,
                        JobUpdate::InputRequested { offset: request.offset },
                    ));
                }
                let end =
                    job.input_end.clone().filter(|_| stdin.file.size_bytes == stdin.staged_bytes);
                if request.offset >= stdin.file.size_bytes && end.is_none() {
                    stdin.waiting.insert(host, request);
                    return;
                }
                (stdin.file, end)
            }
            _ => return,
        };
        let length = file.size_bytes.saturating_sub(request.offset).min(self.chunk_bytes as u64);
        let read = if length > 0 {
            read_file(&*cx.store, file.id, request.offset, length as usize)
        } else {
            Ok(Vec::new())
        };
        let chunk = match read {
            Ok(bytes) if bytes.len() as u64 == length => {
                let is_last = request.offset + length >= file.size_bytes;
                InputChunk { request, bytes: bytes.into(), end: end.filter(|_| is_last) }
            }
            Ok(_) => cut(request, "the master's copy is cut short".into()),
            Err(error) => cut(request, format!("the master cannot read its copy: {error}")),
        };
        cx.send(host, Down::Input { job: job.id, chunk });
    }

    /// The job has ended. Its lost hosts may still wait for more input, and are told that none will come.
    pub(in crate::jobs) fn close(self, cx: &mut Context) {
        for (host, request) in self.stdin.into_iter().flat_map(|stdin| stdin.waiting) {
            if matches!(cx.store.get(LOST, (self.job, host)), Ok(Some(_))) {
                refuse_given_up(cx, self.job, host, request);
            }
        }
    }

    fn open_stdin(&mut self) -> Option<&mut Stdin> {
        self.stdin.as_mut().filter(|stdin| stdin.deadline.is_some())
    }
}

/// A lost host's task may still be running, and must not wait for ever.
pub(in crate::jobs) fn refuse_given_up(
    cx: &mut Context,
    job: JobId,
    host: HostId,
    request: InputRequest,
) {
    cx.send(
        host,
        Down::Input { job, chunk: cut(request, "the job had given up on this host".into()) },
    );
}

fn cut(request: InputRequest, reason: String) -> InputChunk {
    InputChunk { request, bytes: Bytes::new(), end: Some(InputEnd::Cut(reason)) }
}
