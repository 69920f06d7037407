//! The supervisor: a small process that owns one task at a time, so that the task outlives its agent.
//!
//! Starting one costs more than most commands do, so one that has nothing left below it takes the
//! next task. It has a single thread, which lets it fork safely.

mod agent;
mod capture;
mod launch;
pub(crate) mod protocol;
mod script;
mod stdin;
mod task;

use std::time::Duration;

use anyhow::Context;
use covey_base::{disk, frame};
use covey_report::Outcome;

use self::agent::{Agent, Heard};
use self::capture::Capture;
use self::protocol::{Assignment, Ending, Order, Report, Turn};
use crate::os::{self, Family, Listener};

/// The first argument with which an agent starts this program as a supervisor.
pub const SUPERVISE: &str = "supervise";

/// Runs a supervisor. Call it before anything is opened, and before any thread is started.
pub fn supervise() -> anyhow::Result<()> {
    let inherited = os::become_supervisor().context("only an agent starts a supervisor")?;
    let mut turn = Turn::of(&inherited.name).context("its socket has no supervisor's name")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let (mut agent, mut family) = (Agent::new(Listener::new(inherited)?), Family::new()?);
        os::trim_heap();
        while let Some(assignment) = next_assignment(&mut agent).await {
            let mut capture = Capture::new(&assignment);
            let (outcome, stdin) =
                task::run(&mut agent, &mut family, &mut capture, &assignment).await;
            family.release();
            let reusable = !family.reap().any_left && !capture.is_open();
            let taken = tokio::select! {
                taken = hand_over(&mut agent, turn, outcome, capture.ending(), reusable) => taken,
                never = capture.discard() => match never {},
            };
            if !taken || !reusable {
                drop(agent);
                linger(capture, stdin, family).await;
                return Ok(());
            }
            turn = turn.next();
        }
        // An agent that has dismissed it has removed the socket, and then nothing is left behind.
        _ = std::fs::rename(turn.socket_path(), turn.unused_path());
        Ok(())
    });
    // On Windows, a thread may still be waiting to write to a daemon's stdin.
    runtime.shutdown_background();
    ended
}

async fn next_assignment(agent: &mut Agent) -> Option<Assignment> {
    loop {
        match agent.next().await {
            Heard::Order(Order::Run(assignment)) => return Some(*assignment),
            Heard::Gone => return None,
            Heard::Order(_) | Heard::Connected => {}
        }
    }
}

/// Gives the result to the agent, or else leaves it on disk. Says whether an agent took it.
async fn hand_over(
    agent: &mut Agent,
    turn: Turn,
    outcome: Outcome,
    capture::Ending { sizes, lacking, tails }: capture::Ending,
    reusable: bool,
) -> bool {
    let outcome = Box::new(outcome.with_output_bytes(sizes));
    let mut pieces = lacking;
    loop {
        if agent.is_connected() {
            pieces.into_iter().for_each(|piece| agent.send(&Report::Output(piece)));
            agent.send(&Report::Ended { outcome: outcome.clone(), reusable });
            loop {
                match agent.next().await {
                    Heard::Order(Order::Done) => return true,
                    Heard::Gone => break,
                    Heard::Order(_) | Heard::Connected => {}
                }
            }
        }
        pieces = tails.clone();
        let ending = frame::encode(&Ending { outcome: outcome.clone(), tails: tails.clone() });
        // With a full disk it waits for an agent. With its socket gone, none will come.
        if !turn.socket_path().exists()
            || disk::replace(&turn.ending_path(), &ending, 0o600).is_ok()
        {
            return false;
        }
        _ = tokio::time::timeout(Duration::from_secs(5), agent.next()).await;
    }
}

/// Stays as long as the task's daemons hold its pipes: a write to a closed one would kill them,
/// and a read of one would pass for the end of the input.
async fn linger(mut capture: Capture, mut stdin: Option<os::Input>, mut family: Family) {
    os::trim_heap();
    let mut any_left = family.reap().any_left;
    while capture.is_open() || (any_left && stdin.is_some()) {
        let readers_gone = async {
            os::readers_gone(stdin.as_ref()?).await;
            Some(())
        };
        tokio::select! {
            () = capture.discard_some() => {}
            () = family.changed() => any_left = family.reap().any_left,
            Some(()) = readers_gone => stdin = None,
        }
    }
}
