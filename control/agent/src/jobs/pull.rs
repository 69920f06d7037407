//! A pull, on one of the hosts that are pulled from. The host only offers its files: the sink dials it,
//! and reports its result. Reading is safe to repeat, so the offer need not wait for the journal.

use covey_report::Outcome;
use covey_types::{JobId, MonoTime};
use covey_wire::Up;

use super::Liveness;
use super::prepared::{Prepared, expand_path};
use crate::Effect;
use crate::admission::Admitted;
use crate::context::{Context, cannot_start};
use crate::journal::Stage;

#[derive(Debug)]
pub enum PullEffect {
    /// Offer the files to the sink whose key the job names.
    Start(Box<Prepared<covey_spec::Pull>>),
    /// Answer with [`PullEvent::Progress`].
    ReadProgress,
    SetRate(Option<u64>),
    Stop,
}

#[derive(Debug)]
pub enum PullEvent {
    Progress {
        done_bytes: u64,
        total_bytes: u64,
    },
    /// The host cannot serve the sink. The error is in words for the user.
    Failed(String),
}

pub(super) struct Pull {
    job: JobId,
    started_at: MonoTime,
    limit_ms: Option<u64>,
}

impl Pull {
    pub(super) fn start(
        cx: &mut Context,
        admitted: Admitted,
        mut pull: covey_spec::Pull,
    ) -> Result<Self, Box<Outcome>> {
        let spec = &admitted.spec;
        for source in [&mut pull.source].into_iter().chain(&mut pull.more_sources) {
            *source = expand_path(cx, spec, source).map_err(cannot_start)?;
        }
        let offer = Self { job: spec.id, started_at: cx.now.steady, limit_ms: spec.limit_ms };
        cx.journal.note_repeatable(offer.job);
        cx.timers.join_progress_round(cx.now.steady, offer.job);
        let prepared = Prepared::new(cx, admitted, pull);
        offer.emit(cx, PullEffect::Start(prepared));
        Ok(offer)
    }

    pub(super) fn handle_event(&self, cx: &mut Context, event: PullEvent) -> Liveness {
        match event {
            PullEvent::Progress { done_bytes, total_bytes } => {
                cx.send(Up::Progress { job: self.job, done_bytes, total_bytes });
                Liveness::Live
            }
            PullEvent::Failed(error) => {
                cx.finish(self.job, cannot_start(error));
                self.stop(cx)
            }
        }
    }

    pub(super) fn handle_timeout(&self, cx: &mut Context) -> Liveness {
        if let Some(limit_ms) = self.limit_ms
            && cx.now.steady.ms_since(self.started_at) >= limit_ms
        {
            cx.finish(self.job, Outcome::timed_out(limit_ms));
            return self.stop(cx);
        }
        cx.timers.repeat_progress(cx.now.steady, self.job);
        self.emit(cx, PullEffect::ReadProgress);
        Liveness::Live
    }

    pub(super) fn set_rate(&self, cx: &mut Context, bytes_per_second: Option<u64>) {
        self.emit(cx, PullEffect::SetRate(bytes_per_second));
    }

    /// The sink has given the master this host's result, so no later grant may open the offer again.
    pub(super) fn release(&self, cx: &mut Context) -> Liveness {
        cx.journal.set(self.job, Stage::Recorded(None));
        self.stop(cx)
    }

    pub(super) fn stop(&self, cx: &mut Context) -> Liveness {
        self.emit(cx, PullEffect::Stop);
        Liveness::Over
    }

    fn emit(&self, cx: &mut Context, effect: PullEffect) {
        cx.emit(Effect::Pull { job: self.job, effect });
    }
}

#[cfg(test)]
mod tests {
    use covey_spec::JobSpec;
    use covey_wire::Down;

    use crate::testing::*;

    #[test]
    fn a_released_pull_cannot_be_replayed() {
        let mut host = Host::new();
        let job = spec(JOB, pull(None));
        host.start(&job);
        host.start(&job);
        host.receive(Down::Release { job: JOB });
        host.start(&job);
        assert_eq!(host.take(), ["pull Start", "pull Stop", "alarm 1", "result 1 lost HostLost"]);
    }

    #[test]
    fn a_pull_reports_progress_until_its_time_limit() {
        let mut host = Host::new();
        host.start(&JobSpec { limit_ms: Some(700), ..spec(JOB, pull(None)) });
        host.wait(10_000);
        let progress = "pull ReadProgress";
        assert_eq!(
            host.take(),
            ["pull Start", progress, progress, "result 1 timeout TimeLimit", "pull Stop"]
        );
    }

    #[test]
    fn a_cancel_withdraws_the_offer() {
        let mut host = Host::new();
        host.start(&spec(JOB, pull(None)));
        host.receive(Down::Cancel { job: JOB, discard: false });
        host.flush_journal();
        assert_eq!(host.take(), ["pull Start", "pull Stop", "result 1 cancelled Cancelled"]);
    }
}
