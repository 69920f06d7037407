//! The orders in which hosts can be listed.

use std::cmp::Ordering;
use std::net::IpAddr;

use covey_types::HostId;

use crate::hosts::Hosts;

/// Hosts that are equal in the sorted field are in the order of their names.
pub(super) struct HostOrder<'a> {
    pub(super) hosts: &'a Hosts,
    pub(super) field: &'a str,
    pub(super) is_descending: bool,
}

#[derive(PartialEq, PartialOrd)]
enum Value<'a> {
    Number(f64),
    Address(IpAddr),
    Text(Natural<'a>),
}

/// Text whose runs of digits compare as numbers. It allocates nothing, since a million may be sorted for one request.
#[derive(PartialEq)]
struct Natural<'a>(&'a str);

impl<'a> HostOrder<'a> {
    /// Returns the first `count` of the hosts that come after `after`, in order.
    pub(super) fn first(
        &self,
        hosts: impl Iterator<Item = HostId>,
        after: Option<HostId>,
        count: usize,
    ) -> Vec<HostId> {
        let row = |id| (self.value(id), Natural(self.hosts.name(id)), id);
        let compare = |one: &(Option<Value>, Natural, HostId),
                       other: &(Option<Value>, Natural, HostId)| {
            let order = one.partial_cmp(other).unwrap_or(Ordering::Equal);
            // Hosts that lack the field come last in both directions.
            let lacks = one.0.is_none().cmp(&other.0.is_none());
            lacks.then(if self.is_descending { order.reverse() } else { order })
        };
        let after = after.map(row);
        let mut rows = Vec::from_iter(
            hosts
                .map(row)
                .filter(|it| after.as_ref().is_none_or(|after| compare(it, after).is_gt())),
        );
        if rows.len() > count {
            rows.select_nth_unstable_by(count, compare);
            rows.truncate(count);
        }
        rows.sort_unstable_by(compare);
        rows.into_iter().map(|(.., id)| id).collect()
    }

    fn value(&self, id: HostId) -> Option<Value<'a>> {
        let registry = &self.hosts.registry;
        let host = registry.inventory().get(id)?;
        Some(match self.field {
            "host" => Value::Text(Natural(&host.name)),
            "ip" => Value::Address(*host.ips.first()?),
            "zone" => Value::Text(Natural(&host.zone)),
            "online" => Value::Number(f64::from(self.hosts.is_online(id))),
            "version" => Value::Text(Natural(&registry.get(id)?.contact.as_ref()?.version)),
            fact => {
                let text = host.facts.get(fact)?;
                let number = text.parse().ok().filter(|it: &f64| it.is_finite());
                number.map_or(Value::Text(Natural(text)), Value::Number)
            }
        })
    }
}

impl PartialOrd for Natural<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        /// A longer run of digits is a larger number.
        fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
            let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
            runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
        }
        Some(runs(self.0).cmp(runs(other.0)))
    }
}
