//! Who a transfer acts as, and where that user's paths start.

use std::path::{PathBuf, is_separator};

use anyhow::Context;
use covey_spec::PathTemplate;

use crate::os;

#[derive(Clone, Debug, Default)]
pub struct RunAs {
    pub user: Option<String>,
    /// The user's password, which Windows needs before a thread may act as that user.
    pub password: Option<covey_spec::SecretString>,
    /// Where a relative path starts, in place of the user's home.
    pub workdir: Option<PathBuf>,
}

/// Resolves a user's paths. Only a thread that has become that user has one.
#[derive(Clone)]
pub(crate) struct UserPaths {
    workdir: Option<PathBuf>,
    home: Option<PathBuf>,
}

impl RunAs {
    /// Makes this thread act as the user, and so also the threads of any runtime that it starts.
    pub(crate) fn assume(&self) -> anyhow::Result<UserPaths> {
        let password = self.password.as_ref().map(|it| it.0.as_str());
        let home = os::become_user(self.user.as_deref(), password)?;
        Ok(UserPaths { home, workdir: self.workdir.clone() })
    }
}

impl UserPaths {
    /// Makes a path absolute, keeping any slash at its end.
    pub(crate) fn resolve(&self, path: &str) -> anyhow::Result<PathBuf> {
        os::check_path(path.as_ref()).with_context(|| format!("cannot use the path {path}"))?;
        self.resolve_pattern(path)
    }

    /// Like [`Self::resolve`], for a path that may have wildcards.
    pub(crate) fn resolve_pattern(&self, path: &str) -> anyhow::Result<PathBuf> {
        let (base, path) = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with(is_separator) => {
                (self.home.as_ref(), format!(".{rest}"))
            }
            _ => (self.workdir.as_ref().or(self.home.as_ref()), path.into()),
        };
        let bytes = PathTemplate::bytes_of(&path);
        if cfg!(windows) && str::from_utf8(&bytes).is_err() {
            anyhow::bail!("a path on Windows must be text, and {} is not", bytes.escape_ascii());
        }
        let path = PathBuf::from(&*os::name_of(&bytes));
        if path.is_absolute() {
            return Ok(path);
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
            let user_paths =
                UserPaths { workdir: workdir.map(Into::into), home: Some("/home".into()) };
            user_paths.resolve(path).unwrap().into_os_string()
        };
        assert_eq!([resolve("a/b/", None), resolve("/a/", None)], ["/home/a/b/", "/a/"]);
        assert_eq!(
            ["a", "~", "~/b", "~b"].map(|it| resolve(it, Some("/work"))),
            ["/work/a", "/home/.", "/home/./b", "/work/~b"]
        );
    }
}
