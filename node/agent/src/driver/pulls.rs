//! Pulls: offers this host's files to the sink that dials it.

use std::collections::BTreeMap;

use covey_agent_core::{Prepared, PullEffect, PullEvent};
use covey_link::Link;
use covey_spec::Pull;
use covey_transfer::{HostSource, PayloadKey, Provider, SendJob};
use covey_types::{JobId, Key};

use super::transfers::Transfers;

struct Offer {
    provider: Provider,
    /// The key that the sink's link must present.
    sink: Key,
}

#[derive(Default)]
pub(super) struct Pulls(BTreeMap<JobId, Offer>);

impl Pulls {
    pub(super) fn contains(&self, job: JobId) -> bool {
        self.0.contains_key(&job)
    }

    pub(super) fn carry_out(
        &mut self,
        transfers: &Transfers,
        job: JobId,
        effect: PullEffect,
    ) -> Option<PullEvent> {
        match effect {
            PullEffect::Start(prepared) => _ = self.0.insert(job, offer(transfers, *prepared)),
            PullEffect::ReadProgress => {
                let [done_bytes, total_bytes] = self.0.get(&job)?.provider.progress();
                return Some(PullEvent::Progress { done_bytes, total_bytes });
            }
            PullEffect::SetRate(rate) => self.0.get(&job)?.provider.set_rate(rate),
            PullEffect::Stop => _ = self.0.remove(&job),
        }
        None
    }

    /// Serves a link from a peer that claims to be the sink.
    pub(super) fn serve(&mut self, job: JobId, link: Box<Link>) -> Option<PullEvent> {
        let error = self.provider_for(job, &link)?.serve(link).err()?;
        Some(PullEvent::Failed(format!("cannot start a thread: {error}")))
    }

    /// Serves a further link from a peer that claims to be the sink.
    pub(super) fn serve_parallel(&mut self, job: JobId, link: Box<Link>) {
        if let Some(provider) = self.provider_for(job, &link) {
            provider.serve_parallel(link);
        }
    }

    fn provider_for(&mut self, job: JobId, link: &Link) -> Option<&mut Provider> {
        let offer = self.0.get_mut(&job)?;
        if link.peer().is_none_or(|peer| peer.key.0 != *offer.sink) {
            tracing::warn!(%job, "refused a link that claimed to be the sink's");
            return None;
        }
        Some(&mut offer.provider)
    }
}

fn offer(transfers: &Transfers, prepared: Prepared<Pull>) -> Offer {
    let run_as = transfers.run_as(&prepared, &prepared.spec.run_as);
    let Prepared { spec, operation: pull, .. } = prepared;
    tracing::info!(job = %spec.id, "offering {:?}", pull.source);
    let source = HostSource {
        run_as,
        paths: [pull.source].into_iter().chain(pull.more_sources).collect(),
        filter: pull.filter,
        read_options: pull.read_options,
    };
    let send = SendJob {
        payload_key: PayloadKey::Known(None),
        id: spec.id,
        bytes_per_second: pull.bytes_per_second,
        cap: transfers.cap.clone(),
        hash_index: transfers.hash_index.for_job(pull.rehash),
    };
    Offer {
        provider: Provider::new(transfers.identity.clone(), send, source, pull.to_stdout),
        sink: pull.to.key,
    }
}
