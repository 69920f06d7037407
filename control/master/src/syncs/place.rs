//! Where a sync writes, and whether two syncs would undo each other's work on one host.

use covey_spec::JobRequest;

#[derive(Debug)]
pub(crate) struct Place {
    /// The first is `/`, or else the user from whose folder a relative path starts.
    parts: Vec<String>,
    /// The sync removes everything else that is there.
    clears: bool,
}

impl Place {
    /// `file` is the artifact's name, if it is one file. Several such artifacts may share a folder.
    pub(crate) fn of(job: &JobRequest, file: Option<&str>) -> Self {
        let push = job.as_push();
        let dest = push.and_then(|it| it.dest.as_deref()).unwrap_or_default();
        let start = if dest.starts_with('/') {
            "/"
        } else {
            job.options.run_as.as_deref().unwrap_or_default()
        };
        let names = dest.split('/').filter(|name| !matches!(*name, "" | "."));
        let parts = [start].into_iter().chain(names).chain(file.filter(|_| dest.ends_with('/')));
        let clears = file.is_none()
            && push.is_some_and(|it| it.atomic || (it.delete && it.filter == Default::default()));
        Self { parts: parts.map(Into::into).collect(), clears }
    }

    pub(crate) fn clashes_with(&self, other: &Self) -> bool {
        let removes =
            |outer: &Self, inner: &Self| outer.clears && inner.parts.starts_with(&outer.parts);
        self.parts == other.parts || removes(self, other) || removes(other, self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::request;

    #[test]
    fn syncs_clash_at_one_path_and_below_one_that_deletes() {
        let place = |dest: &str, delete: bool, file| {
            let job = json!({"kind": "push", "all": true, "source": "artifact://a:1", "dest": dest, "delete": delete});
            Place::of(&request(job), file)
        };
        let (merges, deletes) = (place("/srv/app", false, None), place("/srv/app", true, None));
        assert!(merges.clashes_with(&place("/srv//./app/", false, None)));
        assert!(!merges.clashes_with(&place("srv/app", false, None)));
        let (inner, file) =
            (place("/srv/app/conf", false, None), place("/srv/app/", false, Some("a")));
        assert!(!merges.clashes_with(&inner) && !merges.clashes_with(&file));
        assert!(deletes.clashes_with(&inner) && file.clashes_with(&deletes));
        assert!(!file.clashes_with(&place("/srv/app/", false, Some("b"))));
    }
}
