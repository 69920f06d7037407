//! What a request to the registry asks for.

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Resource<'a> {
    /// A client's check that this is a registry.
    Base,
    /// `reference` is a tag or a digest.
    Manifest {
        name: &'a str,
        reference: &'a str,
    },
    Blob {
        name: &'a str,
        digest: &'a str,
    },
    Tags {
        name: &'a str,
    },
}

/// The range that was asked for starts past the end.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Unsatisfiable;

impl<'a> Resource<'a> {
    pub(super) fn parse(path: &'a str) -> Option<Self> {
        if matches!(path, "/v2" | "/v2/") {
            return Some(Self::Base);
        }
        // A name may itself have parts like `blobs`.
        let (rest, last) = path.strip_prefix("/v2/")?.rsplit_once('/')?;
        match rest.rsplit_once('/')? {
            (name, "manifests") => Some(Self::Manifest { name, reference: last }),
            (name, "blobs") if last.contains(':') => Some(Self::Blob { name, digest: last }),
            (name, "tags") if last == "list" => Some(Self::Tags { name }),
            _ => None,
        }
    }
}

/// Reads a `Range` header. `None` unless it asks for one range of bytes, in which case RFC 9110 lets a server send them all.
pub(super) fn parse_range(
    header: &str,
    size_bytes: u64,
) -> Option<Result<Range<u64>, Unsatisfiable>> {
    let range = match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", count) => size_bytes.saturating_sub(count.parse().ok()?)..size_bytes,
        (first, "") => first.parse().ok()?..size_bytes,
        (first, last) => {
            let (first, last) = first
                .parse::<u64>()
                .ok()
                .zip(last.parse::<u64>().ok())
                .filter(|(first, last)| first <= last)?;
            first..last.saturating_add(1).min(size_bytes)
        }
    };
    Some(if range.is_empty() { Err(Unsatisfiable) } else { Ok(range) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_read_from_its_end() {
        let name = "a/blobs/b";
        assert_eq!(
            Resource::parse("/v2/a/blobs/b/manifests/1.0"),
            Some(Resource::Manifest { name, reference: "1.0" })
        );
        assert_eq!(
            Resource::parse("/v2/a/blobs/b/blobs/sha256:00"),
            Some(Resource::Blob { name, digest: "sha256:00" })
        );
        assert_eq!(Resource::parse("/v2/a/blobs/b/tags/list"), Some(Resource::Tags { name }));
        assert_eq!(
            ["/v2/a/blobs/latest", "/v2/_catalog", "/"].map(Resource::parse),
            [None, None, None]
        );
    }

    #[test]
    fn a_range_is_cut_to_the_blob() {
        let of_ten = |header| parse_range(header, 10);
        assert_eq!(
            ["bytes=2-4", "bytes=2-", "bytes=-3", "bytes=8-99"].map(of_ten),
            [2..5, 2..10, 7..10, 8..10].map(|it| Some(Ok(it)))
        );
        assert_eq!(
            ["bytes=10-", "bytes=-0"].map(of_ten),
            [Some(Err(Unsatisfiable)), Some(Err(Unsatisfiable))]
        );
        assert_eq!(["bytes=4-2", "bytes=0-1,3-4", "lines=1-2"].map(of_ten), [None, None, None]);
    }
}
