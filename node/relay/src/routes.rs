//! How one host reaches another: directly inside a zone, and otherwise along the live tree.

use covey_job::HostId;
use covey_job::tree::MASTER;
use covey_job::wire::Peer;
use covey_link::{Hop, PERMIT_PURPOSE, Permit, unix_ms};

use crate::Tree;

/// It limits only the opening of a tunnel, and allows for a host's clock being wrong.
const PERMIT_MS: u64 = 86_400_000;

impl Tree {
    /// What `from`, which is the master for a client beside it, needs to dial `to`. `None` if either
    /// is offline.
    pub fn peer(&self, from: HostId, to: HostId) -> Option<Peer> {
        let (member, zone) = (self.members.get(&to)?, self.zone_of(from)?);
        let peer = Peer {
            id: to,
            name: member.name.clone(),
            address: member.address.clone(),
            route: None,
        };
        if zone == member.zone {
            return Some(peer);
        }
        let hops = self.way(from, to)?.into_iter().map(|host| self.hop(host)).collect();
        let permit = Permit { hops, expires_ms: unix_ms() + PERMIT_MS };
        Some(Peer { route: Some(self.identity.sign(PERMIT_PURPOSE, &permit).into()), ..peer })
    }

    /// Up from `from` to the first zone that is also above `to`, across that zone, and down.
    fn way(&self, from: HostId, to: HostId) -> Option<Vec<HostId>> {
        let (mut way, down) = (Vec::new(), Vec::from_iter(self.roster.chain(to)));
        for host in self.roster.chain(from) {
            // The master has no address of its own here, and is reached only along links.
            let is_beside = |&other: &HostId| {
                other == host
                    || (host != MASTER
                        && other != MASTER
                        && self.zone_of(other) == self.zone_of(host))
            };
            way.push(host);
            if let Some(at) = down.iter().position(is_beside) {
                way.extend(down[..=at].iter().rev().filter(|&&other| other != host));
                return Some(way);
            }
        }
        None
    }

    fn zone_of(&self, host: HostId) -> Option<usize> {
        if host == MASTER { Some(0) } else { self.members.get(&host).map(|member| member.zone) }
    }

    fn hop(&self, host: HostId) -> Hop {
        let member = self.members.get(&host);
        let (name, address) = member.map_or(("the master", ""), |it| (&it.name, &it.address));
        Hop { node: host.0, name: name.into(), address: address.into() }
    }
}
