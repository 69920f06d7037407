//! Stays with a shell's job, from its submission to its exit code.

use std::io::ErrorKind;
use std::time::Duration;

use covey_api::Client;
use covey_report::{Outcome, Reason, Status, plain_text};
use covey_types::JobId;
use tokio::time::timeout;

use super::dial::{Dialler, result_of};
use super::session::{Session, SessionEvent};
use crate::common::output::note;
use crate::exit::Exit;

/// As in ssh, the exit code for a command that has given none.
const NO_CODE: Exit = Exit::Remote(255);
/// How long the end waits for the master, so that a command which follows this one finds the job ended.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

enum End {
    Exited(Box<Outcome>),
    Left,
    Failed(String),
}

pub(in crate::job) async fn attach(
    client: &Client,
    id: JobId,
    is_login_shell: bool,
    reconnect_for: Duration,
) -> anyhow::Result<Exit> {
    let mut session = Session::new(is_login_shell)?;
    let end = run(client, id, &mut session, reconnect_for).await;
    if !matches!(&end, End::Exited(outcome) if outcome.exit_code.is_some()) {
        session.reset_screen();
    }
    let has_host_heard = session.hang_up().await;
    if !has_host_heard && !matches!(end, End::Exited(_)) {
        _ = timeout(SETTLE_TIMEOUT, client.cancel(id)).await;
    }
    let recorded = timeout(SETTLE_TIMEOUT, result_of(client, id)).await.ok().and_then(Result::ok);
    for notice in recorded.iter().flat_map(|outcome| &outcome.notices) {
        note(format_args!("covey: {}", plain_text(notice)));
    }
    Ok(match end {
        End::Exited(outcome) => exit_of(&outcome),
        End::Left => Exit::Interrupted,
        End::Failed(cause) => {
            note(format_args!("covey: {}", plain_text(&cause)));
            NO_CODE
        }
    })
}

async fn run(client: &Client, id: JobId, session: &mut Session, reconnect_for: Duration) -> End {
    let mut dialler = Dialler::new(client, id);
    let mut has_begun = false;
    loop {
        // Until the host answers, only the master can tell that the job has ended.
        let mut result = std::pin::pin!(result_of(client, id));
        let mut is_linked = false;
        let mut is_attached = false;
        loop {
            let event = tokio::select! {
                biased;
                event = session.next() => event,
                result = &mut result, if !is_attached => return match result {
                    Ok(Outcome { exit_code: Some(_), .. }) => {
                        End::Failed(format!("job {id} has ended out of reach; `covey job replay {id}` has its output"))
                    }
                    Ok(outcome) => End::Failed(describe(&outcome)),
                    Err(error) => End::Failed(error.to_string()),
                },
                link = dialler.dial(reconnect_for), if !is_linked => match link.map(|link| session.attach(link)) {
                    Some(Ok(())) => {
                        is_linked = true;
                        continue;
                    }
                    Some(Err(_)) => SessionEvent::LinkLost,
                    None => {
                        let cause = dialler.last_error.unwrap_or_default();
                        return End::Failed(format!("cannot reach the terminal of job {id}: {cause}"));
                    }
                },
            };
            match event {
                SessionEvent::Attached => {
                    is_attached = true;
                    dialler.handle_attached();
                    if !std::mem::replace(&mut has_begun, true)
                        && let Err(error) = session.take_keyboard()
                    {
                        return End::Failed(format!("cannot use this terminal: {error}"));
                    }
                }
                SessionEvent::LinkLost => {
                    break dialler.handle_failure("the host has dropped the link");
                }
                SessionEvent::Exited(outcome) => return End::Exited(outcome),
                SessionEvent::OutputFailed(error) if error.kind() != ErrorKind::BrokenPipe => {
                    return End::Failed(format!("cannot write to stdout: {error}"));
                }
                SessionEvent::Left | SessionEvent::OutputFailed(_) => return End::Left,
            }
        }
    }
}

fn exit_of(outcome: &Outcome) -> Exit {
    if outcome.status != Status::Ok
        && !matches!(outcome.code, Some(Reason::Exited | Reason::Signalled))
    {
        note(format_args!("covey: {}", plain_text(&describe(outcome))));
    }
    let code = outcome.exit_code.or(outcome.signal.map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).map_or(NO_CODE, Exit::Remote)
}

fn describe(outcome: &Outcome) -> String {
    format!("{}: {}", outcome.status, outcome.error.as_deref().unwrap_or_default())
}
