//! Who a transfer acts as, and where that user's paths start.

use std::path::{Path, PathBuf, is_separator};

use anyhow::Context;

use crate::os;

#[derive(Clone, Debug, Default)]
pub struct RunAs {
    pub user: Option<String>,
    /// That user's, without which Windows lets no one act as them.
    pub password: Option<covey_spec::SecretString>,
    /// Where a relative path starts, in place of the user's home.
    pub workdir: Option<PathBuf>,
}

/// Only a thread that has become the actor has one.
#[derive(Clone)]
pub(crate) struct Acting {
    workdir: Option<PathBuf>,
    home: Option<PathBuf>,
}

impl RunAs {
    /// Holds for this thread, and for those of a runtime that it goes on to run.
    pub(crate) fn assume(&self) -> anyhow::Result<Acting> {
        let password = self.password.as_ref().map(|it| it.0.as_str());
        let home = os::become_user(self.user.as_deref(), password)?;
        Ok(Acting { home, workdir: self.workdir.clone() })
    }
}

impl Acting {
    /// A slash at the end is kept.
    pub(crate) fn resolve(&self, path: &str) -> anyhow::Result<PathBuf> {
        os::check_path(path.as_ref()).with_context(|| format!("cannot use the path {path}"))?;
        self.resolve_pattern(path)
    }

    /// The same for a path that may have wildcards.
    pub(crate) fn resolve_pattern(&self, path: &str) -> anyhow::Result<PathBuf> {
        let (base, path) = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with(is_separator) => {
                (self.home.as_ref(), format!(".{rest}"))
            }
            _ => (self.workdir.as_ref().or(self.home.as_ref()), path.into()),
        };
        if Path::new(&path).is_absolute() {
            return Ok(path.into());
        }
        Ok(base.context("the user has no home folder; give an absolute path")?.join(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_path_starts_at_the_work_folder_or_else_at_home() {
        let resolve = |path, workdir: Option<&str>| {
            let acting = Acting { workdir: workdir.map(Into::into), home: Some("/home".into()) };
            acting.resolve(path).unwrap().into_os_string()
        };
        assert_eq!([resolve("a/b/", None), resolve("/a/", None)], ["/home/a/b/", "/a/"]);
        assert_eq!(
            ["a", "~", "~/b", "~b"].map(|it| resolve(it, Some("/work"))),
            ["/work/a", "/home/.", "/home/./b", "/work/~b"]
        );
    }
}
