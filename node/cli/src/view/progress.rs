//! What is redrawn on a terminal: a flow's tree, or a bar for a transfer and one for each of its slowest hosts.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

const HOST_BARS: usize = 8;
const REDRAW_EVERY: Duration = Duration::from_millis(100);
const TOTAL_STYLE: &str =
    "{prefix:>18!} [{wide_bar}] {percent:>3}% {decimal_bytes_per_sec:>12} eta {eta:4}";
const HOST_STYLE: &str = "{prefix:>18!} [{wide_bar}] {percent:>3}% {decimal_bytes:>12}         ";
/// A stream has no known length.
const STREAM_STYLE: &str = "{prefix:>18!} {decimal_bytes:>12} {decimal_bytes_per_sec:>12}";

pub(super) struct ProgressDisplay {
    /// `None` where nothing is drawn.
    screen: Option<MultiProgress>,
    /// The bar for the total, and then those of hosts; or else one for each line of a flow's tree.
    bars: Vec<ProgressBar>,
    drawn: Option<Instant>,
    size_bytes: Option<u64>,
    hosts: u64,
    ended: u64,
    /// The bytes that each running host has so far.
    running: HashMap<String, u64>,
}

struct Row {
    label: String,
    done: u64,
    length: u64,
}

impl ProgressDisplay {
    pub(super) fn new(wanted: bool, size_bytes: Option<u64>) -> Self {
        let screen = (wanted && std::io::stderr().is_terminal()).then(MultiProgress::new);
        Self {
            screen,
            bars: Vec::new(),
            drawn: None,
            size_bytes,
            hosts: 0,
            ended: 0,
            running: HashMap::new(),
        }
    }

    pub(super) fn start(&mut self, hosts: u32) {
        self.hosts = hosts.into();
        self.draw();
    }

    pub(super) fn advance(&mut self, host: &str, done_bytes: u64, total_bytes: u64) {
        self.size_bytes = Some(total_bytes);
        self.running.insert(host.into(), done_bytes);
        self.draw();
    }

    pub(super) fn end(&mut self, host: &str) {
        self.running.remove(host);
        self.ended += 1;
        self.draw();
    }

    pub(super) fn is_shown(&self) -> bool {
        self.screen.is_some()
    }

    /// Draws these lines in place of bars.
    pub(super) fn show_lines(&mut self, lines: Vec<String>) {
        let Some(screen) = &self.screen else { return };
        keep_first(screen, &mut self.bars, lines.len());
        for (at, line) in lines.into_iter().enumerate() {
            if at == self.bars.len() {
                let style =
                    ProgressStyle::with_template("{wide_msg:.dim}").expect("the template is valid");
                self.bars.push(screen.add(ProgressBar::no_length().with_style(style)));
            }
            self.bars[at].set_message(line);
        }
    }

    pub(super) fn clear(&mut self) {
        for bar in self.bars.drain(..) {
            bar.finish_and_clear();
        }
    }

    /// Lets `print` write without the bars in its way.
    pub(super) fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.screen {
            Some(screen) => screen.suspend(print),
            None => print(),
        }
    }

    fn draw(&mut self) {
        let (Some(screen), Some(size_bytes)) = (&self.screen, self.size_bytes) else { return };
        // Only a large job is worth drawing less often than its progress is reported.
        if self.running.len() > 64 && self.drawn.is_some_and(|at| at.elapsed() < REDRAW_EVERY) {
            return;
        }
        self.drawn = Some(Instant::now());
        let mut slowest = Vec::from_iter(self.running.iter().map(|(host, &done)| (done, host)));
        slowest.sort_unstable();
        slowest.truncate(HOST_BARS);
        slowest.sort_by_cached_key(|(_, host)| covey_hosts::natural_key(host));

        let ended_bytes = self.ended.saturating_mul(size_bytes);
        let total = Row {
            label: format!("{}/{} hosts", self.ended, self.hosts),
            done: self.running.values().copied().fold(ended_bytes, u64::saturating_add),
            length: self.hosts.saturating_mul(size_bytes),
        };
        let host_row =
            |&(done, host): &(u64, &String)| Row { label: host.clone(), done, length: size_bytes };
        let rows = [total].into_iter().chain(slowest.iter().map(host_row));
        keep_first(screen, &mut self.bars, slowest.len() + 1);
        for (at, Row { label, done, length }) in rows.enumerate() {
            if at == self.bars.len() {
                let style = ProgressStyle::with_template(match at {
                    _ if size_bytes == 0 => STREAM_STYLE,
                    0 => TOTAL_STYLE,
                    _ => HOST_STYLE,
                });
                let style = style.expect("the templates are valid").progress_chars("=> ");
                self.bars.push(screen.add(ProgressBar::new(length).with_style(style)));
                self.bars[at].enable_steady_tick(REDRAW_EVERY * 2);
            }
            self.bars[at].set_position(done);
            self.bars[at].set_prefix(label);
        }
    }
}

/// Takes all but the first `count` bars off the screen.
fn keep_first(screen: &MultiProgress, bars: &mut Vec<ProgressBar>, count: usize) {
    for spare in bars.drain(count.min(bars.len())..) {
        spare.finish_and_clear();
        screen.remove(&spare);
    }
}
