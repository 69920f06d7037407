//! Questions about artifacts and syncs.

use covey_api_types::{ArtifactInfo, ArtifactTicket, Sharing, SyncInfo};
use covey_wire::Ticket;
use covey_wire::tree::MASTER;

use crate::api::Caller;
use crate::config::Statement;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Routes;
use crate::store::ArtifactName;
use crate::subsystems::Subsystems;

/// Each version comes with a key that sorts by name, and then by age.
pub(super) fn list(
    state: &Subsystems,
    cx: &Context,
    caller: &Caller,
    name: Option<&str>,
) -> Result<Vec<(String, ArtifactInfo)>, ApiError> {
    let catalog = &state.artifacts.catalog;
    name.map(|name| catalog.find_name(&caller.user, name)).transpose()?;
    let versions = catalog.versions().filter(|it| {
        name.is_none_or(|name| it.name == name) && catalog.may_read(&caller.user, &it.name)
    });
    Ok(versions
        .map(|it| {
            (format!("{} {}", it.name, it.id()), state.artifacts.describe(cx, &state.hosts, it))
        })
        .collect())
}

pub(crate) fn describe_sharing(name: &ArtifactName) -> Sharing {
    Sharing {
        users: Some(name.users.iter().cloned().collect()),
        hosts: name.hosts.as_ref().map(|it| it.set.clone()),
    }
}

pub(super) fn ticket(
    state: &Subsystems,
    cx: &Context,
    caller: &Caller,
    reference: &str,
) -> Result<ArtifactTicket, ApiError> {
    let content = state.artifacts.catalog.find(&caller.user, reference)?.sealed.content.clone();
    let key = caller.key.ok_or_else(|| {
        ApiError::invalid(
            "a ticket needs a profile; with a bearer token, get the artifact's content",
        )
    })?;
    let peer = Routes(&state.hosts).peer_along_links(cx, caller.via.unwrap_or(MASTER), MASTER);
    let peer =
        peer.ok_or_else(|| ApiError::busy("the agent that this request came through is offline"))?;
    let ticket = cx.signer.sign(Statement::Ticket(&Ticket::new(cx.now.wall, content.id, key)));
    Ok(ArtifactTicket { content, ticket: ticket.into_vec(), peer })
}

pub(super) fn list_syncs(state: &mut Subsystems, cx: &Context, caller: &Caller) -> Vec<SyncInfo> {
    let (syncs, view) = state.syncs();
    syncs
        .iter()
        .filter(|sync| sync.is_visible_to(view.catalog, caller))
        .map(|sync| sync.describe(cx, view))
        .collect()
}
