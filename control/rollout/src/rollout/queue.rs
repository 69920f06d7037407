//! The hosts that have not started, in the order in which they should.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::HostId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Online,
    /// The host is offline, and has been online during the job.
    Away,
    /// The host has been offline ever since the job was submitted.
    Absent,
    /// The host is online, and has earlier jobs to run first.
    Queued,
}

#[derive(Default)]
pub(super) struct Queue {
    hosts: BTreeMap<HostId, (u32, Presence)>,
    /// By presence, and then by index in the order.
    lines: [BTreeSet<(u32, HostId)>; 4],
}

impl Queue {
    pub(super) fn new(hosts: impl IntoIterator<Item = (HostId, Presence)>) -> Self {
        let hosts =
            BTreeMap::from_iter((0..).zip(hosts).map(|(index, (host, it))| (host, (index, it))));
        let line = |line| {
            let within = hosts.iter().filter(|(_, (_, presence))| *presence as usize == line);
            within.map(|(&host, &(index, _))| (index, host)).collect()
        };
        Self { lines: std::array::from_fn(line), hosts }
    }

    pub(super) fn len(&self) -> usize {
        self.hosts.len()
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.hosts.keys().copied()
    }

    pub(super) fn has(&self, presence: Presence) -> bool {
        !self.lines[presence as usize].is_empty()
    }

    pub(super) fn presence(&self, host: HostId) -> Option<Presence> {
        self.hosts.get(&host).map(|&(_, presence)| presence)
    }

    pub(super) fn set(&mut self, host: HostId, presence: Presence) {
        if let Some((index, old)) = self.hosts.get_mut(&host) {
            self.lines[std::mem::replace(old, presence) as usize].remove(&(*index, host));
            self.lines[presence as usize].insert((*index, host));
        }
    }

    pub(super) fn remove(&mut self, host: HostId) -> bool {
        let found = self.hosts.remove(&host);
        found.is_some_and(|(index, presence)| self.lines[presence as usize].remove(&(index, host)))
    }

    pub(super) fn first_index(&self) -> Option<u32> {
        self.lines.iter().filter_map(|line| Some(line.first()?.0)).min()
    }

    /// How many hosts are online before this index, up to `most`.
    pub(super) fn online_before(&self, end: u32, most: usize) -> usize {
        self.lines[Presence::Online as usize].iter().take(most).take_while(|it| it.0 < end).count()
    }

    /// Takes out up to `count` of the first hosts with this presence.
    pub(super) fn take(&mut self, presence: Presence, count: usize) -> Vec<HostId> {
        let line = &mut self.lines[presence as usize];
        let hosts = std::iter::from_fn(|| line.pop_first()).take(count).map(|(_, host)| host);
        hosts.inspect(|host| _ = self.hosts.remove(host)).collect()
    }
}
