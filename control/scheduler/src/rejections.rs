//! Why hosts cannot take an instance.

use std::collections::BTreeMap;
use std::fmt;

use covey_types::HostId;
use covey_workload::Resources;

use crate::{Demand, Machine};

/// In the order in which a host is tested. It is counted under the first that holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    NotInSet,
    Filter(String),
    NoRight,
    Drained,
    Offline,
    Unsupported,
    Policy,
    /// The instance that is to be moved keeps failing there.
    HasFailed,
    NoCgroups,
    NoSandbox,
    NoReservation,
    /// A reservation has one instance on a host.
    HasInstance,
    /// It has just evicted an instance.
    ShortOfMemory,
    /// Its room goes to a batch that smaller ones have passed.
    HeldForLarger,
    Lacks(String),
    PortTaken(u16),
    TooManyInstances,
}

#[derive(Debug, Default)]
pub struct Rejections {
    pub hosts: BTreeMap<Rejection, Vec<HostId>>,
    /// Of the hosts that lack only room, the one that comes nearest, with as much of the demand as it has.
    pub nearest: Option<(HostId, Resources)>,
    nearest_share: f64,
}

impl Rejections {
    pub fn add(&mut self, host: HostId, rejection: Rejection) {
        self.hosts.entry(rejection).or_default().push(host);
    }

    /// Returns whether the demand fits.
    pub fn test(&mut self, host: HostId, machine: &Machine, demand: &Demand) -> bool {
        let Err(rejection) = machine.room_for(demand) else { return true };
        if matches!(rejection, Rejection::Lacks(_)) {
            let wanted = &demand.resources;
            let fitting = wanted.beyond(&wanted.beyond(&machine.free()));
            let share =
                |has: u64, wanted: u64| if wanted == 0 { 0.0 } else { has as f64 / wanted as f64 };
            let named = wanted
                .named
                .iter()
                .map(|(name, &units)| share(fitting.units(name).into(), units.into()));
            let share = share(fitting.millicpus, wanted.millicpus)
                + share(fitting.memory_bytes, wanted.memory_bytes)
                + named.sum::<f64>();
            if share > self.nearest_share {
                (self.nearest, self.nearest_share) = (Some((host, fitting)), share);
            }
        }
        self.add(host, rejection);
        false
    }
}

impl Rejection {
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotInSet => "hosts",
            Self::Filter(_) => "where",
            Self::NoRight => "rights",
            Self::Drained => "drained",
            Self::Offline => "offline",
            Self::Unsupported | Self::NoCgroups => "unsupported",
            Self::NoSandbox => "sandbox",
            Self::NoReservation | Self::HasInstance => "reservation",
            Self::Policy => "policy",
            Self::HasFailed => "failed",
            Self::Lacks(_) | Self::TooManyInstances | Self::ShortOfMemory | Self::HeldForLarger => {
                "resources"
            }
            Self::PortTaken(_) => "port",
        }
    }
}

/// Each reads well after "2 hosts: ".
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotInSet => f.write_str("not in `hosts`"),
            Self::Filter(filter) => write!(f, "{filter} does not hold"),
            Self::NoRight => f.write_str("whoever deployed it lacks the right `deploy` there"),
            Self::Drained => f.write_str("drained"),
            Self::Offline => f.write_str("offline"),
            Self::Unsupported => f.write_str(
                "the agent lacks the capability `workloads`: it is too old, or not on Linux",
            ),
            Self::Policy => f.write_str("the host's policy refuses it"),
            Self::HasFailed => f.write_str("the instance keeps failing there"),
            Self::NoCgroups => f.write_str("the agent has no cgroups with which to limit memory"),
            Self::NoSandbox => f.write_str("the agent cannot make a sandbox, and its fact `no_sandbox` says why; a task with isolation = \"none\" needs none"),
            Self::NoReservation => f.write_str("the reservation of `inside` holds no room there"),
            Self::HasInstance => f.write_str("the reservation holds room there already"),
            Self::ShortOfMemory => f.write_str("it has just run short of memory"),
            Self::HeldForLarger => f.write_str("it is being emptied for a larger instance of another batch"),
Self::Lacks(resource) => write!(f, "too little free {resource}"),
            Self::PortTaken(port) => write!(f, "another instance has the port {port}"),
            Self::TooManyInstances => {
                write!(f, "it has {} instances already", Machine::MAX_INSTANCES)
            }
        }
    }
}
