//! `covey audit`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_api::{AuditHead, AuditRecord, Client, Page, ReconcileRequest, Reconciled};
use covey_report::plain_text;

use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::{self, Format};

#[derive(clap::Subcommand)]
pub(crate) enum AuditCommand {
    /// Print the log, oldest first. With --json, that is its export
    #[command(
        after_help = "Examples:\n  covey audit list --action refusal\n  covey audit list --json > audit.jsonl"
    )]
    List {
        /// Only the records after the one with this number
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u64,
        /// Only this user's or host's
        #[arg(long, value_name = "NAME")]
        actor: Option<String>,
        #[arg(long, value_parser = ["login", "submit", "steer", "approve", "reject", "propose", "change", "user", "enrol", "refusal", "security", "mismatch"])]
        action: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Look for an edited or missing record, and exit with 1 if there is one
    #[command(after_help = "Example:\n  covey audit verify audit.jsonl")]
    Verify {
        /// An earlier export of the whole log. The master's must still begin with it
        file: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Compare each host's journal with the master's record. Exits with 1 unless all agree
    #[command(after_help = "Example:\n  covey audit reconcile -w @web")]
    Reconcile {
        /// Only these hosts
        #[arg(short = 'w', value_name = "SET")]
        hosts: Option<String>,
        /// Only jobs that are no older than this, like 1d
        #[arg(long, value_name = "TIME", value_parser = covey_types::parse_duration)]
        since: Option<std::time::Duration>,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn audit(flags: &ClientFlags, command: AuditCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        AuditCommand::List { after, actor, action, format } => {
            let given =
                [("actor", actor), ("action", action)].map(|(key, value)| Some(key).zip(value));
            each(&client, after, &Vec::from_iter(given.into_iter().flatten()), |record| {
                let AuditRecord { number, time, job, detail, .. } = &record;
                let job = job.map_or(String::new(), |job| format!("job {job}: "));
                let text = plain_text(&format!(
                    "{number:>6}  {time}  {:<8}  {}: {job}{detail}",
                    record.action, record.actor
                ));
                format.print(&record, text)
            })
            .await?;
            Ok(Exit::Ok)
        }
        AuditCommand::Reconcile { hosts, since, format } => {
            reconcile(
                &client,
                &ReconcileRequest { hosts, since_seconds: since.map(|it| it.as_secs()) },
                format,
            )
            .await
        }
        AuditCommand::Verify { file, format } => {
            let exported =
                file.as_deref().map(read_export).transpose()?.unwrap_or(Ok(AuditHead::default()));
            let of_file = exported.as_ref().ok().filter(|_| file.is_some());
            let of_file = of_file.map_or(String::new(), |it| {
                format!("; so is the file, up to record {}", it.records)
            });
            let verdict = match exported {
                Ok(exported) => verify(&client, &exported).await?,
                Err(fault) => Err(format!("in the file, {fault}")),
            };
            match verdict {
                Ok(head) => format
                    .print(
                        &head,
                        format_args!(
                            "the records are whole, up to record {} with the hash {}{of_file}",
                            head.records, head.hash
                        ),
                    )
                    .map(|()| Exit::Ok),
                Err(fault) => format
                    .print(&serde_json::json!({ "error": fault }), &fault)
                    .map(|()| Exit::SomeNotOk),
            }
        }
    }
}

async fn reconcile(
    client: &Client,
    request: &ReconcileRequest,
    format: Format,
) -> anyhow::Result<Exit> {
    let mut lines = client.post_for_lines("/v1/audit/reconcile", request).await?;
    let (mut agree, mut differ, mut unchecked, mut jobs) = (0, 0, 0, 0);
    while let Some(it) = lines.next::<Reconciled>().await? {
        *match (&it.error, it.mismatches.len()) {
            (Some(_), _) => &mut unchecked,
            (None, 0) => &mut agree,
            (None, _) => &mut differ,
        } += 1;
        jobs += it.jobs;
        let mismatches = it.mismatches.iter().map(|it| format!("job {}: {}", it.job, it.problem));
        let mut faults =
            mismatches.chain(it.error.iter().map(|error| format!("not checked: {error}")));
        match format.json {
            true => output::json(&it)?,
            false => {
                faults.try_for_each(|fault| output::line(format_args!("{}: {fault}", it.host)))?
            }
        }
    }
    output::note(format_args!(
        "{agree} agree, {differ} differ, {unchecked} not checked; their journals have {jobs} jobs"
    ));
    Ok(if differ + unchecked == 0 { Exit::Ok } else { Exit::SomeNotOk })
}

async fn each(
    client: &Client,
    after: u64,
    filters: &[(&str, String)],
    mut take: impl FnMut(AuditRecord) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut next = Some(after.to_string());
    while let Some(after) = next {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(filters)
            .append_pair("after", &after)
            .finish();
        let page: Page<AuditRecord> = client.get(&format!("/v1/audit?{query}")).await?;
        page.items.into_iter().try_for_each(&mut take)?;
        next = page.next;
    }
    Ok(())
}

/// The inner error is a fault in the log.
async fn verify(
    client: &Client,
    exported: &AuditHead,
) -> anyhow::Result<Result<AuditHead, String>> {
    let stored: AuditHead = client.get("/v1/audit/head").await?;
    let (mut head, mut fault) = (AuditHead::default(), None);
    each(client, 0, &[], |record| {
        if fault.is_none() {
            let differs = |known: &AuditHead| match &record.previous {
                Some(hash) if known.records + 1 == record.number => known.hash != *hash,
                _ => known.records == record.number && known.hash != record.hash,
            };
            let is_apart =
                head.records == 0 && exported.records > 0 && exported.records + 1 < record.number;
            let apart = is_apart.then(|| {
                format!(
                    "the log now begins at record {}, so the file cannot be compared with it",
                    record.number
                )
            });
            let rewritten = (differs(exported) || differs(&stored))
                .then(|| format!("the log up to record {} has been rewritten", record.number));
            fault = head.follow(&record).err().or(rewritten).or(apart);
        }
        Ok(())
    })
    .await?;
    let is_short = head.records < stored.records.max(exported.records);
    let fault = fault.or(is_short.then(|| format!("record {} is missing", head.records + 1)));
    Ok(fault.map_or(Ok(head), |fault| Err(format!("at the master, {fault}"))))
}

fn read_export(path: &Path) -> anyhow::Result<Result<AuditHead, String>> {
    let (mut head, cannot) = (AuditHead::default(), || format!("cannot read {}", path.display()));
    for (number, line) in (1..).zip(BufReader::new(File::open(path).with_context(cannot)?).lines())
    {
        let line = line.with_context(cannot)?;
        let record = serde_json::from_str(line.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("line {number} is not a record: {error}"));
        anyhow::ensure!(
            number > 1 || record.is_ok(),
            "{} is not from `covey audit list --json`",
            path.display()
        );
        if !line.trim().is_empty()
            && let Err(fault) = record.and_then(|record| head.follow(&record))
        {
            return Ok(Err(fault));
        }
    }
    Ok(if head.records == 0 { Err("there are no records".into()) } else { Ok(head) })
}
