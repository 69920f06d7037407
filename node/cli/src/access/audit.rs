//! `covey audit`: lists the log, checks its chain of hashes, and compares it with hosts' journals.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use covey_api::{
    AuditHead, AuditQuery, AuditRecord, ChainFault, Client, JournalCheck, JournalCheckRequest,
    Mismatch,
};
use covey_report::plain_text;

use crate::common::connect::ClientFlags;
use crate::common::history::HistoryFlags;
use crate::common::output::{self, Format};
use crate::exit::Exit;

/// What a record's number takes of its line.
const NUMBER_COLUMNS: usize = 8;

#[derive(clap::Subcommand)]
pub(crate) enum AuditCommand {
    /// Print the log, oldest first. With --json, that is its export
    #[command(
        after_help = "Examples:\n  covey audit list -w web3 --since yesterday\n  covey audit list --action refusal\n  covey audit list --json > audit.jsonl"
    )]
    List {
        /// Only the records after the one with this number
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u64,
        /// Only this user's or host's
        #[arg(long = "user", visible_alias = "actor", value_name = "NAME")]
        actor: Option<String>,
        #[arg(long, value_parser = ["login", "submit", "steer", "approve", "reject", "propose", "change", "user", "enrol", "refusal", "security", "mismatch"])]
        action: Option<String>,
        #[command(flatten)]
        history: HistoryFlags,
        #[command(flatten)]
        format: Format,
    },
    /// Look for an edited or missing record, and exit with 1 if there is one
    #[command(after_help = "Example:\n  covey audit verify audit.jsonl")]
    Verify {
        /// An earlier export of the whole log, to check that the master's log still begins with it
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

/// Why a log, or an export of it, cannot be trusted.
#[derive(Debug, thiserror::Error)]
enum LogFault {
    #[error(transparent)]
    Chain(#[from] ChainFault),
    #[error("the log up to record {0} has been rewritten")]
    Rewritten(u64),
    #[error("the log now begins at record {0}, so the file cannot be compared with it")]
    NoOverlap(u64),
    #[error("line {0} is not a record: {1}")]
    NotARecord(u64, serde_json::Error),
    #[error("there are no records")]
    Empty,
}

/// The head of a log that is whole, or the first fault in one that is not.
type Verified = Result<AuditHead, LogFault>;

pub(crate) async fn audit(flags: &ClientFlags, command: AuditCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        AuditCommand::List { after, actor, action, history, format } => {
            let query = AuditQuery { after, actor, action, scope: history.scope()? };
            let print = |record| match format.json {
                true => output::json(&record),
                false => output::wrapped_line(&describe(&record), NUMBER_COLUMNS),
            };
            client.for_each_audit_record(&query, print).await?;
            Ok(Exit::Ok)
        }
        AuditCommand::Reconcile { hosts, since, format } => {
            let since_seconds = since.map(|time| time.as_secs());
            compare_journals(&client, &JournalCheckRequest { hosts, since_seconds }, format).await
        }
        AuditCommand::Verify { file, format } => verify(&client, file.as_deref(), format).await,
    }
}

fn describe(AuditRecord { number, time, actor, action, job, detail, .. }: &AuditRecord) -> String {
    let job = job.map_or(String::new(), |job| format!("job {job}: "));
    plain_text(&format!("{number:>6}  {time}  {action:<8}  {actor}: {job}{detail}"))
}

async fn compare_journals(
    client: &Client,
    request: &JournalCheckRequest,
    format: Format,
) -> anyhow::Result<Exit> {
    let mut lines = client.compare_journals(request).await?;
    let mut agree = 0;
    let mut differ = 0;
    let mut unchecked = 0;
    let mut jobs = 0;
    while let Some(journal) = lines.next::<JournalCheck>().await? {
        if journal.error.is_some() {
            unchecked += 1;
        } else if journal.mismatches.is_empty() {
            agree += 1;
        } else {
            differ += 1;
        }
        jobs += journal.jobs;
        if format.json {
            output::json(&journal)?;
            continue;
        }
        let host = &journal.host;
        for Mismatch { job, problem } in &journal.mismatches {
            output::line(format_args!("{host}: job {job}: {problem}"))?;
        }
        if let Some(error) = &journal.error {
            output::line(format_args!("{host}: not checked: {error}"))?;
        }
    }
    output::note(format_args!(
        "{agree} agree, {differ} differ, {unchecked} not checked; their journals have {jobs} jobs"
    ));
    Ok(if differ + unchecked == 0 { Exit::Ok } else { Exit::SomeNotOk })
}

async fn verify(client: &Client, export: Option<&Path>, format: Format) -> anyhow::Result<Exit> {
    let report_fault = |fault: String| {
        format.print(&serde_json::json!({ "error": fault }), &fault)?;
        Ok(Exit::SomeNotOk)
    };
    let exported = match export.map(verify_export).transpose()? {
        Some(Ok(head)) => head,
        Some(Err(fault)) => return report_fault(format!("in the file, {fault}")),
        None => AuditHead::default(),
    };
    let head = match verify_masters_log(client, &exported).await? {
        Ok(head) => head,
        Err(fault) => return report_fault(format!("at the master, {fault}")),
    };
    let mut text =
        format!("the records are whole, up to record {} with the hash {}", head.records, head.hash);
    if export.is_some() {
        text += &format!("; so is the file, up to record {}", exported.records);
    }
    format.print(&head, text)?;
    Ok(Exit::Ok)
}

/// Checks the master's chain of records, and that it passes through the head of an earlier export.
async fn verify_masters_log(client: &Client, exported: &AuditHead) -> anyhow::Result<Verified> {
    let stored = client.audit_head().await?;
    let mut head = AuditHead::default();
    let mut check = |record: &AuditRecord| {
        let is_first = head.records == 0;
        head.verify_next(record)?;
        if contradicts(record, exported) || contradicts(record, &stored) {
            return Err(LogFault::Rewritten(record.number));
        }
        if is_first && exported.records > 0 && exported.records + 1 < record.number {
            return Err(LogFault::NoOverlap(record.number));
        }
        Ok(())
    };
    let mut first_fault = None;
    let visit = |record| {
        if first_fault.is_none() {
            first_fault = check(&record).err();
        }
        anyhow::Ok(())
    };
    client.for_each_audit_record(&AuditQuery::default(), visit).await?;
    if let Some(fault) = first_fault {
        return Ok(Err(fault));
    }
    if head.records < stored.records.max(exported.records) {
        return Ok(Err(ChainFault::Missing(head.records + 1).into()));
    }
    Ok(Ok(head))
}

/// Whether a record gives the log another hash, at that length, than a head that is known.
fn contradicts(record: &AuditRecord, known: &AuditHead) -> bool {
    match &record.previous {
        Some(hash) if known.records + 1 == record.number => known.hash != *hash,
        _ => known.records == record.number && known.hash != record.hash,
    }
}

fn verify_export(path: &Path) -> anyhow::Result<Verified> {
    let cannot_read = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(cannot_read)?;
    let mut head = AuditHead::default();
    for (number, line) in (1..).zip(BufReader::new(file).split(b'\n')) {
        let line = line.with_context(cannot_read)?;
        let (line, _) = encoding_rs::UTF_8.decode_with_bom_removal(&line);
        let record = match serde_json::from_str(&line) {
            Ok(record) => record,
            Err(_) if number == 1 => {
                bail!("{} is not from `covey audit list --json`", path.display())
            }
            Err(_) if line.trim().is_empty() => continue,
            Err(error) => return Ok(Err(LogFault::NotARecord(number, error))),
        };
        if let Err(fault) = head.verify_next(&record) {
            return Ok(Err(fault.into()));
        }
    }
    Ok(if head.records == 0 { Err(LogFault::Empty) } else { Ok(head) })
}
