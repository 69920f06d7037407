//! Flaws that a simulator plants in the core, to show that its invariants can fail.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "defects"),
    allow(unreachable_pub, reason = "only that feature exports it")
)]
pub enum Defect {
    /// A result that a host sends again is recorded again. A host can get two results.
    RecordsRepeatedResults,
    /// A grant is sent before its wave is durable. The next leader can report a host that ran as unreachable.
    GrantsBeforeCommit,
    /// A result is acknowledged before it is durable. A change of leader can lose it.
    AcknowledgesBeforeCommit,
    /// A new leader does not load unfinished jobs. They never end.
    ForgetsUnfinishedJobs,
    /// A new leader does not replay the logs of flows. Their steps can start twice.
    ForgetsFlowLogs,
    /// A new leader takes the jobs that await approval for approved.
    ForgetsApprovals,
    /// An approval is confirmed and not stored. A change of leader can lose it.
    DoesNotStoreApprovals,
    /// A submission that is sent again makes another job.
    ForgetsIdempotencyKeys,
    /// A message's MAC is not checked. A relay can make up its hosts' results.
    BelievesForgeries,
    /// An install that its agent has lost is believed when it says that nothing changed. A sync's command may never run.
    ForgetsOwedCommands,
    /// A keeper may let go of a copy as soon as the artifact is stored.
    ReleasesCopiesEarly,
    /// A host that waits for its turn is given the last release that passed, even if it has a later one.
    CatchesUpFromUnpassed,
    /// A placement takes none of its host's room. Hosts are promised more than they have.
    ForgetsPromises,
    /// A silent host's exclusive instance is replaced without waiting out its lease. Two copies can be live.
    IgnoresLeases,
    /// A new instance counts as proven at once. An update takes down more than it may.
    SkipsHealthGate,
    /// A deploy is admitted whatever its user's quota.
    IgnoresQuotas,
    /// The oldest instance on a host is preempted, whatever its band.
    PreemptsAnyBand,
    /// A preempted index is not queued again. Its batch never ends.
    ForgetsPreempted,
}

/// The defect that has been planted, if any. Without the feature `defects` there can be none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Planted(#[cfg(feature = "defects")] pub(crate) Option<Defect>);

impl Planted {
    #[cfg(feature = "defects")]
    pub(crate) fn is(self, defect: Defect) -> bool {
        self.0 == Some(defect)
    }

    #[cfg(not(feature = "defects"))]
    pub(crate) fn is(self, _: Defect) -> bool {
        false
    }
}
