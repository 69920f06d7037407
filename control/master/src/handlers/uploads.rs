//! The replicated record of which master has each of the users' uploads.

use crate::api::AuditAction;
use crate::api::request::RecordUpload;
use crate::context::Context;
use crate::store::{UPLOADS, UploadRecord};

pub(super) fn record_upload(cx: &mut Context, RecordUpload { caller, path, detail }: RecordUpload) {
    let key = UploadRecord::key_of(caller.user.id, &path);
    let record = UploadRecord {
        user: caller.user.id,
        path,
        master: cx.config.number,
        uploaded_at: cx.now.wall,
    };
    cx.stage(UPLOADS.put(key, &record));
    cx.audit(caller.name(), AuditAction::Submit, None, &detail);
}

/// Each upload is a user's number and a path.
pub(super) fn forget_uploads(cx: &mut Context, uploads: &[(u32, String)]) {
    cx.stage_all(
        uploads.iter().map(|(user, path)| UPLOADS.delete(UploadRecord::key_of(*user, path))),
    );
}
