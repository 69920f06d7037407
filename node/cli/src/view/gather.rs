//! `-b`, `-B`, `-L` and `--diff`: hold each host's output, and print it at the end as clush does.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{BufRead, Read};
use std::time::Duration;

use covey_args::OutputFlags;
use covey_hosts::{fold, natural_key};
use covey_report::Stream;
use similar::TextDiff;

use super::buffer::OutputBuffer;
use super::sink::Sink;
use crate::common::output::check_stdout;

const RULE: &str = "---------------";
const MAX_DIFF_BYTES: u64 = 16 << 20;
/// After this, a diff is still right, but may be longer than it need be.
const MINIMIZE_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Each different output once, under its hosts.
    Blocks,
    /// Each host's lines, in the order of the hosts' names.
    ByHost,
    /// The first lines of all hosts, then the second, and so on.
    ByLine,
    Diff,
}

pub(super) struct Gather {
    layout: Layout,
    takes_stderr: bool,
    /// Each host's stdout and stderr. They are joined at the end, since hosts that print the same may interleave them differently.
    running: HashMap<String, [OutputBuffer; 2]>,
    groups: HashMap<blake3::Hash, Group>,
    /// The hosts that ran the command, and printed nothing.
    silent: Vec<String>,
}

/// One output, and the hosts that gave it.
#[derive(Default)]
struct Group {
    output: OutputBuffer,
    hosts: Vec<String>,
}

impl Gather {
    /// `None` if the flags ask for output as it comes.
    pub(super) fn of(flags: &OutputFlags) -> Option<Self> {
        let layout = match (flags.gather || flags.gather_stderr, flags.by_line) {
            _ if flags.diff => Layout::Diff,
            (true, true) => Layout::ByLine,
            (true, false) => Layout::Blocks,
            (false, true) => Layout::ByHost,
            (false, false) => return None,
        };
        let takes_stderr = flags.gather_stderr;
        Some(Self {
            layout,
            takes_stderr,
            running: HashMap::new(),
            groups: HashMap::new(),
            silent: Vec::new(),
        })
    }

    pub(super) fn takes(&self, stream: Stream) -> bool {
        stream == Stream::Stdout || self.takes_stderr
    }

    pub(super) fn push(&mut self, host: &str, stream: Stream, bytes: &[u8]) -> anyhow::Result<()> {
        self.running.entry(host.into()).or_default()[stream as usize].push(bytes)
    }

    pub(super) fn finish(&mut self, host: &str, ran: bool) -> anyhow::Result<()> {
        if let Some((host, [mut output, mut stderr])) = self.running.remove_entry(host) {
            stderr.replay(|bytes| output.push(bytes))?;
            let hash = blake3::Hasher::new().update_reader(output.reader()?)?.finalize();
            self.groups.entry(hash).or_insert(Group { output, hosts: Vec::new() }).hosts.push(host);
        } else if ran {
            self.silent.push(host.into());
        }
        Ok(())
    }

    /// Prints and forgets all that is held. Returns a remark on what the user could not tell from that.
    pub(super) fn print(
        &mut self,
        sink: &mut Sink,
        labels: bool,
    ) -> anyhow::Result<Option<String>> {
        for host in Vec::from_iter(self.running.keys().cloned()) {
            self.finish(&host, true)?;
        }
        let mut groups = Vec::from_iter(std::mem::take(&mut self.groups).into_values());
        let silent = Group { hosts: std::mem::take(&mut self.silent), ..Group::default() };
        let mut remark = None;
        match self.layout {
            _ if silent.hosts.is_empty() => {}
            Layout::Diff => groups.push(silent),
            _ => {
                remark = (!groups.is_empty())
                    .then(|| format!("no stdout from {}", set_of(&silent.hosts)))
            }
        }
        // The largest sets come first, so the odd hosts are what is left on the screen.
        groups.sort_by_cached_key(|it| {
            (Reverse(it.hosts.len()), it.hosts.iter().map(|host| natural_key(host)).min())
        });
        match (self.layout, &mut groups[..]) {
            (Layout::Blocks, groups) => print_blocks(groups, sink, labels)?,
            (Layout::ByHost, groups) => print_by_host(groups, sink, labels)?,
            (Layout::ByLine, groups) => print_by_line(groups, sink, labels)?,
            (Layout::Diff, []) => {}
            (Layout::Diff, [only]) => {
                remark = Some(format!("no differences among {}", set_of(&only.hosts)))
            }
            (Layout::Diff, [usual, others @ ..]) => print_diffs(usual, others, sink)?,
        }
        Ok(remark)
    }
}

impl Group {
    fn title(&self) -> String {
        match self.hosts.len() {
            1 => set_of(&self.hosts),
            count => format!("{} ({count})", set_of(&self.hosts)),
        }
    }

    /// `None` if the output is too long for a diff.
    fn bytes(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let length = self.output.reader()?.take(MAX_DIFF_BYTES + 1).read_to_end(&mut bytes)?;
        Ok((length as u64 <= MAX_DIFF_BYTES).then_some(bytes))
    }
}

fn set_of<'a>(hosts: impl IntoIterator<Item = &'a String>) -> String {
    fold(hosts.into_iter().map(String::as_str))
}

fn print_blocks(groups: &mut [Group], sink: &mut Sink, labels: bool) -> anyhow::Result<()> {
    for group in groups {
        if labels {
            sink.line(&format!("{RULE}\n{}\n{RULE}", group.title()));
        }
        group.output.replay(|bytes| check_stdout(sink.write("", Stream::Stdout, b"", bytes)))?;
        sink.end_line();
    }
    Ok(())
}

fn print_by_host(groups: &mut [Group], sink: &mut Sink, labels: bool) -> anyhow::Result<()> {
    let mut hosts = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        hosts.extend(group.hosts.iter().map(|host| (host.clone(), index)));
    }
    hosts.sort_by_cached_key(|(host, _)| natural_key(host));
    for (host, index) in hosts {
        for line in groups[index].output.reader()?.split(b'\n') {
            print_line(sink, labels.then_some(&host), &line?)?;
        }
    }
    Ok(())
}

fn print_by_line(groups: &mut [Group], sink: &mut Sink, labels: bool) -> anyhow::Result<()> {
    let mut readers = Vec::new();
    for Group { output, hosts } in groups {
        readers.push((output.reader()?.split(b'\n'), &*hosts));
    }
    loop {
        let mut alike = HashMap::<Vec<u8>, Vec<&String>>::new();
        for (lines, hosts) in &mut readers {
            if let Some(line) = lines.next() {
                alike.entry(line?).or_default().extend(*hosts);
            }
        }
        if alike.is_empty() {
            return Ok(());
        }
        let mut alike = Vec::from_iter(alike);
        alike.sort_by_cached_key(|(_, hosts)| {
            (Reverse(hosts.len()), hosts.iter().map(|host| natural_key(host)).min())
        });
        for (line, hosts) in alike {
            print_line(sink, labels.then(|| set_of(hosts)).as_ref(), &line)?;
        }
    }
}

fn print_line(sink: &mut Sink, label: Option<&String>, line: &[u8]) -> anyhow::Result<()> {
    let label = label.map(|label| format!("{label}: ")).unwrap_or_default();
    check_stdout(sink.write("", Stream::Stdout, b"", &[label.as_bytes(), line, b"\n"].concat()))
}

fn print_diffs(usual: &mut Group, others: &mut [Group], sink: &mut Sink) -> anyhow::Result<()> {
    let usual_bytes = usual.bytes()?;
    for other in others {
        sink.line(&format!("--- {}\n+++ {}", usual.title(), other.title()));
        let Some((old, new)) = usual_bytes.as_ref().zip(other.bytes()?) else {
            sink.line(&format!(
                "they differ, and one is over {} MiB; use --outdir",
                MAX_DIFF_BYTES >> 20
            ));
            continue;
        };
        // Each byte is a character of its own here, so that output which is not UTF-8 keeps its differences.
        let [old, new] =
            [old, &new].map(|bytes| String::from_iter(bytes.iter().map(|&byte| char::from(byte))));
        let [old, new] = [&old, &new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
        let mut config = TextDiff::configure();
        let diff = config.newline_terminated(true).timeout(MINIMIZE_FOR).diff_slices(&old, &new);
        let bytes = Vec::from_iter(diff.unified_diff().to_string().chars().map(|c| c as u8));
        check_stdout(sink.write("", Stream::Stdout, b"", &bytes))?;
    }
    Ok(())
}
