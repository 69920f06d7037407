//! What to do about one index of a workload, which may have an old instance and a new one at once.

use std::cmp::Reverse;

use covey_types::HostId;
use covey_wire::Goal;
use covey_workload::InstanceId;

/// An instance that has not ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Occupant {
    pub(super) id: InstanceId,
    pub(super) host: HostId,
    pub(super) goal: Goal,
    pub(super) objection: Option<Objection>,
    pub(super) is_exclusive: bool,
    pub(super) is_online: bool,
    /// Its host has been silent for so long that any lease of it has run out.
    pub(super) has_lapsed: bool,
    pub(super) is_prepared: bool,
    /// It is among the endpoints.
    pub(super) is_listed: bool,
    /// It has been healthy for as long as an update asks.
    pub(super) is_proven: bool,
}

/// Why an instance should be replaced. It has the first of these that holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objection {
    /// Its host is lost, drained, or no longer one of the workload's.
    Misplaced,
    Outdated,
    Failing,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) stop: Vec<InstanceId>,
    /// These are healthy, and must stop before their replacement can start. Only as many may as the update allows.
    pub(super) take_down: Vec<InstanceId>,
    pub(super) run: Option<InstanceId>,
    /// The instance that is to stay. Without one, the index needs a new instance.
    pub(super) keeper: Option<InstanceId>,
}

pub(super) fn plan(occupants: &[Occupant]) -> Plan {
    let active = || occupants.iter().filter(|it| it.goal != Goal::Stop);
    let unopposed = active().filter(|it| it.objection.is_none());
    let Some(keeper) = unopposed.max_by_key(|it| (it.is_listed, it.goal, Reverse(it.id))) else {
        let is_useless =
            |it: &&Occupant| it.goal == Goal::Prepare && it.objection != Some(Objection::Failing);
        return Plan {
            stop: active().filter(is_useless).map(|it| it.id).collect(),
            ..Plan::default()
        };
    };
    let mut plan = Plan { keeper: Some(keeper.id), ..Plan::default() };
    let is_in_the_way = |old: &Occupant| {
        old.host == keeper.host || ((old.is_exclusive || keeper.is_exclusive) && !old.has_lapsed)
    };
    for old in active().filter(|it| it.id != keeper.id) {
        match keeper.goal {
            _ if old.goal == Goal::Prepare || keeper.is_proven => plan.stop.push(old.id),
            // An instance on a silent host may well be serving.
            Goal::Run if !old.is_listed && old.is_online => plan.stop.push(old.id),
            Goal::Prepare
                if keeper.is_prepared
                    && keeper.is_online
                    && (is_in_the_way(old) || old.is_exclusive || keeper.is_exclusive) =>
            {
                if old.is_listed && old.is_online { &mut plan.take_down } else { &mut plan.stop }
                    .push(old.id);
            }
            _ => {}
        }
    }
    // An exclusive instance that is not told to stop would get a new lease when its host returned.
    let blocks = |old: &Occupant| {
        is_in_the_way(old) || (old.goal != Goal::Stop && (old.is_exclusive || keeper.is_exclusive))
    };
    if keeper.goal == Goal::Prepare
        && !occupants.iter().any(|old| old.id != keeper.id && blocks(old))
    {
        plan.run = Some(keeper.id);
    }
    plan
}

#[cfg(test)]
mod tests {
    use covey_types::JobId;

    use super::*;

    const OLD: Occupant = Occupant {
        id: JobId(1),
        host: HostId(1),
        goal: Goal::Run,
        objection: Some(Objection::Outdated),
        is_exclusive: false,
        is_online: true,
        has_lapsed: false,
        is_prepared: true,
        is_listed: true,
        is_proven: true,
    };
    const NEW: Occupant = Occupant {
        id: JobId(2),
        host: HostId(2),
        objection: None,
        is_listed: false,
        is_proven: false,
        ..OLD
    };

    fn actions(old: Occupant, new: Occupant) -> &'static str {
        let Plan { stop, take_down, run, .. } = plan(&[old, new]);
        match (&stop[..], &take_down[..], run) {
            ([], [], None) => "wait",
            ([JobId(1)], [], None) => "stop the old",
            ([JobId(2)], [], None) => "stop the new",
            ([], [JobId(1)], None) => "take the old down",
            ([], [], Some(JobId(2))) => "run the new",
            _ => "several",
        }
    }

    #[test]
    fn with_room_the_old_instance_stops_only_once_the_new_one_is_proven() {
        assert_eq!(actions(OLD, Occupant { is_listed: true, ..NEW }), "wait");
        assert_eq!(
            actions(OLD, Occupant { is_listed: true, is_proven: true, ..NEW }),
            "stop the old"
        );
        assert_eq!(actions(Occupant { objection: None, ..OLD }, NEW), "stop the new");
    }

    #[test]
    fn in_one_place_the_artifact_comes_first_and_the_old_instance_ends_before_the_new_one_starts() {
        let new = Occupant { host: OLD.host, goal: Goal::Prepare, ..NEW };
        assert_eq!(actions(OLD, Occupant { is_prepared: false, ..new }), "wait");
        assert_eq!(actions(OLD, new), "take the old down");
        assert_eq!(actions(Occupant { goal: Goal::Stop, is_listed: false, ..OLD }, new), "wait");
        assert_eq!(plan(&[new]).run, Some(new.id));
    }

    #[test]
    fn an_exclusive_instance_on_a_silent_host_is_both_stopped_and_waited_out() {
        let old = Occupant { is_exclusive: true, is_online: false, is_listed: false, ..OLD };
        let new = Occupant { is_exclusive: true, goal: Goal::Prepare, ..NEW };
        assert_eq!(actions(Occupant { has_lapsed: true, ..old }, new), "stop the old");
        assert_eq!(actions(Occupant { goal: Goal::Stop, ..old }, new), "wait");
        assert_eq!(
            actions(Occupant { goal: Goal::Stop, has_lapsed: true, ..old }, new),
            "run the new"
        );
    }
}
