//! The replicated record of the users' uploads. Each is an artifact, and one master has it as files too.

use crate::api::AuditAction;
use crate::api::request::RecordUpload;
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{ArtifactRecord, ReadTables, UPLOADS, UploadRecord};
use crate::subsystems::Subsystems;

pub(super) fn record_upload(
    state: &mut Subsystems,
    cx: &mut Context,
    RecordUpload { caller, path, artifact, detail }: RecordUpload,
) -> Result<(), ApiError> {
    let user = caller.user.id;
    match artifact {
        Some(id) => state.artifacts.commit(cx, &state.hosts, id, caller.name())?,
        None => forget_uploads(state, cx, &[(user, path.clone())]),
    }
    let record =
        UploadRecord { user, path, master: cx.config.number, uploaded_at: cx.now.wall, artifact };
    cx.stage(UPLOADS.put(UploadRecord::key_of(user, &record.path), &record));
    cx.audit(caller.name(), AuditAction::Submit, None, &detail);
    Ok(())
}

pub(super) fn adopt_upload(cx: &mut Context, user: u32, path: &str) -> Result<(), ApiError> {
    let key = UploadRecord::key_of(user, path);
    if let Some(record) = cx.store.get(UPLOADS, key)? {
        cx.stage(UPLOADS.put(key, &UploadRecord { master: cx.config.number, ..record }));
    }
    Ok(())
}

/// Each upload is a user's number and a path.
pub(super) fn forget_uploads(state: &mut Subsystems, cx: &mut Context, uploads: &[(u32, String)]) {
    for (user, path) in uploads {
        cx.stage(UPLOADS.delete(UploadRecord::key_of(*user, path)));
        if let Some(id) = state
            .artifacts
            .catalog
            .resolve(&ArtifactRecord::name_of_uploads(*user), path)
            .map(ArtifactRecord::id)
        {
            state.artifacts.remove(cx, &state.hosts, id);
        }
    }
}
