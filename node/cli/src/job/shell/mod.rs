//! `covey shell`: a terminal on one host.

#[cfg(unix)]
mod attach;
#[cfg(unix)]
mod dial;
#[cfg(unix)]
mod keys;
#[cfg(unix)]
mod session;

use std::path::PathBuf;
use std::time::Duration;

use covey_args::{JobFlags, parse_pair, warn_of_quotes};
use covey_hosts::Selection;
use covey_spec::{JobRequest, ShellRequest};
use covey_types::parse_duration;

#[cfg(unix)]
pub(super) use self::attach::attach;
use super::launch::{Attachment, Launch};
use crate::common::connect::ClientFlags;
use crate::common::output::note;
use crate::exit::Exit;

#[derive(clap::Args)]
pub(crate) struct ShellArgs {
    /// A host; or an instance of a workload, like web/0, or web/0/server if it has several tasks
    #[arg(value_name = "HOST|NAME/INDEX")]
    host: String,
    /// The command. Its words are joined with spaces for the host's shell [default: a login shell]
    #[arg(value_name = "COMMAND", last = true)]
    words: Vec<String>,
    /// Run as this OS user [default: the first that your rights name; for an admin, the agent's own]
    #[arg(short = 'l', long = "user", value_name = "USER")]
    run_as: Option<String>,
    /// How long to wait for the host if it is offline [default: 15s]
    #[arg(short = 't', value_name = "TIME", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// End the shell after this time
    #[arg(short = 'u', value_name = "TIME", value_parser = parse_duration)]
    limit: Option<Duration>,
    /// Set a variable. TERM is this terminal's
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Ask for the OS user's password, if the host's policy needs it
    #[arg(long, conflicts_with = "password_file")]
    ask_password: bool,
    /// Read that password from a file
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Run COMMAND even if a rule for dangerous commands blocks it. This needs the right `dangerous`
    #[arg(long)]
    allow_dangerous: bool,
}

pub(crate) async fn shell(flags: &ClientFlags, args: ShellArgs) -> anyhow::Result<Exit> {
    let ShellArgs {
        host,
        words,
        run_as,
        wait,
        limit,
        env,
        ask_password,
        password_file,
        allow_dangerous,
    } = args;
    anyhow::ensure!(
        cfg!(unix),
        "`covey shell` does not run on Windows; use `covey exec`, or run it from WSL"
    );
    if let Some((user, host)) = host.split_once('@').filter(|(user, _)| !user.is_empty()) {
        anyhow::bail!("give the OS user by a flag: covey shell {host} -l {user}");
    }
    if let Some(warning) = warn_of_quotes(&words) {
        note(format_args!("covey: warning: {warning}"));
    }
    // A host may also be named by its network, as in 10.0.0.7/32, and no workload's name has a dot or a colon.
    let is_instance =
        host.split_once('/').is_some_and(|(name, _)| covey_workload::check_label(name).is_ok());
    let term = ("TERM".into(), std::env::var("TERM").unwrap_or_else(|_| "dumb".into()));
    let request = ShellRequest {
        command: (!words.is_empty()).then(|| words.join(" ")),
        env: [term].into_iter().chain(env).collect(),
        #[cfg(unix)]
        window: crate::os::terminal::window_size(),
        #[cfg(not(unix))]
        window: None,
        allow_dangerous,
        instance: is_instance.then(|| host.clone()),
    };
    let job = JobFlags {
        run_as,
        wait,
        limit,
        ask_password,
        password_file,
        yes: true,
        ..JobFlags::default()
    };
    let request = JobRequest::new(request).with_selection(if is_instance {
        Selection::default()
    } else {
        Selection::of(host)
    });
    Launch::new(flags.client()?, request, Attachment::Terminal).run(flags, &job).await
}
