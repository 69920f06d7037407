//! Jobs and flows on the real cores, in simulated time.

use std::time::Duration;

use covey_agent_core::Defect as AgentDefect;
use covey_master_core::Defect as MasterDefect;
use covey_sim::fleet::{Defect, Fault, HostFault, Invariant, Scenario, ScheduledFault, run};
use covey_types::HostId;

/// `covey-sim faults` runs more.
const QUICK_SEEDS: u64 = 300;
/// A search ends at its first find, so this limit costs nothing while the tests pass.
const SEARCHED_SEEDS: u64 = 50_000;

#[track_caller]
fn assert_caught(defect: Defect, invariant: Invariant) {
    assert_caught_in(Scenario::random, defect, invariant);
}

/// Searches for a seed that breaks the invariant with the defect, and breaks none without it.
#[track_caller]
fn assert_caught_in(scenario_of: fn(u64) -> Scenario, defect: Defect, invariant: Invariant) {
    let is_broken = |sound: &Scenario| {
        let flawed = Scenario { defect: Some(defect), ..sound.clone() };
        run(&flawed).is_err_and(|violation| violation.invariant == invariant)
    };
    let Some(sound) = (0..SEARCHED_SEEDS).map(scenario_of).find(is_broken) else {
        panic!("with {defect:?}, no seed breaks \"{invariant}\"");
    };
    println!("seed {} shows {defect:?}", sound.seed);
    assert_eq!(run(&sound).err(), None);
}

#[test]
fn no_mix_of_faults_breaks_an_invariant() {
    for seed in 0..QUICK_SEEDS {
        if let Err(violation) = run(&Scenario::random(seed)) {
            panic!("{violation}; `covey-sim faults --seed {seed} --seeds 1 --trace` replays it");
        }
    }
}

#[test]
fn no_mix_of_faults_keeps_a_sync_from_converging_or_loses_an_artifact() {
    for seed in 0..QUICK_SEEDS / 3 {
        if let Err(violation) = run(&Scenario::random_releases(seed)) {
            panic!(
                "{violation}; `covey-sim faults --only releases --seed {seed} --seeds 1 --trace` replays it"
            );
        }
    }
}

#[test]
fn no_mix_of_faults_overcommits_a_host_or_keeps_services_from_converging() {
    for seed in 0..QUICK_SEEDS / 6 {
        if let Err(violation) = run(&Scenario::random_services(seed)) {
            panic!(
                "{violation}; `covey-sim faults --only services --seed {seed} --seeds 1 --trace` replays it"
            );
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    // Each hash map of the standard library has other keys, also in one thread.
    let digests =
        || Vec::from_iter((0..50).map(|seed| run(&Scenario::random(seed)).unwrap().digest));
    let first = digests();
    assert_eq!(first, digests());
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn an_agent_that_loses_its_journal_runs_a_job_twice() {
    assert_caught(Defect::Agent(AgentDefect::JournalIsLost), Invariant::AtMostOneRun);
}

#[test]
fn an_agent_that_starts_before_its_journal_is_synced_runs_a_job_twice() {
    assert_caught(Defect::Agent(AgentDefect::StartsBeforeJournal), Invariant::AtMostOneRun);
}

#[test]
fn an_agent_that_ignores_its_horizon_runs_a_job_twice() {
    assert_caught(Defect::Agent(AgentDefect::HorizonIsIgnored), Invariant::AtMostOneRun);
}

#[test]
fn an_agent_that_starts_lost_commands_over_runs_a_job_twice() {
    assert_caught(Defect::Agent(AgentDefect::LostCommandsStartOver), Invariant::AtMostOneRun);
}

#[test]
fn an_agent_that_forgets_a_refusal_makes_it_untrue() {
    assert_caught(Defect::Agent(AgentDefect::DenialsAreForgotten), Invariant::TrueResult);
}

#[test]
fn an_agent_that_reports_a_refusal_before_its_sync_makes_it_untrue() {
    // It needs a refusal, a loss of power before the sync, and a repeated grant, which few seeds bring together.
    let with_refusals = |seed| {
        let mut scenario = Scenario::random(seed);
        let faults = [HostFault::Flapping, HostFault::Lying, HostFault::Skewed { seconds: 600 }];
        for host in (1..=scenario.relays() + scenario.hosts).map(HostId) {
            scenario.faults.extend(faults.into_iter().zip([60, 120, 10]).map(
                |(fault, seconds)| ScheduledFault {
                    fault: Fault::Host(host, fault),
                    during: Duration::ZERO..Duration::from_secs(seconds),
                },
            ));
        }
        scenario
    };
    assert_caught_in(
        with_refusals,
        Defect::Agent(AgentDefect::RefusalsAreSentEarly),
        Invariant::TrueResult,
    );
}

#[test]
fn an_agent_that_sends_a_result_once_leaves_an_end_unreported() {
    assert_caught(Defect::Agent(AgentDefect::ResultsAreNotResent), Invariant::EveryEndIsReported);
}

#[test]
fn a_master_that_records_a_repeat_gives_a_host_two_results() {
    assert_caught(
        Defect::Master(MasterDefect::RecordsRepeatedResults),
        Invariant::ExactlyOneResult,
    );
}

#[test]
fn a_master_that_believes_a_forgery_records_an_untrue_ok() {
    assert_caught(Defect::Master(MasterDefect::BelievesForgeries), Invariant::TrueResult);
}

#[test]
fn a_master_that_grants_before_its_commit_acts_too_early() {
    assert_caught(Defect::Master(MasterDefect::GrantsBeforeCommit), Invariant::DurableBeforeAction);
}

#[test]
fn a_master_that_acknowledges_before_its_commit_acts_too_early() {
    let defect = Defect::Master(MasterDefect::AcknowledgesBeforeCommit);
    assert_caught(defect, Invariant::DurableBeforeAction);
}

#[test]
fn a_leader_that_forgets_unfinished_jobs_never_ends_them() {
    assert_caught(Defect::Master(MasterDefect::ForgetsUnfinishedJobs), Invariant::Completion);
}

#[test]
fn a_leader_that_forgets_a_flows_log_submits_a_step_twice() {
    assert_caught(Defect::Master(MasterDefect::ForgetsFlowLogs), Invariant::OneJobForEachStep);
}

#[test]
fn a_master_that_forgets_idempotency_keys_makes_two_jobs_of_a_request() {
    let defect = Defect::Master(MasterDefect::ForgetsIdempotencyKeys);
    assert_caught(defect, Invariant::OneJobForEachRequest);
}

#[test]
fn a_leader_that_forgets_what_awaits_approval_runs_it() {
    assert_caught(Defect::Master(MasterDefect::ForgetsApprovals), Invariant::NoRunWithoutApproval);
}

#[test]
fn a_master_that_does_not_store_an_approval_loses_it() {
    assert_caught(Defect::Master(MasterDefect::DoesNotStoreApprovals), Invariant::ApprovalIsKept);
}

#[test]
fn the_masters_idle_traffic_grows_with_zones_and_not_with_hosts() {
    let traffic = |zones, hosts| {
        let mut scenario =
            Scenario { idle: Duration::from_secs(300), ..Scenario::flat(1, zones, hosts) };
        scenario.ping(1);
        run(&scenario).unwrap().idle_bytes_per_second
    };
    let few = traffic(2, 800);
    assert!((0.9..1.1).contains(&(traffic(2, 4000) / few)));
    assert!((1.8..2.2).contains(&(traffic(4, 1600) / few)));
}

#[test]
fn a_master_that_trusts_a_repeated_install_leaves_a_command_unrun() {
    assert_caught_in(
        Scenario::random_releases,
        Defect::Master(MasterDefect::ForgetsOwedCommands),
        Invariant::Completion,
    );
}

#[test]
fn a_master_that_lets_keepers_go_too_soon_loses_an_artifact() {
    assert_caught_in(
        Scenario::random_releases,
        Defect::Master(MasterDefect::ReleasesCopiesEarly),
        Invariant::ArtifactIsKept,
    );
}

#[test]
fn a_master_that_treats_every_waiting_host_as_late_takes_one_back() {
    assert_caught_in(
        Scenario::random_releases,
        Defect::Master(MasterDefect::CatchesUpFromUnpassed),
        Invariant::VersionWasAskedFor,
    );
}

#[test]
fn a_master_that_forgets_its_promises_overcommits_a_host() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::ForgetsPromises),
        Invariant::NoOvercommit,
    );
}

#[test]
fn a_master_that_ignores_leases_runs_an_exclusive_instance_twice() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::IgnoresLeases),
        Invariant::OneLiveCopy,
    );
}

#[test]
fn an_agent_that_ignores_leases_runs_an_exclusive_instance_twice() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Agent(AgentDefect::LeasesAreIgnored),
        Invariant::OneLiveCopy,
    );
}

#[test]
fn a_master_that_does_not_wait_for_health_takes_a_service_down() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::SkipsHealthGate),
        Invariant::EnoughAreHealthy,
    );
}

#[test]
fn a_master_that_ignores_quotas_lets_one_be_passed() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::IgnoresQuotas),
        Invariant::WithinQuota,
    );
}

#[test]
fn a_master_that_preempts_any_band_wrongs_production() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::PreemptsAnyBand),
        Invariant::OnlyLowerBandsArePreempted,
    );
}

#[test]
fn a_master_that_forgets_what_it_has_preempted_never_ends_a_batch() {
    assert_caught_in(
        Scenario::random_services,
        Defect::Master(MasterDefect::ForgetsPreempted),
        Invariant::Completion,
    );
}
