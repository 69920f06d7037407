//! All that a program must pass before it is tried. Nothing of it runs until its signature has.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use covey_job::{Machine, Upgrade};
use covey_link::disk;
use minisign_verify::{PublicKey, Signature};

use super::{Programs, Slot, hash_of};
use crate::os;

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("this host's policy needs the publisher's signature, and {0}")]
pub(crate) struct Unsigned(&'static str);

/// Puts the staged program on trial. Says `false` if it is the one that is already running.
pub(crate) async fn check(
    programs: Programs,
    upgrade: Upgrade,
    keys: Vec<PublicKey>,
) -> anyhow::Result<bool> {
    let trial = programs.path(Slot::Trial);
    if !tokio::task::spawn_blocking(move || examine(&programs, &upgrade, &keys)).await?? {
        return Ok(false);
    }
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
    Ok(true)
}

fn examine(programs: &Programs, upgrade: &Upgrade, keys: &[PublicKey]) -> anyhow::Result<bool> {
    let (staged, trial, own) =
        (programs.path(Slot::Staged), programs.path(Slot::Trial), os::own_program());
    if hash_of(own)? == *upgrade.blake3 {
        return Ok(false);
    }
    // Under a name of its own, no later push can replace what has been checked.
    disk::create_private_folder(trial.parent().expect("it is in a folder"))?;
    _ = fs::remove_file(&trial);
    let is_linked = fs::hard_link(staged, &trial).is_ok() && trial.symlink_metadata()?.is_file();
    ensure!(
        is_linked && hash_of(&trial)? == *upgrade.blake3,
        "that program has not been sent to this host; run `covey upgrade` again"
    );
    if !keys.is_empty() {
        check_signature(&trial, upgrade.signature.as_deref(), keys)?;
    }
    let [new, own] = [trial.as_path(), own].map(|path| {
        let mut header = Vec::new();
        File::open(path)?
            .take(Machine::HEAD_BYTES as u64)
            .read_to_end(&mut header)
            .map(|_| platform_of(&header))
    });
    let (new, own) = (new?, own?);
    ensure!(new == own, "it is {new}, and this agent is {own}");
    Ok(true)
}

fn check_signature(path: &Path, signature: Option<&str>, keys: &[PublicKey]) -> anyhow::Result<()> {
    let signature = signature.ok_or(Unsigned("none was given"))?;
    let signature =
        Signature::decode(signature).map_err(|_| Unsigned("the one given is not minisign's"))?;
    let Some(mut verifier) = keys.iter().find_map(|key| key.verify_stream(&signature).ok()) else {
        bail!(Unsigned(
            "the one given is by none of its upgrade_keys, or is of minisign's legacy kind"
        ));
    };
    let (mut file, mut block) = (File::open(path)?, vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut block)? {
        verifier.update(&block[..length]);
    }
    Ok(verifier.finalize().map_err(|_| Unsigned("the one given is not for this program"))?)
}

/// In words, which differ for any two that cannot stand in for each other.
fn platform_of(header: &[u8]) -> String {
    match Machine::of_program(header) {
        Some(machine) => format!("a program for {machine}"),
        None if header.starts_with(b"MZ") => "a program for Windows".into(),
        None => "not a compiled program".into(),
    }
}
