//! Turns an OCI image layout into the files of a root. An image is not trusted: nothing that it names can lead outside the root.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_base::TarHeaderLimit;
use covey_spec::oci::{self, Descriptor, Manifest, Platform};
use serde::Deserialize;
use tar::{Archive, Entry, EntryType};

use crate::os::{descriptor_path, open_in_root};

/// A layer removes what a lower one has by an entry whose name starts with this, and all of a folder by the next.
const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// Several times what the largest images for machine learning have.
const MAX_UNPACKED_BYTES: u64 = 256 << 30;
/// An index may name another.
const MAX_INDEXES: usize = 4;

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

/// Applies the layers of the image for this host to the empty folder `root`. Returns the image's variables.
pub(super) fn unpack(layout: &Path, root: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    let layout = File::open(layout)?;
    let open = |path: &str| {
        open_in_root(&layout, path.as_ref())
            .and_then(|it| File::open(descriptor_path(&it)))
            .with_context(|| format!("cannot read {path}"))
    };
    let blob = |it: &Descriptor| open(&oci::blob_path(&it.digest)?);
    let platform = format!("linux/{}", architecture());
    let mut manifest: Manifest = read_json(open(oci::INDEX_FILE)?)?;
    for _ in 0..MAX_INDEXES {
        let is_ours = |it: &&Descriptor| it.platform.as_ref().is_none_or(|it| it.is(&platform));
        let Some(found) = manifest.manifests.iter().filter(is_ours).find_map(|it| blob(it).ok())
        else {
            break;
        };
        manifest = read_json(found)?;
    }
    let configuration =
        manifest.config.as_ref().with_context(|| format!("it has no image for {platform}"))?;
    let Configuration { platform: its, config } = read_json(blob(configuration)?)?;
    ensure!(
        its.is(&platform),
        "it is for {}/{}, and this host is {platform}",
        its.os,
        its.architecture
    );

    let (root, mut size_bytes) = (File::open(root)?, 0);
    for layer in manifest.layers() {
        let file = BufReader::new(blob(layer)?);
        let tar: Box<dyn Read> = match layer.media_type.rsplit(['+', '.']).next() {
            Some("gzip") => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            Some("zstd") => Box::new(zstd::Decoder::with_buffer(file)?),
            Some("tar") => Box::new(file),
            _ => bail!("it has a layer of the unknown type {}", layer.media_type),
        };
        apply_layer(&root, tar, &mut size_bytes)
            .with_context(|| format!("the layer {}", layer.digest))?;
    }
    let variables = config.and_then(|it| it.env).unwrap_or_default();
    let pairs =
        variables.iter().filter(|it| !it.contains('\0')).filter_map(|it| it.split_once('='));
    Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}

/// This host's, by the name that images use.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

fn read_json<T: serde::de::DeserializeOwned>(file: File) -> anyhow::Result<T> {
    serde_json::from_reader(BufReader::new(file.take(oci::MAX_MANIFEST_BYTES)))
        .context("a manifest is not valid")
}

fn apply_layer(root: &File, tar: impl Read, size_bytes: &mut u64) -> anyhow::Result<()> {
    let limit = TarHeaderLimit::default();
    let mut archive = Archive::new(limit.apply_to(tar));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    // A whiteout removes only what the lower layers have.
    let mut written = BTreeSet::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        *size_bytes = size_bytes.saturating_add(entry.size());
        ensure!(*size_bytes <= MAX_UNPACKED_BYTES, "the image has over 256 GiB of files");
        let path = plain_path(&entry.path()?)?;
        limit
            .lifted(|| {
                apply_entry(root, &mut entry, &path, &written)?;
                anyhow::Ok(io::copy(&mut entry, &mut io::sink())?)
            })
            .with_context(|| format!("cannot unpack {}", path.display()))?;
        written.extend(path.ancestors().map(Path::to_owned));
    }
    Ok(())
}

fn apply_entry(
    root: &File,
    entry: &mut Entry<impl Read>,
    path: &Path,
    written: &BTreeSet<PathBuf>,
) -> anyhow::Result<()> {
    let Some((folder, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
    let parent = open_or_make(root, folder)?;
    let own = descriptor_path(&parent).join(name);
    match (name.to_str().filter(|it| it.starts_with(WHITEOUT)), entry.header().entry_type()) {
        (Some(OPAQUE), _) => remove_lower(&descriptor_path(&parent), folder, written)?,
        (Some(whiteout), _) => {
            let name = &whiteout[WHITEOUT.len()..];
            ensure!(!matches!(name, "" | "." | ".."), "it is no valid whiteout");
            if !written.contains(&folder.join(name)) {
                remove(&own.with_file_name(name))?;
            }
        }
        (None, EntryType::Directory) => {
            if !own.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                remove(&own)?;
            }
            entry.unpack(&own)?;
            // An agent that is not root must still be able to fill it.
            fs::set_permissions(&own, Permissions::from_mode(entry.header().mode()? | 0o700))?;
        }
        (None, EntryType::Link) => {
            let target = plain_path(&entry.link_name()?.context("it is a link to nothing")?)?;
            let (folder, name) =
                target.parent().zip(target.file_name()).context("it is a link to the root")?;
            let other_parent = open_in_root(root, folder)?;
            remove(&own)?;
            fs::hard_link(descriptor_path(&other_parent).join(name), &own)?;
        }
        (
            None,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse | EntryType::Symlink,
        ) => {
            remove(&own)?;
            entry.unpack(&own)?;
        }
        // A sandbox has devices of its own.
        (None, _) => {}
    }
    Ok(())
}

/// Without any leading `/` or `./`.
fn plain_path(path: &Path) -> anyhow::Result<PathBuf> {
    ensure!(
        !path.components().any(|it| it == Component::ParentDir),
        "it has the path {}",
        path.display()
    );
    Ok(path.components().filter(|it| matches!(it, Component::Normal(_))).collect())
}

fn open_or_make(root: &File, folder: &Path) -> io::Result<OwnedFd> {
    match (open_in_root(root, folder), folder.parent().zip(folder.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
            let parent = open_or_make(root, parent)?;
            let own = descriptor_path(&parent).join(name);
            fs::create_dir(&own)
                .and_then(|()| fs::set_permissions(&own, Permissions::from_mode(0o755)))?;
            open_in_root(root, folder)
        }
        (opened, _) => opened,
    }
}

/// Empties a folder of all that this layer has not written. `own` leads to it, and `path` is its name in the layer.
fn remove_lower(own: &Path, path: &Path, written: &BTreeSet<PathBuf>) -> io::Result<()> {
    for child in fs::read_dir(own)? {
        let child = child?;
        let path = path.join(child.file_name());
        if !written.contains(&path) {
            remove(&child.path())?;
        } else if child.file_type()?.is_dir() {
            remove_lower(&child.path(), &path, written)?;
        }
    }
    Ok(())
}

/// It follows no symlink at the end of the path.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(it) if it.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A path that ends with `/` is a folder, `a -> b` a symlink, `a = b` a hard link, and any other a file.
    fn layer(entries: &[&str]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for entry in entries {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o755);
            header.set_uid(rustix::process::geteuid().as_raw().into());
            header.set_gid(rustix::process::getegid().as_raw().into());
            let link = [(" -> ", EntryType::Symlink), (" = ", EntryType::Link)]
                .into_iter()
                .find_map(|(sign, kind)| Some((entry.split_once(sign)?, kind)));
            let plain =
                if entry.ends_with('/') { EntryType::Directory } else { EntryType::Regular };
            header.set_entry_type(link.map_or(plain, |it| it.1));
            match link {
                Some(((path, target), _)) => tar.append_link(&mut header, path, target),
                None => tar.append_data(&mut header, entry, io::empty()),
            }
            .unwrap();
        }
        tar.into_inner().unwrap()
    }

    fn apply(root: &Path, entries: &[&str]) -> anyhow::Result<()> {
        apply_layer(&File::open(root)?, &layer(entries)[..], &mut 0)
    }

    #[test]
    fn a_whiteout_removes_only_what_lower_layers_have() {
        let root = tempfile::tempdir().unwrap();
        apply(root.path(), &["a/old", "a/sub/old", "b/gone", "b/kept", "c/was-a-folder"]).unwrap();
        apply(root.path(), &["a/sub/new", "a/.wh..wh..opq", "b/.wh.gone", "b/same = b/kept", "c"])
            .unwrap();
        let exists = |path| root.path().join(path).exists();
        assert_eq!(["a/sub/new", "b/kept", "b/same", "c"].map(exists), [true; 4]);
        assert_eq!(
            ["a/old", "a/sub/old", "b/gone", "b/.wh.gone", "c/was-a-folder"].map(exists),
            [false; 5]
        );
    }

    #[test]
    fn a_name_that_would_fill_the_memory_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let error = apply(root.path(), &[&"a".repeat(5 << 20)]).unwrap_err();
        assert!(error.to_string().contains("over 4 MiB of headers"));
    }

    #[test]
    fn no_link_leads_out_of_the_root() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(outside.path().join("kept"), "").unwrap();
        let link = format!("out -> {}", outside.path().display());
        for entry in ["out/new", "out/.wh.kept", "out/.wh..wh..opq", "copy = out/kept", "out/"] {
            _ = apply(root.path(), &[&link, entry]);
            assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1, "{entry}");
            assert!(
                outside.path().join("kept").exists() && !root.path().join("copy").exists(),
                "{entry}"
            );
        }
        apply(root.path(), &["run/", "var/run -> /run", "var/run/inside"]).unwrap();
        assert!(root.path().join("run/inside").exists());
    }
}
