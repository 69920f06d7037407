//! A push, on one of its targets. The host downloads the payload, and then uploads it to its peers until
//! the master releases the job.

use std::time::Duration;

use covey_report::{Outcome, Reason, Status};
use covey_spec::WriteOptions;
use covey_types::{HostId, JobId};
use covey_wire::{Peer, Up};

use super::prepared::{Prepared, expand_path};
use super::{Liveness, MAX_HELD_MESSAGES, upgrade};
use crate::admission::Admitted;
use crate::context::{Context, cannot_start};
use crate::defect::Defect;
use crate::journal::Stage;
use crate::timers::Timer;
use crate::{Effect, JournalWritten, WriteId};

/// How long a finished push goes on uploading when no master is there to release it.
const UPLOAD_WITHOUT_MASTER: Duration = Duration::from_secs(600);
/// No policy has a say in a program that is only staged, so it must not be able to fill the disk.
const MAX_PROGRAM_BYTES: u64 = 512 << 20;
const MAX_PROGRAM_LISTING_BYTES: u64 = 1024;

#[derive(Debug)]
pub enum PushEffect {
    /// Start the transfer, which answers with exactly one [`PushEvent::Finished`]. For a push that is
    /// `for_upgrade`, the driver chooses the destination and the basis.
    Start(Box<Prepared<covey_spec::Push>>),
    /// More hosts to download from, and the signed ticket to show them.
    AddUploaders {
        ticket: Vec<u8>,
        uploaders: Vec<Peer>,
    },
    BanPeer(HostId),
    SetRate(Option<u64>),
    /// Answer with [`PushEvent::Progress`].
    ReadProgress,
    /// With `discard`, the staged bytes are removed too.
    Cancel {
        discard: bool,
    },
    /// Drop the transfer. One that has not finished finishes as cancelled.
    Stop,
}

#[derive(Debug)]
pub enum PushEvent {
    Progress {
        done_bytes: u64,
    },
    /// In a push with a window: the host has this many of the first pieces.
    Stored(u32),
    /// This uploader is dead, slow or lying.
    ReplaceUploader(HostId),
    /// No pieces are arriving.
    Starved {
        done_bytes: u64,
    },
    Finished(Box<Outcome>),
}

pub(super) struct Push {
    job: JobId,
    state: State,
    /// The last [`PushEvent::Stored`], which is repeated in case the master has missed it.
    stored_pieces: Option<u32>,
    /// An earlier agent began this push, whose source has a window and may have let go of what this host lacks.
    is_interrupted: bool,
    /// The payload is an artifact, which the host's store serves to peers.
    is_of_artifact: bool,
}

enum State {
    Journalling(Box<Pending>),
    Downloading,
    /// The payload has landed, and peers may still need it.
    Uploading,
}

/// A push whose record is on its way to the disk, and what the master has sent meanwhile.
struct Pending {
    prepared: Box<Prepared<covey_spec::Push>>,
    write: WriteId,
    held: Vec<PushEffect>,
    /// A cancel, with its `discard`. The transfer still starts, since it may have staging to remove.
    cancel: Option<bool>,
    is_released: bool,
}

impl Push {
    pub(super) fn start(
        cx: &mut Context,
        mut admitted: Admitted,
        mut push: covey_spec::Push,
    ) -> Result<Self, Box<Outcome>> {
        let spec = &admitted.spec;
        let Some(payload) = &push.shape else {
            return Err(cannot_start("the job does not say what it sends").into());
        };
        if push.for_upgrade {
            if spec.run_as.is_some() {
                return Err(upgrade::failed("an upgrade runs as the agent's own user").into());
            }
            if payload.data_bytes > MAX_PROGRAM_BYTES
                || push.has_window()
                || payload.listing.size_bytes() > MAX_PROGRAM_LISTING_BYTES
            {
                return Err(
                    upgrade::failed("a program must be one file, of at most 512 MiB").into()
                );
            }
            // The job has no say in where the file lands, or how: a policy's `upgrade` allows no more.
            push.dest.clear();
            push.read_options = Default::default();
            push.write_options = WriteOptions { mode: Some(0o700), ..WriteOptions::default() };
            admitted.secrets = Default::default();
        } else {
            push.dest = expand_path(cx, spec, &push.dest).map_err(cannot_start)?;
            let WriteOptions { basis, link_dest, .. } = &mut push.write_options;
            for glob in basis.iter_mut().chain(link_dest) {
                *glob = expand_path(cx, spec, glob).map_err(cannot_start)?;
            }
        }
        let job = admitted.spec.id;
        // A host that is also the source has noted the job in that role.
        let is_interrupted = push.has_window()
            && push.from.host != Some(cx.config.host)
            && cx.journal.stage(job) == Some(&Stage::Repeatable);
        let cancel = is_interrupted.then_some(push.is_stream());
        let is_of_artifact = push.artifact.is_some();
        let pending = Pending {
            prepared: Prepared::new(cx, admitted, push),
            write: cx.journal.set_durable(job, Stage::Receiving),
            held: Vec::new(),
            cancel,
            is_released: false,
        };
        cx.timers.join_progress_round(cx.now.steady, job);
        let mut push = Self {
            job,
            state: State::Journalling(pending.into()),
            stored_pieces: None,
            is_interrupted,
            is_of_artifact,
        };
        if cx.defect.is(Defect::StartsBeforeJournal) {
            _ = push.start_transfer(cx);
        }
        Ok(push)
    }

    pub(super) fn handle_written(&mut self, cx: &mut Context, written: JournalWritten) -> Liveness {
        if !matches!(&self.state, State::Journalling(pending) if pending.write == written.id) {
            return Liveness::Live;
        }
        match written.result {
            Ok(()) => self.start_transfer(cx),
            Err(error) => {
                cx.refuse(self.job, cannot_start(error));
                Liveness::Over
            }
        }
    }

    pub(super) fn handle_event(&mut self, cx: &mut Context, event: PushEvent) -> Liveness {
        let job = self.job;
        match event {
            PushEvent::Progress { done_bytes } => {
                cx.send(Up::Progress { job, done_bytes, total_bytes: 0 });
                if let Some(pieces) = self.stored_pieces {
                    cx.send(Up::Stored { job, pieces });
                }
            }
            PushEvent::Stored(pieces) => {
                self.stored_pieces = Some(pieces);
                cx.send(Up::Stored { job, pieces });
            }
            PushEvent::ReplaceUploader(uploader) => cx.send(Up::ReplaceUploader { job, uploader }),
            PushEvent::Starved { done_bytes } => cx.send(Up::Starved { job, done_bytes }),
            PushEvent::Finished(outcome)
                if self.is_interrupted && outcome.status == Status::Cancelled =>
            {
                let error = "its agent restarted, and a stream or a --live push cannot be resumed";
                cx.finish(job, Outcome::failed(error).with_code(Reason::TransferStalled));
                return self.stop(cx);
            }
            PushEvent::Finished(outcome) => {
                let has_landed = outcome.status == Status::Ok;
                cx.finish(job, *outcome);
                if !has_landed || self.is_of_artifact {
                    return self.stop(cx);
                }
                self.state = State::Uploading;
                return self.upload_while_master_is_heard(cx);
            }
        }
        Liveness::Live
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context) -> Liveness {
        let job = self.job;
        match self.state {
            State::Journalling(_) => cx.send(Up::Progress { job, done_bytes: 0, total_bytes: 0 }),
            State::Downloading => self.emit(cx, PushEffect::ReadProgress),
            State::Uploading => return self.upload_while_master_is_heard(cx),
        }
        cx.timers.repeat_progress(cx.now.steady, job);
        Liveness::Live
    }

    /// Passes word about the push's peers to the transfer, now or when it starts.
    pub(super) fn steer(&mut self, cx: &mut Context, effect: PushEffect) {
        match &mut self.state {
            State::Journalling(pending) if pending.held.len() >= MAX_HELD_MESSAGES => {}
            State::Journalling(pending) => pending.held.push(effect),
            State::Downloading | State::Uploading => self.emit(cx, effect),
        }
    }

    pub(super) fn cancel(&mut self, cx: &mut Context, discard: bool) {
        match &mut self.state {
            State::Journalling(pending) => pending.cancel = Some(discard),
            State::Downloading | State::Uploading => self.emit(cx, PushEffect::Cancel { discard }),
        }
    }

    pub(super) fn release(&mut self, cx: &mut Context) -> Liveness {
        let State::Journalling(pending) = &mut self.state else { return self.stop(cx) };
        pending.is_released = true;
        Liveness::Live
    }

    fn start_transfer(&mut self, cx: &mut Context) -> Liveness {
        let State::Journalling(pending) = std::mem::replace(&mut self.state, State::Downloading)
        else {
            unreachable!("a push starts its transfer once");
        };
        self.emit(cx, PushEffect::Start(pending.prepared));
        if let Some(discard) = pending.cancel {
            self.emit(cx, PushEffect::Cancel { discard });
        }
        for effect in pending.held {
            self.emit(cx, effect);
        }
        if pending.is_released { self.stop(cx) } else { Liveness::Live }
    }

    fn upload_while_master_is_heard(&self, cx: &mut Context) -> Liveness {
        let give_up_at = cx.session.last_heard_at() + UPLOAD_WITHOUT_MASTER;
        if cx.now.steady >= give_up_at {
            return self.stop(cx);
        }
        cx.timers.set(Timer::Job(self.job), give_up_at);
        Liveness::Live
    }

    fn stop(&self, cx: &mut Context) -> Liveness {
        self.emit(cx, PushEffect::Stop);
        Liveness::Over
    }

    fn emit(&self, cx: &mut Context, effect: PushEffect) {
        cx.emit(Effect::Push { job: self.job, effect });
    }
}

/// Handles an event for a push that is not live. One that was released while it was downloading still
/// reports how it ended, and the journal must have that.
pub(super) fn handle_stray_event(cx: &mut Context, job: JobId, event: PushEvent) {
    if let PushEvent::Finished(outcome) = event
        && cx.journal.stage(job) == Some(&Stage::Receiving)
    {
        cx.finish(job, *outcome);
    }
}

#[cfg(test)]
mod tests {
    use covey_spec::Operation;
    use covey_wire::Down;

    use super::*;
    use crate::Input;
    use crate::testing::*;

    fn downloading() -> Host {
        let mut host = Host::new();
        host.start(&spec(JOB, push(None)));
        host.assert_quiet();
        host.flush_journal();
        assert_eq!(host.take(), ["push Start"]);
        host
    }

    fn finish(host: &mut Host, outcome: Outcome) {
        host.input(Input::Push { job: JOB, event: PushEvent::Finished(outcome.into()) });
    }

    fn started(host: &mut Host) -> covey_spec::Push {
        host.flush_journal();
        match host.effects.pop() {
            Some(Effect::Push { effect: PushEffect::Start(prepared), .. }) => prepared.operation,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_push_that_has_landed_uploads_until_it_is_released() {
        let mut host = downloading();
        finish(&mut host, Outcome::ok());
        host.receive(Down::Recorded { job: JOB });
        host.connect();
        host.receive(Down::Release { job: JOB });
        assert_eq!(host.take(), ["result 1 ok", "hello [1]", "push Stop"]);
    }

    #[test]
    fn uploading_ends_after_ten_minutes_without_a_master() {
        let mut host = downloading();
        finish(&mut host, Outcome::ok());
        host.wait(500_000);
        host.receive(Down::Heartbeat { now_ms: 1 });
        host.wait(599_999);
        assert_eq!(host.take(), ["result 1 ok"]);
        host.wait(1);
        assert_eq!(host.take(), ["push Stop"]);
    }

    #[test]
    fn a_cancel_that_comes_before_the_record_is_durable_reaches_the_transfer() {
        let mut host = Host::new();
        host.start(&spec(JOB, push(None)));
        host.receive(Down::Cancel { job: JOB, discard: true });
        host.receive(Down::Release { job: JOB });
        host.flush_journal();
        finish(&mut host, Outcome::cancelled());
        assert_eq!(
            host.take(),
            ["push Start", "push Cancel", "push Stop", "result 1 cancelled Cancelled"]
        );
    }

    #[test]
    fn an_interrupted_push_starts_over_and_a_finished_one_does_not() {
        let mut host = downloading();
        host.restart();
        host.start(&spec(JOB, push(None)));
        host.flush_journal();
        assert_eq!(host.take(), ["hello []", "push Start"]);
        finish(&mut host, Outcome::ok());
        host.flush_journal();
        host.restart();
        host.start(&spec(JOB, push(None)));
        host.flush_journal();
        assert_eq!(host.take(), ["hello [1]", "result 1 ok"]);
    }

    #[test]
    fn a_destination_gets_this_hosts_values_and_a_program_gets_none() {
        let mut host = Host::new();
        host.start(&spec(JOB, push(None)));
        assert_eq!(started(&mut host).dest, "/srv/web1");

        let Operation::Push(plain) = push(None) else { unreachable!() };
        let write_options =
            WriteOptions { delete: true, mode: Some(0o4755), ..WriteOptions::default() };
        let program = covey_spec::Push { for_upgrade: true, write_options, ..plain };
        host.start(&spec(JobId(2), Operation::Push(program)));
        let staged = started(&mut host);
        assert_eq!(staged.dest, "");
        assert_eq!(
            staged.write_options,
            WriteOptions { mode: Some(0o700), ..WriteOptions::default() }
        );
    }
}
