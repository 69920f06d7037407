//! An agent that is light enough for thousands to share a process. It has the real agent's link and
//! core, so it enrols, moves between relays and checks its grants as any agent does. Its policy denies
//! every job but a ping and those as `stand-in`, and its journal is kept nowhere.

use anyhow::{Context, bail};
use covey_agent::{Config, Connection, FACTS_EVERY};
use covey_agent_core::{Agent, Effect, HostFacts, Input, JournalWritten, StoredJournal};
use covey_agent_core::{PushEffect, PushEvent};
use covey_report::Outcome;
use tokio::time::{Instant, interval_at};

pub(crate) async fn run(mut config: Config) -> anyhow::Result<()> {
    config.policy = "run_as = ['stand-in']".parse()?;
    let (mut connection, core_config, keys) = Connection::open(&config).await?;
    let mut core = Agent::new(covey_base::now(), core_config, keys, StoredJournal::fresh())?;
    let mut facts_due = interval_at(Instant::now() + FACTS_EVERY, FACTS_EVERY);
    let mut facts: Option<HostFacts> = None;
    loop {
        let mut next_input = tokio::select! {
            input = connection.next() => Some(input.context("its uplink has crashed")?),
            _ = facts_due.tick() => facts.clone().map(Input::Facts),
        };
        loop {
            if let Some(input) = next_input {
                core.handle(covey_base::now(), input);
            }
            let Some(effect) = core.poll_effect() else { break };
            next_input = match effect {
                Effect::Send(message) => {
                    connection.send(&message).err().map(|_| Input::Disconnected)
                }
                Effect::ReadFacts => {
                    facts = facts.or_else(|| read_lasting_facts(&connection));
                    facts.clone().map(Input::Facts)
                }
                Effect::WriteJournal(write) => {
                    Some(Input::JournalWritten(JournalWritten::ok(write.id)))
                }
                // A stand-in has no disk, and says that each artifact is in place already.
                Effect::Push { job, effect: PushEffect::Start(push) }
                    if push.operation.artifact.is_some() =>
                {
                    let outcome = Outcome { changed: Some(false), ..Outcome::ok() };
                    Some(Input::Push { job, event: PushEvent::Finished(outcome.into()) })
                }
                Effect::Push { effect: PushEffect::Stop, .. }
                | Effect::ReportStore
                | Effect::TrimHeap
                | Effect::Log(_)
                | Effect::ReadSpool { .. } => None,
                other => bail!("a stand-in cannot carry out {other:?}"),
            };
        }
    }
}

/// The facts are read only once, so the clock's reading, which would go stale, is left out.
fn read_lasting_facts(connection: &Connection) -> Option<HostFacts> {
    let mut facts = connection.read_facts()?;
    facts.facts.remove("clock_ms");
    Some(facts)
}
