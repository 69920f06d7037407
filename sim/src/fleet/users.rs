//! The people who submit jobs, approve them and stop them. Each repeats a call until it has its effect.

use std::time::Duration;

use covey_spec::{JobRequest, Pause};
use covey_swarm::Time;
use covey_types::JobId;

use super::context::Context;
use super::invariant::Invariant;
use super::masters::{LeaderEvent, Masters};
use super::schedule::Event;
use super::work::{Block, Interruption, Request, Review, Submitter, Work};

/// About how often a user looks at a job, and repeats a call that has had no effect.
const LOOK_EVERY: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Person {
    Admin,
    Trainee,
    /// The second person, who submits nothing.
    Reviewer,
}

#[derive(Debug)]
pub(super) struct Call {
    /// The number of the request that the call is about. It is also a submission's idempotency key.
    pub(super) request: usize,
    pub(super) person: Person,
    pub(super) action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    Submit(Box<JobRequest>),
    Approve(JobId),
    Reject(JobId),
    Cancel(JobId),
    Hold(JobId),
    Continue(JobId),
}

/// The answers that users act on.
#[derive(Debug)]
pub(super) enum Answer {
    Accepted(JobId),
    SubmissionRefused(String),
    Approved(JobId),
    Interrupted,
}

#[derive(Debug)]
pub(super) enum UserEvent {
    /// The request's users look at its job, and will look again.
    Look(usize),
    /// The request's interruption has become due.
    Interrupt(usize),
    Answer(usize, Answer),
}

struct Submission {
    request: Request,
    job: Option<JobId>,
    /// An interruption that is due, and has not been answered.
    interruption: Option<Interruption>,
}

#[derive(Default)]
pub(super) struct Users {
    submissions: Vec<Submission>,
}

impl Users {
    /// Returns the request's number. Its `at` counts from `origin`.
    pub(super) fn add(&mut self, cx: &mut Context, origin: Time, request: Request) -> usize {
        let number = self.submissions.len();
        cx.checker.note_request(&request);
        cx.schedule.at(origin + request.at, Event::User(UserEvent::Look(number)));
        self.submissions.push(Submission { request, job: None, interruption: None });
        number
    }

    pub(super) fn job_of(&self, request: usize) -> Option<JobId> {
        self.submissions[request].job
    }

    pub(super) fn unanswered_request(&self) -> Option<usize> {
        self.submissions.iter().position(|submission| submission.job.is_none())
    }

    pub(super) fn handle(&mut self, cx: &mut Context, masters: &Masters, event: UserEvent) {
        match event {
            UserEvent::Look(number) => {
                let job = self.submissions[number].job.and_then(|job| cx.checker.job(job));
                if !job.is_some_and(|job| job.has_ended) {
                    self.act(cx, masters, number);
                    let wait = cx.schedule.around(LOOK_EVERY);
                    cx.schedule.after(wait, Event::User(UserEvent::Look(number)));
                }
            }
            UserEvent::Interrupt(number) => {
                let submission = &mut self.submissions[number];
                submission.interruption = submission.request.interruption.map(|(kind, _)| kind);
                self.act(cx, masters, number);
            }
            UserEvent::Answer(number, answer) => self.handle_answer(cx, number, answer),
        }
    }

    fn handle_answer(&mut self, cx: &mut Context, number: usize, answer: Answer) {
        let submission = &mut self.submissions[number];
        match answer {
            Answer::Accepted(job) => {
                cx.checker.note_accepted(number, job);
                let is_first = submission.job.replace(job).is_none();
                if is_first && let Some((_, after)) = submission.request.interruption {
                    cx.schedule.after(after, Event::User(UserEvent::Interrupt(number)));
                }
            }
            Answer::SubmissionRefused(error) => {
                cx.checker.fail(Invariant::Completion, format!("a request was refused: {error}"));
            }
            Answer::Approved(job) => cx.checker.note_approval_confirmed(job),
            Answer::Interrupted => submission.interruption = None,
        }
    }

    /// Sends the call that is due, to any master that takes itself for the leader.
    fn act(&self, cx: &mut Context, masters: &Masters, number: usize) {
        let leaders = masters.answering(cx);
        let Some(term) = cx.schedule.rng.choice(leaders) else { return };
        let Some((person, action)) = self.submissions[number].next_call(cx) else { return };
        if person == Person::Reviewer && matches!(action, Action::Approve(_)) {
            cx.checker.note_approval_sent(number);
        }
        let call = Call { request: number, person, action };
        cx.schedule.after(Duration::ZERO, Event::Leader(term, LeaderEvent::Call(call)));
    }
}

impl Submission {
    fn next_call(&self, cx: &mut Context) -> Option<(Person, Action)> {
        let submitter = match self.request.submitter {
            Submitter::Admin => Person::Admin,
            Submitter::Trainee => Person::Trainee,
        };
        let Some(job) = self.job else {
            return Some((submitter, Action::Submit(self.request.to_job_request().into())));
        };
        let awaits_approval = cx.checker.job(job).is_some_and(|job| job.awaits_approval);
        match self.interruption {
            Some(Interruption::Cancel) => Some((submitter, Action::Cancel(job))),
            Some(Interruption::Hold) => Some((submitter, Action::Hold(job))),
            // A submitter's own approval must count for nothing, and so must her `job continue`.
            None if awaits_approval && cx.schedule.one_in(4) => {
                let is_approval = cx.schedule.one_in(2);
                Some((
                    submitter,
                    if is_approval { Action::Approve(job) } else { Action::Continue(job) },
                ))
            }
            None if awaits_approval => Some(match self.request.review {
                Review::Approve => (Person::Reviewer, Action::Approve(job)),
                Review::Reject => (Person::Reviewer, Action::Reject(job)),
            }),
            None if self.may_pause() => Some((submitter, Action::Continue(job))),
            None => None,
        }
    }

    fn may_pause(&self) -> bool {
        let has_confirm = |blocks: &[Block]| blocks.iter().any(|it| matches!(it, Block::Confirm));
        self.request.options.pause == Some(Pause::Confirm)
            || matches!(&self.request.work, Work::Flow(blocks) if has_confirm(blocks))
    }
}
