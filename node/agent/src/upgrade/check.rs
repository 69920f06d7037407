//! All that a program must pass before it is tried. None of its code runs before its signature has passed.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use covey_access::Policy;
use covey_base::disk;
use covey_spec::{ElfMachine, Upgrade};
use minisign_verify::{PublicKey, Signature};

use super::release::{NotNewer, Release, parse_timestamp, parse_version};
use super::{Programs, Slot, VERSION, hash_of};
use crate::os;

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

/// Why the host's policy does not allow a program.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error("this host's policy needs the publisher's signature, and {0}")]
    Unsigned(&'static str),
    #[error(
        "this host runs covey {VERSION}, and {0}; going back needs downgrade = true in its policy"
    )]
    NotNewer(NotNewer),
}

/// What is known of a program that is linked as the trial, before it has run.
struct Examined {
    /// The hash of the program that is running.
    own: blake3::Hash,
    signed_at: Option<u64>,
}

pub(crate) enum Checked {
    /// The program has passed, and is linked as the trial.
    New,
    AlreadyRunning,
}

/// Checks the staged program. An error that is a [`Denial`] comes from the host's policy.
pub(crate) async fn check(
    programs: Programs,
    upgrade: Upgrade,
    policy: Policy,
) -> anyhow::Result<Checked> {
    let keys = policy.upgrade_keys();
    let hash = blake3::Hash::from(*upgrade.blake3);
    let must_be_newer = !keys.is_empty() && !policy.allows_downgrade();
    let examined = programs.clone();
    let examined = tokio::task::spawn_blocking(move || examine(&examined, &upgrade, &keys));
    let Some(Examined { own, signed_at }) = examined.await?? else {
        return Ok(Checked::AlreadyRunning);
    };
    let printed = ask_version(&programs.path(Slot::Trial)).await?;
    if must_be_newer {
        let unknown = || Denial::NotNewer(NotNewer::NoVersion);
        let new = Release { version: parse_version(&printed).ok_or_else(unknown)?, signed_at };
        let running =
            Release { version: VERSION.parse()?, signed_at: Some(programs.own_signed_at(own)?) };
        new.check_follows(&running).map_err(Denial::NotNewer)?;
    }
    if signed_at.is_some() || must_be_newer {
        // The file's own time is the sender's to choose, so it must never stand in for this one.
        let seconds = signed_at.unwrap_or(covey_base::wall_time().as_ms() / 1000);
        tokio::task::spawn_blocking(move || programs.note_signed_at(hash, seconds)).await??;
    }
    Ok(Checked::New)
}

async fn ask_version(trial: &Path) -> anyhow::Result<String> {
    let mut command = tokio::process::Command::new(trial);
    let run = command.arg("--version").stdin(Stdio::null()).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(VERSION_TIMEOUT, run).await.context("it hangs on --version")?;
    let output = output.context("it cannot be run on this host")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "it cannot be run on this host: {}: {}",
        output.status,
        complaint.trim()
    );
    ensure!(output.stdout.starts_with(b"covey "), "it is not covey");
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Links the staged program as the trial, and checks its hash, signature and platform. Returns `None` if
/// the program is the one that is already running.
fn examine(
    programs: &Programs,
    upgrade: &Upgrade,
    keys: &[PublicKey],
) -> anyhow::Result<Option<Examined>> {
    let staged = programs.path(Slot::Staged);
    let trial = programs.path(Slot::Trial);
    let own = os::own_program();
    let own_hash = hash_of(own)?;
    if own_hash == *upgrade.blake3 {
        return Ok(None);
    }
    // Under a name of its own, no later push can replace what has been checked.
    disk::create_private_folder(trial.parent().expect("it is in a folder"))?;
    _ = fs::remove_file(&trial);
    let is_linked = fs::hard_link(staged, &trial).is_ok() && trial.symlink_metadata()?.is_file();
    ensure!(
        is_linked && hash_of(&trial)? == *upgrade.blake3,
        "that program has not been sent to this host; run `covey upgrade` again"
    );
    let signed_at = match keys {
        [] => None,
        _ => parse_timestamp(
            check_signature(&trial, upgrade.signature.as_deref(), keys)?.trusted_comment(),
        ),
    };
    let [new, own] = [trial.as_path(), own].map(|path| {
        let mut header = Vec::new();
        File::open(path)?
            .take(ElfMachine::HEAD_BYTES as u64)
            .read_to_end(&mut header)
            .map(|_| platform_of(&header))
    });
    let new = new?;
    let own = own?;
    ensure!(new == own, "it is {new}, and this agent is {own}");
    Ok(Some(Examined { own: own_hash, signed_at }))
}

fn check_signature(
    path: &Path,
    signature: Option<&str>,
    keys: &[PublicKey],
) -> anyhow::Result<Signature> {
    let signature = signature.ok_or(Denial::Unsigned("none was given"))?;
    let signature = Signature::decode(signature)
        .map_err(|_| Denial::Unsigned("the one given is not minisign's"))?;
    let Some(mut verifier) = keys.iter().find_map(|key| key.verify_stream(&signature).ok()) else {
        bail!(Denial::Unsigned(
            "the one given is by none of its upgrade_keys, or is of minisign's legacy kind"
        ));
    };
    let mut file = File::open(path)?;
    let mut block = vec![0; 64 << 10];
    while let length @ 1.. = file.read(&mut block)? {
        verifier.update(&block[..length]);
    }
    verifier.finalize().map_err(|_| Denial::Unsigned("the one given is not for this program"))?;
    Ok(signature)
}

/// Describes a program's platform. Two programs can stand in for each other only if the texts are equal.
fn platform_of(header: &[u8]) -> String {
    match ElfMachine::of_program(header) {
        Some(machine) => format!("a program for {machine}"),
        None if header.starts_with(b"MZ") => "a program for Windows".into(),
        None => "not a compiled program".into(),
    }
}
