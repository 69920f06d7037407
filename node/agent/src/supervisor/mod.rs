//! The supervisor: a small process that owns one task at a time, so that the task outlives its agent.
//!
//! Starting a supervisor costs more than most commands do, so one that has no process left below it takes
//! the next task. A supervisor has a single thread, which lets it fork safely.
//!
//! `pool` is the agent's side, and `protocol` and `files` are shared. The rest runs in the supervisor.

pub(crate) mod agent_link;
mod capture;
mod files;
pub(crate) mod launch;
pub(crate) mod pool;
pub(crate) mod protocol;
mod script;
mod stdin;
mod task;

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use covey_agent_core::RunId;
use covey_base::{disk, frame};
use covey_report::Outcome;

use self::agent_link::{AgentEvent, AgentLink};
use self::capture::{Capture, FinalOutput};
use self::protocol::{Assignment, FromSupervisor, StoredResult, ToSupervisor};
use crate::os::{self, Listener, ProcessTree};
use crate::spool;

/// The first argument with which an agent starts this program as a supervisor.
pub const SUPERVISE: &str = "supervise";

/// Runs a supervisor. Call it before anything is opened, and before any thread is started.
pub fn supervise() -> anyhow::Result<()> {
    let inherited = os::become_supervisor().context("only an agent starts a supervisor")?;
    let mut run =
        files::first_run_of(&inherited.name).context("its socket has no supervisor's name")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let mut agent = AgentLink::new(Listener::new(inherited)?);
        let mut processes = ProcessTree::new()?;
        os::trim_heap();
        while let Some(assignment) = next_assignment(&mut agent).await {
            let mut capture = Capture::new(&assignment);
            let (outcome, stdin) =
                task::run(&mut agent, &mut processes, &mut capture, &assignment).await;
            processes.release();
            let reusable = !processes.reap().any_left && !capture.is_open();
            let mut output = capture.final_output();
            // The agent that has recorded a terminal may have died since.
            if assignment.terminal.is_some() {
                output.sizes = spool::sizes(&spool::job_folder(Path::new(""), assignment.job));
            }
            let taken = tokio::select! {
                taken = hand_over(&mut agent, run, outcome, output, reusable) => taken,
                never = capture.discard() => match never {},
            };
            if !taken || !reusable {
                drop(agent);
                linger(capture, stdin, processes).await;
                return Ok(());
            }
            run = run.next();
        }
        // Leave proof that this run never got a command. If the agent dismissed this supervisor, it has
        // removed the socket, and nothing is left behind.
        _ = std::fs::rename(files::socket(run), files::unused_marker(run));
        Ok(())
    });
    // On Windows, a thread may still be waiting to write to a daemon's stdin.
    runtime.shutdown_background();
    ended
}

async fn next_assignment(agent: &mut AgentLink) -> Option<Assignment> {
    loop {
        match agent.next().await {
            AgentEvent::Message(ToSupervisor::Run(assignment)) => return Some(*assignment),
            AgentEvent::Gone => return None,
            AgentEvent::Message(_) | AgentEvent::Connected => {}
        }
    }
}

/// Gives the result to the agent, or else leaves it on disk. Returns whether an agent took it.
async fn hand_over(
    agent: &mut AgentLink,
    run: RunId,
    outcome: Outcome,
    FinalOutput { sizes, unsent, tails }: FinalOutput,
    reusable: bool,
) -> bool {
    let outcome = Box::new(outcome.with_output_bytes(sizes));
    let mut chunks = unsent;
    loop {
        if agent.is_connected() {
            for chunk in chunks {
                agent.send(&FromSupervisor::Output(chunk));
            }
            agent.send(&FromSupervisor::Ended { outcome: outcome.clone(), reusable });
            loop {
                match agent.next().await {
                    AgentEvent::Message(ToSupervisor::Done) => return true,
                    AgentEvent::Gone => break,
                    AgentEvent::Message(_) | AgentEvent::Connected => {}
                }
            }
        }
        chunks = tails.clone();
        let stored =
            frame::encode(&StoredResult { outcome: outcome.clone(), tails: tails.clone() });
        // On a full disk the supervisor waits for an agent, unless its socket is gone and none can come.
        if !files::socket(run).exists()
            || disk::replace(&files::result(run), &stored, 0o600).is_ok()
        {
            return false;
        }
        _ = tokio::time::timeout(Duration::from_secs(5), agent.next()).await;
    }
}

/// Stays as long as the task's daemons hold its pipes: a write to a closed one would kill them,
/// and a read of one would pass for the end of the input.
async fn linger(mut capture: Capture, mut stdin: Option<os::Input>, mut processes: ProcessTree) {
    os::trim_heap();
    let mut any_left = processes.reap().any_left;
    while capture.is_open() || (any_left && stdin.is_some()) {
        let readers_gone = async {
            os::readers_gone(stdin.as_ref()?).await;
            Some(())
        };
        tokio::select! {
            () = capture.discard_some() => {}
            () = processes.changed() => any_left = processes.reap().any_left,
            Some(()) = readers_gone => stdin = None,
        }
    }
}
