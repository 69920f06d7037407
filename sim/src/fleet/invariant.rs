//! What must hold in every run, whatever its faults.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invariant {
    #[error("a job runs at most once on a host")]
    AtMostOneRun,
    #[error("each host of a job gets exactly one final result")]
    ExactlyOneResult,
    #[error("a result is true")]
    TrueResult,
    #[error("a request makes one job, however often it is sent")]
    OneJobForEachRequest,
    #[error("a flow submits each try of a step once")]
    OneJobForEachStep,
    #[error("nothing that needs approval runs without it")]
    NoRunWithoutApproval,
    #[error("an approval that has been confirmed is not lost")]
    ApprovalIsKept,
    #[error("nothing is acted on before it is durable")]
    DurableBeforeAction,
    #[error("the master hears how each command has ended")]
    EveryEndIsReported,
    #[error("a host never goes to a version that was not asked for")]
    VersionWasAskedFor,
    #[error("no artifact is lost while one copy lives")]
    ArtifactIsKept,
    #[error("no host runs more than it offers")]
    NoOvercommit,
    #[error("an exclusive instance never has two live copies, and no task runs twice on a host")]
    OneLiveCopy,
    #[error("an update leaves as many instances healthy as its waves promise")]
    EnoughAreHealthy,
    #[error("no quota is passed")]
    WithinQuota,
    #[error("only lower bands are preempted")]
    OnlyLowerBandsArePreempted,
    #[error(
        "every job, flow and batch ends, and every sync and workload converges, once the faults stop"
    )]
    Completion,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{invariant}\": {evidence}")]
pub struct Violation {
    pub invariant: Invariant,
    pub evidence: String,
}
