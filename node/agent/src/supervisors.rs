//! The agent's side of its supervisors: it starts them, and finds them again after a restart.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_base::{disk, frame};
use tokio::sync::mpsc;

use crate::os::{Socket, Sockets};
use crate::supervisor::SUPERVISE;
use crate::supervisor::protocol::{Channel, Ending, Order, Turn};
use crate::tasks::News;

/// Dropping it lets an idle supervisor exit, and leaves a busy one to finish.
pub(crate) struct Supervisor {
    pub(crate) turn: Turn,
    /// Orders answer the supervisor's own requests or are paced, which bounds this queue.
    pub(crate) orders: mpsc::UnboundedSender<Order>,
}

pub(crate) struct Supervisors {
    data: PathBuf,
    sockets: Sockets,
    idle: Option<Supervisor>,
    news: mpsc::UnboundedSender<News>,
}

impl Supervisors {
    /// Clears away what is not of the supervisors `in_use`.
    pub(crate) fn open(
        data: &Path,
        in_use: &[Turn],
        news: mpsc::UnboundedSender<News>,
    ) -> anyhow::Result<Self> {
        let path = data.join(Turn::FOLDER);
        disk::create_private_folder(&path)?;
        for entry in fs::read_dir(&path)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            // A name with a leading dot may be an ending that is being written at this moment.
            if !in_use
                .iter()
                .any(|turn| name.starts_with(&turn.socket_name()) || name.starts_with('.'))
            {
                _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self { data: data.into(), sockets: Sockets::open(&path)?, idle: None, news })
    }

    /// The idle supervisor, or else a new one.
    pub(crate) fn take(&mut self) -> anyhow::Result<Supervisor> {
        if let Some(idle) = self.idle.take().filter(|idle| !idle.orders.is_closed()) {
            return Ok(idle);
        }
        let turn = Turn::first(covey_base::random_u64());
        let socket = self.sockets.start(SUPERVISE, &self.data, &turn.socket_name());
        let socket =
            socket.inspect_err(|_| _ = fs::remove_file(self.data.join(turn.socket_path())));
        Ok(self.attend(turn, Some(socket.context("cannot start a supervisor")?)))
    }

    /// Has one ready, so that the first command does not wait for it.
    pub(crate) fn warm_up(&mut self) {
        self.idle = self.take().ok();
    }

    /// Takes up a supervisor that an earlier agent started.
    pub(crate) fn find(&self, turn: Turn) -> Supervisor {
        self.attend(turn, self.sockets.connect(&turn.socket_name()).ok())
    }

    /// Takes back a supervisor whose result is in the journal.
    pub(crate) fn release(&mut self, Supervisor { turn, orders }: Supervisor, reusable: bool) {
        _ = orders.send(Order::Done);
        if reusable && self.idle.as_ref().is_none_or(|idle| idle.orders.is_closed()) {
            self.idle = Some(Supervisor { turn: turn.next(), orders });
        } else {
            for path in [turn.socket_path(), turn.ending_path(), turn.unused_path()] {
                _ = fs::remove_file(self.data.join(path));
            }
        }
    }

    pub(crate) fn ending(&self, turn: Turn) -> Option<Ending> {
        frame::decode(&fs::read(self.data.join(turn.ending_path())).ok()?).ok()
    }

    pub(crate) fn was_unused(&self, turn: Turn) -> bool {
        self.data.join(turn.unused_path()).exists()
    }

    fn attend(&self, turn: Turn, socket: Option<Socket>) -> Supervisor {
        let id = turn.supervisor;
        let (orders, mut queue) = mpsc::unbounded_channel();
        let news = self.news.clone();
        tokio::spawn(async move {
            if let Some(mut channel) = socket.map(Channel::new) {
                loop {
                    tokio::select! {
                        order = queue.recv() => match order {
                            Some(order) => channel.send(&order),
                            None => return,
                        },
                        report = channel.receive() => match report {
                            Some(report) => _ = news.send(News::Report(id, report)),
                            None => break,
                        },
                    }
                }
            }
            _ = news.send(News::Gone(id));
        });
        Supervisor { turn, orders }
    }
}
