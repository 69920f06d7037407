//! The agent's side of its supervisors: it starts them, keeps one idle, and finds them again after a restart.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_agent_core::RunId;
use covey_base::{disk, frame};
use tokio::sync::mpsc;

use super::protocol::{Channel, StoredResult, ToSupervisor};
use super::{SUPERVISE, files};
use crate::driver::{Event, EventSender};
use crate::os::{Socket, Sockets};

/// The handle of a supervisor. Dropping it lets an idle supervisor exit, and leaves a busy one to finish.
pub(crate) struct Supervisor {
    run: RunId,
    /// Messages answer the supervisor's own requests or are paced, which bounds this queue.
    messages: mpsc::UnboundedSender<ToSupervisor>,
}

impl Supervisor {
    /// The command that the supervisor has, or will get next.
    pub(crate) fn run(&self) -> RunId {
        self.run
    }

    /// A message to a supervisor that has gone is dropped. Its going is reported as an event.
    pub(crate) fn send(&self, message: ToSupervisor) {
        _ = self.messages.send(message);
    }

    fn is_alive(&self) -> bool {
        !self.messages.is_closed()
    }
}

pub(crate) struct SupervisorPool {
    data: PathBuf,
    sockets: Sockets,
    idle: Option<Supervisor>,
    events: EventSender,
}

impl SupervisorPool {
    pub(crate) fn open(data: &Path, events: EventSender) -> anyhow::Result<Self> {
        let folder = data.join(files::FOLDER);
        disk::create_private_folder(&folder)?;
        Ok(Self { data: data.into(), sockets: Sockets::open(&folder)?, idle: None, events })
    }

    /// Removes the files of every supervisor but those `in_use`.
    pub(crate) fn remove_stray_files(&self, in_use: &[RunId]) {
        for entry in fs::read_dir(self.data.join(files::FOLDER)).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            // A name with a leading dot may be a result that is being written at this moment.
            let may_be_of =
                |&run: &RunId| name.starts_with(&files::socket_name(run)) || name.starts_with('.');
            if !in_use.iter().any(may_be_of) {
                _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Returns the idle supervisor, or else starts a new one.
    pub(crate) fn take(&mut self) -> anyhow::Result<Supervisor> {
        if let Some(idle) = self.idle.take().filter(Supervisor::is_alive) {
            return Ok(idle);
        }
        let run = RunId::first(covey_base::random_u64());
        let socket = self.sockets.start(SUPERVISE, &self.data, &files::socket_name(run));
        if socket.is_err() {
            _ = fs::remove_file(self.data.join(files::socket(run)));
        }
        Ok(self.spawn_link(run, Some(socket.context("cannot start a supervisor")?)))
    }

    /// Starts an idle supervisor, so that the first command does not wait for one.
    pub(crate) fn warm_up(&mut self) {
        self.idle = self.take().ok();
    }

    /// Reconnects to a supervisor that an earlier agent started.
    pub(crate) fn adopt(&self, run: RunId) -> Supervisor {
        self.spawn_link(run, self.sockets.connect(&files::socket_name(run)).ok())
    }

    /// Takes back a supervisor whose result is in the journal, and keeps it if there is no idle one.
    pub(crate) fn recycle(&mut self, supervisor: Supervisor) {
        if self.idle.as_ref().is_some_and(Supervisor::is_alive) {
            return self.dismiss(supervisor);
        }
        supervisor.send(ToSupervisor::Done);
        self.idle = Some(Supervisor { run: supervisor.run.next(), ..supervisor });
    }

    /// Lets a supervisor exit, and removes its files.
    pub(crate) fn dismiss(&self, supervisor: Supervisor) {
        supervisor.send(ToSupervisor::Done);
        let run = supervisor.run;
        for path in [
            files::socket(run),
            files::result(run),
            files::unused_marker(run),
            files::stream_pipe(run),
        ] {
            _ = fs::remove_file(self.data.join(path));
        }
    }

    /// Makes a named pipe for a producer's stdout. Returns its path as the supervisor sees it, and its two ends.
    pub(crate) fn make_stream_pipe(
        &self,
        supervisor: &Supervisor,
    ) -> std::io::Result<(PathBuf, (fs::File, fs::File))> {
        let path = files::stream_pipe(supervisor.run);
        crate::os::make_named_pipe(&self.data.join(&path)).map(|ends| (path, ends))
    }

    pub(crate) fn stored_result(&self, run: RunId) -> Option<StoredResult> {
        frame::decode(&fs::read(self.data.join(files::result(run))).ok()?).ok()
    }

    pub(crate) fn was_unused(&self, run: RunId) -> bool {
        self.data.join(files::unused_marker(run)).exists()
    }

    /// Spawns the task that passes messages to and from a supervisor. Without a socket, it only reports
    /// that the supervisor has gone.
    fn spawn_link(&self, run: RunId, socket: Option<Socket>) -> Supervisor {
        let supervisor = run.supervisor;
        let (messages, mut queue) = mpsc::unbounded_channel();
        let events = self.events.clone();
        tokio::spawn(async move {
            if let Some(mut channel) = socket.map(Channel::new) {
                loop {
                    tokio::select! {
                        message = queue.recv() => match message {
                            Some(message) => channel.send(&message),
                            None => return,
                        },
                        report = channel.receive() => match report {
                            Some(report) => events.send(Event::Supervisor { supervisor, report: Some(report) }),
                            None => break,
                        },
                    }
                }
            }
            events.send(Event::Supervisor { supervisor, report: None });
        });
        Supervisor { run, messages }
    }
}
