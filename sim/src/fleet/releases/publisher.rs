//! The admin who publishes. Like a script that retries, it looks at what has been committed, and asks for the next thing that is missing.

use std::time::Duration;

use covey_api_types::SyncRequest;
use covey_chunking::{Builder, Item, Meta, Payload};
use covey_hosts::Selection;
use covey_master_core::request::{
    AddSync, CountCopies, FinishPut, OfferPut, PauseSync, SetKeepers, TagArtifact,
};
use covey_master_core::store::{
    ARTIFACT_NAMES, ARTIFACTS, KEEPERS, MemoryStore, ReadTables, SYNC_HOSTS, SYNCS, SealedArtifact,
};
use covey_master_core::{Caller, PutTarget, Request};
use covey_spec::{Amount, ArtifactContent, ArtifactId, JobOptions, JobRequest, PushRequest};
use covey_types::{CipherKey, JobId};

use super::{ReleasePlan, Stores};
use crate::fleet::masters::Term;

#[derive(Default)]
pub(in crate::fleet) struct Publisher {
    /// How many of the plan's moves have been committed.
    moves_made: usize,
    has_sync: bool,
    put: Option<Put>,
    puts_begun: u64,
}

struct Put {
    /// The leader that it was offered to. Under any other it must begin again.
    term: Term,
    id: ArtifactId,
    has_copies: bool,
}

impl Publisher {
    pub(in crate::fleet) fn handle_enough_copies(&mut self, term: Term) {
        self.put.iter_mut().filter(|it| it.term == term).for_each(|it| it.has_copies = true);
    }

    pub(super) fn has_finished(&self, plan: &ReleasePlan) -> bool {
        self.has_sync && self.moves_made == plan.moves.len()
    }

    pub(super) fn put_under_way(&self) -> Option<ArtifactId> {
        self.put.as_ref().map(|it| it.id)
    }

    /// `elapsed` counts from the moment at which requests may begin.
    pub(in crate::fleet) fn next_request(
        &mut self,
        plan: &ReleasePlan,
        elapsed: Duration,
        term: Term,
        caller: Caller,
        committed: &MemoryStore,
        stores: &mut Stores,
    ) -> Option<Request> {
        if committed.get(KEEPERS, ()).is_ok_and(|it| it.is_none()) {
            return Some(SetKeepers { caller, set: Some(format!("m[1-{}]", plan.keepers)) }.into());
        }
        self.has_sync = committed.all(SYNCS).next().is_some();
        if self.moves_made > 0 && !self.has_sync {
            return Some(AddSync { caller, request: sync_request(plan) }.into());
        }
        let Some(version) = plan
            .moves
            .get(self.moves_made)
            .filter(|(at, _)| *at <= elapsed)
            .map(|(_, version)| version.to_string())
        else {
            let needs_a_person = committed
                .all(SYNC_HOSTS)
                .flatten()
                .any(|row| row.failure.is_some_and(|it| it.retry_at.is_none()));
            return needs_a_person
                .then(|| PauseSync { caller, name: "app".into(), is_paused: false }.into());
        };
        let reference = format!("app:{version}");
        if committed.all(ARTIFACTS).flatten().all(|it| it.version != version) {
            return Some(self.go_on_putting(term, caller, reference, stores));
        }
        self.put = None;
        if committed.all(ARTIFACT_NAMES).flatten().any(|it| it.tags.get("prod") == Some(&version)) {
            self.moves_made += 1;
            return None;
        }
        Some(TagArtifact { caller, reference, tag: "prod".into(), from: None }.into())
    }

    fn go_on_putting(
        &mut self,
        term: Term,
        caller: Caller,
        reference: String,
        stores: &mut Stores,
    ) -> Request {
        match self.put.as_ref().filter(|it| it.term == term) {
            Some(&Put { id, has_copies: true, .. }) => FinishPut { caller, id }.into(),
            Some(&Put { id, .. }) => CountCopies { id }.into(),
            None => {
                self.puts_begun += 1;
                let id = JobId(self.puts_begun);
                self.put = Some(Put { term, id, has_copies: false });
                stores.put(id);
                OfferPut {
                    caller,
                    sealed: sealed(id, &reference),
                    target: PutTarget::Version { reference, copies: None },
                }
                .into()
            }
        }
    }
}

fn sync_request(plan: &ReleasePlan) -> SyncRequest {
    let push = PushRequest {
        source: Some("artifact://app:prod".into()),
        dest: Some("/srv/app".into()),
        ..PushRequest::default()
    };
    let options = JobOptions {
        batch: Vec::from_iter(plan.batch.map(Amount::Hosts)),
        ..JobOptions::default()
    };
    let job = JobRequest { options, ..JobRequest::new(push) }.with_selection(Selection::of("m*"));
    SyncRequest {
        name: "app".into(),
        job,
        then: Some(ReleasePlan::command().text()),
        allow_dangerous: false,
        every_seconds: None,
    }
}

fn sealed(id: ArtifactId, reference: &str) -> SealedArtifact {
    let mut builder = Builder::default();
    builder
        .push(0, b"app", Meta::default(), Item::File { size_bytes: 1, extents: None })
        .expect("it is a plain file");
    let (payload, _) =
        Payload::of(builder.finish().expect("it has an entry")).expect("it is small");
    let content = ArtifactContent {
        id,
        family: 1,
        shape: payload.descriptor().clone(),
        signer: [0; 32].into(),
        payload_key: CipherKey::new([0; 32]),
    };
    let blake3 = std::array::from_fn(|at| reference.as_bytes().get(at).copied().unwrap_or(0));
    SealedArtifact {
        content,
        blake3: blake3.into(),
        size_bytes: 1,
        file_mode: Some(0o644),
        image: None,
    }
}
