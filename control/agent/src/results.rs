//! The results, and the tails of output, that the master has not yet recorded.

use std::collections::BTreeMap;

use covey_report::{OutputChunk, Stream, Tail};
use covey_spec::OutputBudget;
use covey_types::JobId;

use crate::WriteId;

/// The outcomes themselves are in the journal. This is an index, so that a new link costs only what is
/// outstanding.
#[derive(Default)]
pub(crate) struct Results {
    /// For each job that has ended, the write that must finish before its result may be sent.
    unrecorded: BTreeMap<JobId, Option<WriteId>>,
    tails: BTreeMap<JobId, [Tail; 2]>,
}

impl Results {
    pub(crate) fn add(&mut self, job: JobId) {
        self.unrecorded.insert(job, None);
    }

    /// Adds a result that may not be sent until `write` has finished.
    pub(crate) fn hold(&mut self, job: JobId, write: WriteId) {
        self.unrecorded.insert(job, Some(write));
    }

    /// Returns whether the job's result was waiting for this write, and may now be sent.
    pub(crate) fn handle_written(&mut self, job: JobId, write: WriteId) -> bool {
        let Some(awaited) = self.unrecorded.get_mut(&job) else { return false };
        awaited.take_if(|awaited| *awaited == write).is_some()
    }

    pub(crate) fn handle_recorded(&mut self, job: JobId) {
        self.unrecorded.remove(&job);
        self.tails.remove(&job);
    }

    pub(crate) fn note_output(&mut self, job: JobId, chunk: &OutputChunk) {
        let tail = &mut self.tails.entry(job).or_default()[chunk.stream as usize];
        tail.absorb(chunk.offset, &chunk.bytes, OutputBudget::MAX_TAIL_BYTES);
    }

    /// Every job that has ended and that the master has not recorded.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.unrecorded.keys().copied()
    }

    /// The jobs whose results may be sent now.
    pub(crate) fn sendable(&self) -> Vec<JobId> {
        let ready = self.unrecorded.iter().filter(|(_, awaited)| awaited.is_none());
        ready.map(|(&job, _)| job).collect()
    }

    /// The chunks that tell a new listener the tail of each command's output.
    pub(crate) fn tails(&self) -> Vec<(JobId, OutputChunk)> {
        let mut chunks = Vec::new();
        for (&job, tails) in &self.tails {
            for stream in Stream::BOTH {
                chunks.extend(tails[stream as usize].chunks(stream).map(|chunk| (job, chunk)));
            }
        }
        chunks
    }
}

#[cfg(test)]
mod tests {
    use covey_report::Outcome;
    use covey_types::JobId;
    use covey_wire::Down;

    use crate::CommandEvent;
    use crate::testing::*;

    #[test]
    fn output_and_then_the_result_are_sent_on_each_link_until_they_are_recorded() {
        let mut host = Host::new();
        host.run_command(JOB);
        host.command(JOB, CommandEvent::Output(output("hi")));
        host.end_command(JOB, Outcome::ok());
        host.flush_journal();
        host.take();
        for _ in 0..2 {
            host.connect();
            assert_eq!(host.take(), ["hello [1]", "output 1 hi", "result 1 ok"]);
        }
        host.receive(Down::Recorded { job: JOB });
        host.connect();
        assert_eq!(host.take(), ["hello []"]);
    }

    #[test]
    fn a_result_outlasts_a_restart_of_the_agent() {
        let mut host = Host::new();
        host.run_command(JOB);
        host.end_command(JOB, Outcome::ok());
        host.flush_journal();
        host.restart();
        host.flush_journal();
        assert_eq!(host.take(), ["hello [1]", "result 1 ok"]);
    }

    #[test]
    fn a_refusal_is_held_back_even_from_a_new_link_until_it_is_durable() {
        let mut host = Host::new();
        host.receive(Down::Cancel { job: JOB, discard: false });
        host.connect();
        assert_eq!(host.take(), ["hello [1]"]);
        host.flush_journal();
        assert_eq!(host.take(), ["result 1 cancelled Cancelled"]);
    }

    #[test]
    fn a_job_whose_refusal_cannot_be_written_is_lost() {
        let mut host = Host::new();
        host.receive(Down::Cancel { job: JOB, discard: false });
        host.fail_journal();
        assert_eq!(host.take(), ["result 1 lost HostLost"]);
        host.connect();
        assert_eq!(host.take(), ["hello [1]", "result 1 lost HostLost"]);
    }

    #[test]
    fn a_failed_write_after_a_restart_withdraws_a_refusal_but_no_result() {
        let mut host = Host::new();
        host.run_command(JOB);
        host.end_command(JOB, Outcome::ok());
        host.receive(Down::Cancel { job: JobId(JOB.0 + 1), discard: false });
        host.flush_journal();
        host.restart();
        host.fail_journal();
        assert_eq!(host.take(), ["hello [1, 2]", "result 1 ok", "result 2 lost HostLost"]);
    }
}
