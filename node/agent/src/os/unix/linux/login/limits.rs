//! limits.conf(5): which of its lines apply to a user, and what they give.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use nix::sys::resource::Resource;

const UNLIMITED: u64 = u64::MAX;

pub(super) trait User {
    fn name(&self) -> &str;
    fn uid(&self) -> u32;
    /// The primary group.
    fn gid(&self) -> u32;
    fn is_in_gid(&self, gid: u32) -> bool;
    fn is_in_group(&self, name: &str) -> bool;
    /// Whether this user is exempt from the lines for a group or for `*`.
    fn needs_own_line(&self) -> bool;
}

pub(super) struct LimitRules(Vec<(Domain, Setting)>);

enum Domain {
    Everyone,
    Group(String),
    Gid(u32),
    PrimaryGids(RangeInclusive<u32>),
    User(String),
    Uids(RangeInclusive<u32>),
}

enum Setting {
    Limit(Resource, Pair),
    Priority(i32),
    NoNewPrivileges(bool),
    /// A line of only a domain and `-`: nothing in the files applies.
    Exempt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Pair {
    pub(super) soft: Option<u64>,
    pub(super) hard: Option<u64>,
}

#[derive(Default)]
pub(super) struct Granted {
    pub(super) limits: BTreeMap<Resource, Pair>,
    pub(super) priority: Option<i32>,
    pub(super) no_new_privileges: Option<bool>,
}

impl Granted {
    pub(super) fn extend(&mut self, later: Self) {
        for (resource, pair) in later.limits {
            self.set(resource, pair);
        }
        self.priority = later.priority.or(self.priority);
        self.no_new_privileges = later.no_new_privileges.or(self.no_new_privileges);
    }

    fn set(&mut self, resource: Resource, later: Pair) {
        let pair = self.limits.entry(resource).or_default();
        *pair = Pair { soft: later.soft.or(pair.soft), hard: later.hard.or(pair.hard) };
    }
}

impl LimitRules {
    /// A line that cannot be read is left out, as pam_limits does.
    pub(super) fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(parse_line).collect())
    }

    /// For a limit, a line for the user beats one for a group, which beats one for `*`. Otherwise
    /// the last line counts.
    pub(super) fn grant(&self, user: &impl User) -> Granted {
        let mut granted = Granted::default();
        let mut soft_ranks = BTreeMap::new();
        let mut hard_ranks = BTreeMap::new();
        for (domain, setting) in self.0.iter().filter(|(domain, _)| domain.covers(user)) {
            match *setting {
                Setting::Limit(resource, Pair { soft, hard }) => {
                    let wins = |ranks: &mut BTreeMap<Resource, Rank>| {
                        let best = ranks.entry(resource).or_insert(Rank::Everyone);
                        *best = domain.rank().max(*best);
                        *best == domain.rank()
                    };
                    // pam_limits drops the whole of a `-` line whose soft limit is beaten.
                    if soft.is_none() || wins(&mut soft_ranks) {
                        let hard = hard.filter(|_| wins(&mut hard_ranks));
                        granted.set(resource, Pair { soft, hard });
                    }
                }
                Setting::Priority(priority) => granted.priority = Some(priority),
                Setting::NoNewPrivileges(is_set) => granted.no_new_privileges = Some(is_set),
                Setting::Exempt => return Granted::default(),
            }
        }
        granted
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Everyone,
    Group,
    User,
}

impl Domain {
    fn parse(text: &str) -> Option<Self> {
        let (is_group, name) = text.strip_prefix('@').map_or((false, text), |name| (true, name));
        Some(match (is_group, name.split_once(':')) {
            (false, None) if name == "*" => Self::Everyone,
            (false, None) => Self::User(name.into()),
            (true, None) => Self::Group(name.into()),
            (false, Some(("", uid))) => Self::Uids(parse_range(uid, uid)?),
            (true, Some(("", gid))) => Self::Gid(gid.parse().ok()?),
            (false, Some((low, high))) => Self::Uids(parse_range(low, high)?),
            (true, Some((low, high))) => Self::PrimaryGids(parse_range(low, high)?),
        })
    }

    fn rank(&self) -> Rank {
        match self {
            Self::Everyone => Rank::Everyone,
            Self::Group(_) | Self::Gid(_) | Self::PrimaryGids(_) => Rank::Group,
            Self::User(_) | Self::Uids(_) => Rank::User,
        }
    }

    fn covers(&self, user: &impl User) -> bool {
        if user.needs_own_line() && self.rank() != Rank::User {
            return false;
        }
        match self {
            Self::Everyone => true,
            Self::Group(name) => user.is_in_group(name),
            Self::Gid(gid) => user.is_in_gid(*gid),
            Self::PrimaryGids(gids) => gids.contains(&user.gid()),
            Self::User(name) => name == user.name(),
            Self::Uids(uids) => uids.contains(&user.uid()),
        }
    }
}

fn parse_range(low: &str, high: &str) -> Option<RangeInclusive<u32>> {
    Some(low.parse().ok()?..=if high.is_empty() { u32::MAX } else { high.parse().ok()? })
}

fn parse_line(line: &str) -> Option<(Domain, Setting)> {
    let mut words = line.split('#').next()?.split_whitespace();
    let domain = Domain::parse(words.next()?)?;
    let words = Vec::from_iter(words.map(str::to_ascii_lowercase));
    let setting = match &words[..] {
        [kind] if kind.starts_with('-') && domain.rank() != Rank::Everyone => Setting::Exempt,
        [kind, item, value, ..] => parse_setting(kind, item, value)?,
        _ => return None,
    };
    Some((domain, setting))
}

fn parse_setting(kind: &str, item: &str, value: &str) -> Option<Setting> {
    let (is_soft, is_hard) = match kind {
        "soft" => (true, false),
        "hard" => (false, true),
        "-" => (true, true),
        _ => return None,
    };
    let (resource, value) = match item {
        "priority" => return Some(Setting::Priority(leading_number(value)?)),
        "nonewprivs" => return Some(Setting::NoNewPrivileges(leading_number::<u8>(value)? != 0)),
        // The kernel counts this limit upwards, from 1 for nice 19 to 40 for nice -20.
        "nice" => {
            (Resource::RLIMIT_NICE, (20 - leading_number::<i64>(value)?.clamp(-20, 19)) as u64)
        }
        _ => {
            let (resource, unit) = resource_named(item)?;
            match value {
                "-" | "-1" | "unlimited" | "infinity" => (resource, UNLIMITED),
                _ => (resource, leading_number::<u64>(value)?.saturating_mul(unit)),
            }
        }
    };
    let pair = Pair { soft: is_soft.then_some(value), hard: is_hard.then_some(value) };
    Some(Setting::Limit(resource, pair))
}

/// Returns the resource, and how many of the kernel's units make one of the file's.
fn resource_named(item: &str) -> Option<(Resource, u64)> {
    const KIB: u64 = 1024;
    const MINUTE: u64 = 60;
    Some(match item {
        "as" => (Resource::RLIMIT_AS, KIB),
        "core" => (Resource::RLIMIT_CORE, KIB),
        "cpu" => (Resource::RLIMIT_CPU, MINUTE),
        "data" => (Resource::RLIMIT_DATA, KIB),
        "fsize" => (Resource::RLIMIT_FSIZE, KIB),
        "locks" => (Resource::RLIMIT_LOCKS, 1),
        "memlock" => (Resource::RLIMIT_MEMLOCK, KIB),
        "msgqueue" => (Resource::RLIMIT_MSGQUEUE, 1),
        "nofile" => (Resource::RLIMIT_NOFILE, 1),
        "nproc" => (Resource::RLIMIT_NPROC, 1),
        "rss" => (Resource::RLIMIT_RSS, KIB),
        "rtprio" => (Resource::RLIMIT_RTPRIO, 1),
        "sigpending" => (Resource::RLIMIT_SIGPENDING, 1),
        "stack" => (Resource::RLIMIT_STACK, KIB),
        _ => return None,
    })
}

/// pam_limits ignores whatever follows a number.
fn leading_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.split(|it: char| !it.is_ascii_digit() && it != '-' && it != '+').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A user who has the uid 1000 and the gid 100, and is also in `staff`, which is 50.
    struct Ada {
        needs_own_line: bool,
    }

    impl User for Ada {
        fn name(&self) -> &str {
            "ada"
        }

        fn uid(&self) -> u32 {
            1000
        }

        fn gid(&self) -> u32 {
            100
        }

        fn is_in_gid(&self, gid: u32) -> bool {
            [50, 100].contains(&gid)
        }

        fn is_in_group(&self, name: &str) -> bool {
            name == "staff"
        }

        fn needs_own_line(&self) -> bool {
            self.needs_own_line
        }
    }

    fn limit(text: &str, resource: Resource, user: &Ada) -> (Option<u64>, Option<u64>) {
        let granted = LimitRules::parse(text).grant(user);
        let pair = granted.limits.get(&resource).copied().unwrap_or_default();
        (pair.soft, pair.hard)
    }

    #[test]
    fn the_narrowest_domain_counts_and_then_the_last_line() {
        for (text, expected) in [
            ("* - nofile 1\n* soft nofile 2", (Some(2), Some(1))),
            ("ada hard nofile 1\n@staff - nofile 2\n* - nofile 3", (Some(2), Some(1))),
            ("ada soft nofile 1\n@staff - nofile 2", (Some(1), None)),
            ("@wheel - nofile 1\nbob - nofile 2\n%staff - nofile 3\n#* - nofile 4", (None, None)),
            ("@:50 - nofile 2\n1000: soft nofile 1\n:999 - nofile 3", (Some(1), Some(2))),
            ("@90:110 soft nofile 1\n@40:60 hard nofile 2", (Some(1), None)),
            ("ada SOFT NoFile 1k # more\nada hard nofile many", (Some(1), None)),
            ("* - nofile 1\n@staff -", (None, None)),
        ] {
            let user = Ada { needs_own_line: false };
            assert_eq!(limit(text, Resource::RLIMIT_NOFILE, &user), expected, "{text}");
        }
    }

    #[test]
    fn debians_root_gets_only_its_own_lines() {
        let text = "* - nofile 1\n@staff - nofile 2\nada hard nofile 3";
        let user = Ada { needs_own_line: true };
        assert_eq!(limit(text, Resource::RLIMIT_NOFILE, &user), (None, Some(3)));
    }

    #[test]
    fn values_are_put_in_the_kernels_units() {
        let text = "* soft stack 8\n* soft cpu 2\n* soft nice -5\n* soft core unlimited";
        for (resource, expected) in [
            (Resource::RLIMIT_STACK, 8192),
            (Resource::RLIMIT_CPU, 120),
            (Resource::RLIMIT_NICE, 25),
            (Resource::RLIMIT_CORE, UNLIMITED),
        ] {
            assert_eq!(limit(text, resource, &Ada { needs_own_line: false }).0, Some(expected));
        }
    }
}
