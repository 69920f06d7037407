//! Flaws that a simulator plants in the core, to show that its invariants can fail.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "defects"),
    allow(unreachable_pub, reason = "only that feature exports it")
)]
pub enum Defect {
    /// A restarted agent ignores its stored journal, and takes itself for new. A job can run twice.
    JournalIsLost,
    /// A command or push starts before its record is durable. A host's crash can make it run twice.
    StartsBeforeJournal,
    /// A job that the journal has forgotten is admitted. It can run twice.
    HorizonIsIgnored,
    /// A command whose supervisor has vanished starts over. It can run twice.
    LostCommandsStartOver,
    /// A refusal is reported and not journalled. A later grant can run a job that was reported denied.
    DenialsAreForgotten,
    /// A refusal is reported before it is durable. After a crash, a later grant can run the job.
    RefusalsAreSentEarly,
    /// A grant that was held up is obeyed. A job can run on a host that was reported unreachable.
    LatenessIsIgnored,
    /// A result is sent once only. A broken link can lose it.
    ResultsAreNotResent,
    /// An exclusive instance starts with no lease, and runs on without one. Two copies can be live.
    LeasesAreIgnored,
}

/// The defect that has been planted, if any. Without the feature `defects` there can be none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Planted(#[cfg(any(test, feature = "defects"))] pub(crate) Option<Defect>);

impl Planted {
    #[cfg(any(test, feature = "defects"))]
    pub(crate) fn is(self, defect: Defect) -> bool {
        self.0 == Some(defect)
    }

    #[cfg(not(any(test, feature = "defects")))]
    pub(crate) fn is(self, _: Defect) -> bool {
        false
    }
}
