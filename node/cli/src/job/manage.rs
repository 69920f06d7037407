//! `covey job`: what has run, and what is running.

use covey_api::{Affected, Client, JobInfo, Page};
use covey_job::{Event, JobId};

use super::follow::Follower;
use super::view::{self, View};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::{self, Format, host_count};

#[derive(clap::Subcommand)]
pub(crate) enum JobCommand {
    /// List jobs, newest first
    #[command(after_help = "Example:\n  covey job list --limit 5")]
    List {
        /// At most this many
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's results so far
    #[command(after_help = "Example:\n  covey job show 1a0c2f9e41b7d305 --json")]
    Show(OneJob),
    /// Follow a job to its end, and exit as it would have. Leaving does not stop it
    #[command(after_help = "Example:\n  covey job watch 1a0c2f9e41b7d305")]
    Watch(OneJob),
    /// Stop a job
    #[command(after_help = "Example:\n  covey job cancel 1a0c2f9e41b7d305")]
    Cancel(OneJob),
}

#[derive(clap::Args)]
pub(crate) struct OneJob {
    id: JobId,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn manage(flags: &ClientFlags, command: JobCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        JobCommand::List { limit, format } => list(&client, limit, format).await?,
        JobCommand::Show(job) => show(&client, job).await?,
        JobCommand::Watch(OneJob { id, format }) => {
            client.get::<JobInfo>(&format!("/v1/jobs/{id}")).await?;
            return Follower::new(&client, id, View::new(format, false, None), flags.reconnect_for)
                .follow()
                .await;
        }
        JobCommand::Cancel(OneJob { id, format }) => {
            let stopped: Affected = client.post(&format!("/v1/jobs/{id}/cancel"), &()).await?;
            let text = match stopped.hosts {
                0 => format!("job {id} had already ended"),
                hosts => format!("cancelling job {id} on {}", host_count(hosts)),
            };
            format.print(&stopped, text)?;
        }
    }
    Ok(Exit::Ok)
}

async fn list(client: &Client, limit: usize, format: Format) -> anyhow::Result<()> {
    let (mut jobs, mut after) = (Vec::new(), String::new());
    while jobs.len() < limit {
        let page: Page<JobInfo> =
            client.get(&format!("/v1/jobs?limit={}{after}", limit - jobs.len())).await?;
        jobs.extend(page.items);
        let Some(next) = page.next else { break };
        after = format!("&after={next}");
    }
    format.table(&jobs, ["ID", "CREATED", "USER", "HOSTS", "RESULT", "JOB"], |job| {
        let result = job.summary.map_or("running".into(), |summary| summary.to_string());
        [
            job.id.to_string(),
            job.created.clone(),
            job.user.clone(),
            job.hosts.to_string(),
            result,
            job.description.clone(),
        ]
    })
}

async fn show(client: &Client, OneJob { id, format }: OneJob) -> anyhow::Result<()> {
    let job: JobInfo = client.get(&format!("/v1/jobs/{id}")).await?;
    if !format.json {
        let (what, hosts) =
            (covey_job::plain_text(&job.description), host_count(job.hosts as usize));
        let state = if job.summary.is_some() { "ended" } else { "running" };
        output::line(format_args!(
            "{what}, on {hosts}, by {} at {}: {state}",
            job.user, job.created
        ))?;
    }
    let mut events = client.lines(&format!("/v1/jobs/{id}/events?follow=false")).await?;
    let mut view = View::new(format, false, None);
    while let Some(event) = events.next::<Event>().await? {
        view.show(&event)?;
    }
    job.late_results
        .iter()
        .for_each(|late| view.note(format_args!("late result: {}", view::describe(late))));
    Ok(())
}
