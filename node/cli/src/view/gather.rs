//! `-b`: prints each different stdout once, under the hosts that gave it, as clush does.

use std::cmp::Reverse;
use std::collections::HashMap;

use covey_hosts::{fold, natural_key};
use covey_report::Stream;

use super::buffer::OutputBuffer;
use super::sink::Sink;
use crate::common::output::check_stdout;

const RULE: &str = "---------------";

#[derive(Default)]
pub(super) struct Gather {
    running: HashMap<String, OutputBuffer>,
    /// Each different stdout by its hash, with the hosts that gave it.
    groups: HashMap<blake3::Hash, (OutputBuffer, Vec<String>)>,
    /// The hosts that ran the command, and printed nothing.
    silent: Vec<String>,
}

impl Gather {
    pub(super) fn push(&mut self, host: &str, bytes: &[u8]) -> anyhow::Result<()> {
        self.running.entry(host.into()).or_default().push(bytes)
    }

    pub(super) fn finish(&mut self, host: &str, ran: bool) -> anyhow::Result<()> {
        if let Some((host, mut held)) = self.running.remove_entry(host) {
            let mut hasher = blake3::Hasher::new();
            held.replay(|bytes| hasher.update_reader(bytes).map(drop).map_err(Into::into))?;
            self.groups.entry(hasher.finalize()).or_insert((held, Vec::new())).1.push(host);
        } else if ran {
            self.silent.push(host.into());
        }
        Ok(())
    }

    /// The hosts that would go unnoticed, having printed nothing where others did.
    pub(super) fn silent(&self) -> Option<String> {
        let unnoticed = !self.silent.is_empty() && !self.groups.is_empty();
        unnoticed.then(|| fold(self.silent.iter().map(String::as_str)))
    }

    /// The largest sets come first, so the odd hosts are what is left on the screen.
    pub(super) fn print(mut self, sink: &mut Sink, headers: bool) -> anyhow::Result<()> {
        for host in Vec::from_iter(self.running.keys().cloned()) {
            self.finish(&host, true)?;
        }
        let mut groups = Vec::from_iter(self.groups.into_values());
        groups.sort_by_cached_key(|(_, hosts)| {
            (Reverse(hosts.len()), hosts.iter().map(|host| natural_key(host)).min())
        });
        for (mut held, hosts) in groups {
            if headers {
                let count =
                    if hosts.len() > 1 { format!(" ({})", hosts.len()) } else { String::new() };
                sink.line(&format!(
                    "{RULE}\n{}{count}\n{RULE}",
                    fold(hosts.iter().map(String::as_str))
                ));
            }
            held.replay(|bytes| check_stdout(sink.write("", Stream::Stdout, b"", bytes)))?;
            sink.end_line();
        }
        Ok(())
    }
}
