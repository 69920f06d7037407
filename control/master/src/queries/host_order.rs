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
/// `natural_key` compares all the letters before any number, which suits names but would misorder versions.
#[derive(PartialEq)]
struct Natural<'a>(&'a str);

/// A host's place in the order: its value of the field, if it has one, and its name.
type Place<'a> = (Option<Value<'a>>, Natural<'a>);

impl<'a> HostOrder<'a> {
    /// Returns the first `count` of the hosts that come after a [`Self::cursor`], in order.
    pub(super) fn first(
        &self,
        hosts: impl Iterator<Item = HostId>,
        after: Option<&str>,
        count: usize,
    ) -> Vec<HostId> {
        let after = after.map(|cursor| match cursor.split_once(' ') {
            Some((name, text)) => (Some(Value::of(self.field, text)), Natural(name)),
            None => (None, Natural(cursor)),
        });
        let rows = hosts.map(|id| ((self.value(id), Natural(self.hosts.name(id))), id));
        let mut rows = Vec::from_iter(rows.filter(|(place, _)| {
            after.as_ref().is_none_or(|after| self.compare(place, after).is_gt())
        }));
        if rows.len() > count {
            rows.select_nth_unstable_by(count, |one, other| self.compare(&one.0, &other.0));
            rows.truncate(count);
        }
        rows.sort_unstable_by(|one, other| self.compare(&one.0, &other.0));
        rows.into_iter().map(|(_, id)| id).collect()
    }

    /// The place that a host has now. It stays valid when the host's value changes, or the host is revoked.
    pub(super) fn cursor(&self, id: HostId) -> String {
        let name = self.hosts.name(id);
        match self.value(id) {
            Some(Value::Number(number)) => format!("{name} {number}"),
            Some(Value::Address(address)) => format!("{name} {address}"),
            Some(Value::Text(Natural(text))) => format!("{name} {text}"),
            None => name.into(),
        }
    }

    /// Hosts that lack the field come last in both directions.
    fn compare(&self, one: &Place, other: &Place) -> Ordering {
        let order = one.partial_cmp(other).unwrap_or(Ordering::Equal);
        let lacks = one.0.is_none().cmp(&other.0.is_none());
        lacks.then(if self.is_descending { order.reverse() } else { order })
    }

    fn value(&self, id: HostId) -> Option<Value<'a>> {
        let registry = &self.hosts.registry;
        let host = registry.inventory().get(id)?;
        let text = match self.field {
            "ip" => return Some(Value::Address(*host.ips.first()?)),
            "online" => return Some(Value::Number(f64::from(self.hosts.is_online(id)))),
            "host" => &host.name,
            "zone" => &host.zone,
            "version" => &registry.get(id)?.contact.as_ref()?.version,
            fact => host.facts.get(fact)?,
        };
        Some(Value::of(self.field, text))
    }
}

impl<'a> Value<'a> {
    fn of(field: &str, text: &'a str) -> Self {
        let value = match field {
            "ip" => text.parse().ok().map(Self::Address),
            "host" | "zone" | "version" => None,
            _ => text.parse().ok().filter(|it: &f64| it.is_finite()).map(Self::Number),
        };
        value.unwrap_or(Self::Text(Natural(text)))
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

#[cfg(test)]
mod tests {
    use covey_api_types::HostSearch;

    use crate::api::request::SearchHosts;
    use crate::testing::{TestFleet, admin, host};

    #[test]
    fn pages_are_in_natural_order_and_go_on_from_the_value_that_their_last_host_had() {
        let mut fleet = TestFleet::with_hosts(11);
        let page = |fleet: &mut TestFleet, field: &str, after| {
            let sort = Some(field.into());
            let search = HostSearch {
                sort,
                descending: true,
                after,
                limit: Some(3),
                ..HostSearch::default()
            };
            let page = fleet.ask(SearchHosts { caller: admin(), search }).unwrap();
            (Vec::from_iter(page.items.into_iter().map(|it| it.host)).join(" "), page.next)
        };
        assert_eq!(page(&mut fleet, "host", None).0, "web11 web10 web9");
        let (_, next) = page(&mut fleet, "online", None);
        fleet.disconnect(host(9));
        assert_eq!(page(&mut fleet, "online", next).0, "web8 web7 web6");
    }
}
