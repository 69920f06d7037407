//! `covey schedule`: flows that run by the clock.

use std::time::Duration;

use anyhow::Context;
use covey_api::{ScheduleInfo, ScheduleRequest, Submitted};
use covey_report::{Event, plain_text};
use covey_spec::{JobOptions, JobRequest};
use covey_types::parse_duration;

use super::launch::note_awaited_approval;
use super::manage::{WatchOptions, watch};
use super::start::flow::{self, FlowArgs};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format};
use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub(crate) enum ScheduleCommand {
    /// Run a flow at set times, with your rights. The master keeps a copy of it, and of its scripts
    #[command(
        after_help = "Example:\n  covey schedule add logs --cron '30 2 * * *' --tz Asia/Shanghai nightly-logs.flow"
    )]
    Add {
        #[command(flatten)]
        schedule: OneSchedule,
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
        /// Replace your existing schedule of this name
        #[arg(long)]
        replace: bool,
        /// The OS user for steps that have no -l of their own
        #[arg(short = 'l', value_name = "USER")]
        run_as: Option<String>,
    },
    /// List schedules, with each one's last and next run
    #[command(after_help = "Example:\n  covey schedule list")]
    List(Format),
    /// Print a schedule's latest runs
    #[command(after_help = "Example:\n  covey schedule show logs")]
    Show(OneSchedule),
    /// Start a run now, and follow it. Ctrl-C stops only the watching
    #[command(after_help = "Example:\n  covey schedule run logs")]
    Run {
        #[command(flatten)]
        schedule: OneSchedule,
        /// Print the job's id and leave it running
        #[arg(long)]
        detach: bool,
    },
    /// Start no runs until the schedule is resumed
    #[command(after_help = "Example:\n  covey schedule pause logs")]
    Pause(OneSchedule),
    /// Resume a paused schedule at its next scheduled time
    #[command(after_help = "Example:\n  covey schedule resume logs")]
    Resume(OneSchedule),
    /// Forget a schedule. A run that has begun goes on
    #[command(after_help = "Example:\n  covey schedule remove logs")]
    Remove(OneSchedule),
}

#[derive(clap::Args)]
pub(crate) struct OneSchedule {
    #[arg(value_parser = crate::common::name_parser("schedule name"))]
    name: String,
    #[command(flatten)]
    format: Format,
}

impl OneSchedule {
    fn print_next_run(&self, schedule: ScheduleInfo) -> anyhow::Result<()> {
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
            let flow = flow::compile(&source, &options, Format { json: false })?;
            flow::check_params(&flow)?;
            flow::check_needs_no_client(&flow, "be scheduled")?;
            flow::read_files(&flow, &mut source, Some(&client)).await?;
            let request = ScheduleRequest {
                name: schedule.name.clone(),
                cron,
                tz,
                grace_seconds: grace.map(|time| time.as_secs_f64()),
                replace,
                job: JobRequest { options, ..JobRequest::new(source) }.with_rsync_patterns(),
            };
            schedule.print_next_run(client.add_schedule(&request).await?)?;
        }
        ScheduleCommand::List(format) => list(&client.schedules().await?, format)?,
        ScheduleCommand::Show(one) => show(client.schedule(&one.name).await?, &one)?,
        ScheduleCommand::Run { schedule, detach } => {
            let Submitted { id, hosts, awaits_approval, .. } =
                client.run_schedule(&schedule.name).await?;
            let id = id.context("the master gave the job no id")?;
            if awaits_approval {
                note_awaited_approval(id);
            }
            if !detach {
                let options =
                    WatchOptions { json: schedule.format.json, ..WatchOptions::default() };
                return watch(flags, client, id, options).await;
            }
            schedule.format.print(&Event::Job { id, hosts }, id)?;
        }
        ScheduleCommand::Pause(one) => {
            one.print_next_run(client.pause_schedule(&one.name).await?)?
        }
        ScheduleCommand::Resume(one) => {
            one.print_next_run(client.resume_schedule(&one.name).await?)?
        }
        ScheduleCommand::Remove(one) => {
            let removed = client.remove_schedule(&one.name).await?;
            one.format.print(&removed, format_args!("removed {}", removed.name))?;
        }
    }
    Ok(Exit::Ok)
}

fn list(schedules: &[ScheduleInfo], format: Format) -> anyhow::Result<()> {
    format.table(schedules, ["NAME", "CRON", "TZ", "USER", "LAST", "NEXT", "JOB"], |schedule| {
        let ScheduleInfo { name, cron, tz, user, runs, next, paused, description, .. } =
            schedule.clone();
        let last = runs.first().map_or("-".into(), |run| run.status.to_string());
        let next = next.unwrap_or(if paused { "paused" } else { "-" }.into());
        [name, cron, tz, user, last, next, description]
    })
}

fn show(schedule: ScheduleInfo, one: &OneSchedule) -> anyhow::Result<()> {
    let ScheduleInfo { description, cron, tz, user, runs, .. } = schedule.clone();
    one.print_next_run(schedule)?;
    if one.format.json {
        return Ok(());
    }
    output::line(plain_text(&format!("{description}, by {user}, at '{cron}' in {tz}")))?;
    one.format.table(&runs, ["TIME", "STATUS", "JOB", "CAUSE"], |run| {
        [
            run.time.clone(),
            run.status.to_string(),
            run.job.map_or("-".into(), String::from),
            run.error.clone().unwrap_or_default(),
        ]
    })
}
