//! Which of two programs is the newer, for a host that takes only signed programs.

use semver::Version;

/// The publisher's signature covers both fields: the first is in the program, and the second in the
/// signature's trusted comment.
pub(super) struct Release {
    pub(super) version: Version,
    /// In seconds since 1970.
    pub(super) signed_at: Option<u64>,
}

/// Why a program is not an upgrade. Each text completes the sentence "this host runs covey X, and …".
#[derive(Debug, thiserror::Error)]
pub(crate) enum NotNewer {
    #[error("this is the older {0}")]
    Older(Version),
    #[error("this is another build of that version, with no later signature")]
    SameVersion,
    #[error("this gives no version like 1.2.3")]
    NoVersion,
}

impl Release {
    pub(super) fn check_follows(&self, running: &Self) -> Result<(), NotNewer> {
        let is_signed_later = match (self.signed_at, running.signed_at) {
            (Some(new), Some(old)) => new > old,
            _ => false,
        };
        match self.version.cmp_precedence(&running.version) {
            std::cmp::Ordering::Greater => Ok(()),
            std::cmp::Ordering::Equal if is_signed_later => Ok(()),
            std::cmp::Ordering::Equal => Err(NotNewer::SameVersion),
            std::cmp::Ordering::Less => Err(NotNewer::Older(self.version.clone())),
        }
    }
}

/// Reads what `covey --version` prints.
pub(super) fn parse_version(printed: &str) -> Option<Version> {
    printed.strip_prefix("covey ")?.split_whitespace().next()?.parse().ok()
}

/// minisign puts the time in the trusted comment, unless the signer gives a comment of their own.
pub(super) fn parse_timestamp(trusted_comment: &str) -> Option<u64> {
    trusted_comment.split_whitespace().find_map(|it| it.strip_prefix("timestamp:")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_decides_and_then_the_time_of_the_signature() {
        let release = |version: &str, comment| Release {
            version: parse_version(&format!("covey {version}\n")).unwrap(),
            signed_at: parse_timestamp(comment),
        };
        let running = release("0.9.0", "timestamp:500\tfile:covey\thashed");
        for (version, comment, follows) in [
            ("0.10.0", "timestamp:1", true),
            ("1.0.0", "our own words", true),
            ("0.8.9", "timestamp:900", false),
            ("0.9.0-rc.1", "timestamp:900", false),
            ("0.9.0", "timestamp:501\tfile:covey", true),
            ("0.9.0", "timestamp:500", false),
            ("0.9.0+later", "timestamp:499", false),
            ("0.9.0", "our own words", false),
        ] {
            let checked = release(version, comment).check_follows(&running);
            assert_eq!(checked.is_ok(), follows, "{version} {comment}");
        }
    }
}
