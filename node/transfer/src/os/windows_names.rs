//! The names that Windows can hold. NT would take more, but most programs could not then open them.

use std::collections::HashMap;
use std::io;

use covey_chunking::{EntryId, Kind, Manifest};

const DEVICES: [&str; 6] = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"];
const MAX_UNITS: usize = 255;

#[cfg_attr(not(windows), expect(unreachable_pub, reason = "only Windows exports it"))]
pub fn check_name(name: &[u8]) -> io::Result<()> {
    flaw_of(name).map_or(Ok(()), |flaw| Err(cannot_hold(&flaw)))
}

/// The first entry below the root that cannot be written.
pub(crate) fn find_unfit(manifest: &Manifest) -> Option<(EntryId, io::Error)> {
    let mut seen = HashMap::new();
    let is_written = |&id: &EntryId| !matches!(manifest.entry(id).kind, Kind::Skipped(_));
    manifest.ids().skip(1).filter(is_written).find_map(|id| {
        let entry = manifest.entry(id);
        let name = manifest.name(id);
        let twin = seen.insert((entry.parent, crate::cursor::fold_case(name)), id);
        let error = match (check_name(name), twin, entry.kind) {
            (Err(error), ..) => error,
            (_, Some(twin), _) => {
                let twin = String::from_utf8_lossy(manifest.name(twin));
                cannot_hold(&format!("differs only in case from {twin}"))
            }
            (.., Kind::Symlink { .. }) => {
                io::Error::other("it is a symlink, and none is made on Windows; --exclude it")
            }
            _ => return None,
        };
        Some((id, error))
    })
}

fn flaw_of(name: &[u8]) -> Option<String> {
    let Ok(name) = str::from_utf8(name) else { return Some("is not UTF-8".into()) };
    let stem = name.split('.').next().unwrap_or_default().trim_end_matches(' ').to_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT")).map(str::parse::<char>);
    let is_port = matches!(port, Some(Ok('1'..='9' | '¹' | '²' | '³')));
    if let Some(it) = name.chars().find(|&it| it < ' ' || r#"<>:"/\|?*"#.contains(it)) {
        Some(format!("has {it:?} in it"))
    } else if name.ends_with(['.', ' ']) {
        Some("ends in a dot or a space".into())
    } else if is_port || DEVICES.contains(&&*stem) {
        Some(format!("stands for the device {stem}"))
    } else {
        (name.encode_utf16().count() > MAX_UNITS).then(|| "is over 255 characters".into())
    }
}

fn cannot_hold(flaw: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidFilename,
        format!("Windows cannot hold a name that {flaw}"),
    )
}

#[cfg(test)]
mod tests {
    use covey_chunking::{Builder, Item, Meta};

    use super::*;

    #[test]
    fn a_name_that_windows_would_misread_is_refused() {
        let long = "a".repeat(256);
        let bad = ["a:b", r"..\x", "a?", "a\n", "a.", "a ", "..", "nul", "Aux.c", "com1 .x", &long];
        for name in bad {
            assert!(check_name(name.as_bytes()).is_err(), "{name}");
        }
        for name in [".git", "a b", "console", "com", "com10", "x.nul", "数据", &long[1..]] {
            assert_eq!(flaw_of(name.as_bytes()), None);
        }
        assert!(check_name(b"\xff").is_err());
    }

    #[test]
    fn names_in_one_folder_must_differ_in_more_than_case() {
        let unfit = |entries: &[(usize, &str)]| {
            let mut builder = Builder::default();
            for &(depth, name) in [(0, "")].iter().chain(entries) {
                let meta = Meta { mode: 0o755, modified_seconds: 0, modified_nanos: 0 };
                builder.push(depth, name.as_bytes(), meta, Item::Folder).unwrap();
            }
            find_unfit(&builder.finish().unwrap()).map(|(id, error)| (id, error.to_string()))
        };
        assert_eq!(unfit(&[(1, "A"), (2, "a"), (1, "b")]), None);
        let error = "Windows cannot hold a name that differs only in case from É";
        assert_eq!(unfit(&[(1, "É"), (1, "é")]), Some((2, error.into())));
    }
}
