//! `covey schedule`.

use std::time::Duration;

use covey_api::{ScheduleInfo, ScheduleRequest, Submitted};
use covey_report::{Event, plain_text};
use covey_spec::{JobOptions, JobRequest};
use covey_types::parse_duration;

use crate::Exit;
use crate::connect::ClientFlags;
use crate::job::{self, FlowArgs};
use crate::output::{self, Format, note};

#[derive(clap::Subcommand)]
pub(crate) enum ScheduleCommand {
    /// Run a flow by the clock, with your rights. The master keeps a copy of it, and of its scripts
    #[command(
        after_help = "Example:\n  covey schedule add logs --cron '30 2 * * *' --tz Asia/Shanghai nightly-logs.flow"
    )]
    Add {
        #[command(flatten)]
        schedule: Named,
        /// Minute, hour, day, month and weekday, with seconds first if there are six; or like @daily
        #[arg(long, value_name = "SPEC")]
        cron: String,
        /// The time zone, also for {date} [default: UTC]
        #[arg(long, value_name = "ZONE")]
        tz: Option<String>,
        #[command(flatten)]
        flow: FlowArgs,
        /// How late a run may still start, after the masters have been down [default: 5m]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        grace: Option<Duration>,
        /// Take the place of your schedule of this name
        #[arg(long)]
        replace: bool,
        /// The OS user of the steps that name none
        #[arg(short = 'l', value_name = "USER")]
        run_as: Option<String>,
    },
    /// List schedules, with each one's last and next run
    #[command(after_help = "Example:\n  covey schedule list")]
    List(Format),
    /// Print a schedule's latest runs
    #[command(after_help = "Example:\n  covey schedule show logs")]
    Show(Named),
    /// Start a run now, and follow it. Leaving does not stop it
    #[command(after_help = "Example:\n  covey schedule run logs")]
    Run {
        #[command(flatten)]
        schedule: Named,
        /// Print the job's id and leave it running
        #[arg(long)]
        detach: bool,
    },
    /// Start no runs until it is resumed
    #[command(after_help = "Example:\n  covey schedule pause logs")]
    Pause(Named),
    /// Go on from its next time
    #[command(after_help = "Example:\n  covey schedule resume logs")]
    Resume(Named),
    /// Forget a schedule. A run that has begun goes on
    #[command(after_help = "Example:\n  covey schedule remove logs")]
    Remove(Named),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    #[arg(value_parser = |name: &str| covey_hosts::check_name("schedule name", name).map(|()| name.to_owned()))]
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Named {
    fn path(&self, verb: &str) -> String {
        format!("/v1/schedules/{}{verb}", self.name)
    }

    fn tell(&self, schedule: ScheduleInfo) -> anyhow::Result<()> {
        let state = match &schedule.next {
            Some(next) => format!("runs next at {next}"),
            None if schedule.paused => "is paused".into(),
            None => "has no more runs".into(),
        };
        self.format.print(&schedule, format_args!("{} {state}", schedule.name))
    }
}

pub(crate) async fn schedule(
    flags: &ClientFlags,
    command: ScheduleCommand,
) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        ScheduleCommand::Add { schedule, cron, tz, flow, grace, replace, run_as } => {
            let mut source = flow.read()?;
            let options = JobOptions { run_as, ..JobOptions::default() };
            let flow = job::compile(&source, &options, Format { json: false })?;
            job::attach_files(&client, &flow, &mut source, Some("be scheduled")).await?;
            let job = JobRequest { options, ..JobRequest::new(source) };
            let (name, grace_seconds) = (schedule.name.clone(), grace.map(|it| it.as_secs_f64()));
            let mut request = serde_json::json!(ScheduleRequest {
                name,
                cron,
                tz,
                grace_seconds,
                replace,
                job: job.clone()
            });
            request["job"] = job.to_json();
            schedule.tell(client.post("/v1/schedules", &request).await?)?;
        }
        ScheduleCommand::List(format) => {
            let schedules: Vec<ScheduleInfo> = client.list("/v1/schedules").await?;
            format.table(
                &schedules,
                ["NAME", "CRON", "TZ", "USER", "LAST", "NEXT", "JOB"],
                |it| {
                    let last = it.runs.first().map_or("-".into(), |run| run.status.to_string());
                    let next =
                        it.next.clone().unwrap_or(if it.paused { "paused" } else { "-" }.into());
                    [
                        it.name.clone(),
                        it.cron.clone(),
                        it.tz.clone(),
                        it.user.clone(),
                        last,
                        next,
                        it.description.clone(),
                    ]
                },
            )?;
        }
        ScheduleCommand::Show(named) => show(client.get(&named.path("")).await?, &named)?,
        ScheduleCommand::Run { schedule, detach } => {
            let Submitted { id, hosts, awaits_approval, .. } =
                client.post(&schedule.path("/run"), &()).await?;
            let id = id.ok_or_else(|| anyhow::anyhow!("the master gave the job no id"))?;
            awaits_approval.then(|| {
                note(format_args!("covey: waiting for a second person: covey job approve {id}"))
            });
            if !detach {
                return job::watch(flags, client, id, (schedule.format, false), Default::default())
                    .await;
            }
            schedule.format.print(&Event::Job { id, hosts }, id)?;
        }
        ScheduleCommand::Pause(named) => {
            named.tell(client.post(&named.path("/pause"), &()).await?)?
        }
        ScheduleCommand::Resume(named) => {
            named.tell(client.post(&named.path("/resume"), &()).await?)?
        }
        ScheduleCommand::Remove(named) => {
            let removed: ScheduleInfo = client.delete(&named.path("")).await?;
            named.format.print(&removed, format_args!("removed {}", removed.name))?;
        }
    }
    Ok(Exit::Ok)
}

fn show(schedule: ScheduleInfo, named: &Named) -> anyhow::Result<()> {
    let ScheduleInfo { description, cron, tz, user, runs, .. } = schedule.clone();
    named.tell(schedule)?;
    if named.format.json {
        return Ok(());
    }
    output::line(plain_text(&format!("{description}, by {user}, at '{cron}' in {tz}")))?;
    named.format.table(&runs, ["TIME", "STATUS", "JOB", "CAUSE"], |run| {
        [
            run.time.clone(),
            run.status.to_string(),
            run.job.map_or("-".into(), String::from),
            run.error.clone().unwrap_or_default(),
        ]
    })
}
