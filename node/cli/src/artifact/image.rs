//! Copies one container image, from a layout or a registry, into an OCI layout that has nothing else.
//!
//! The same image gives the same files, wherever it comes from. The master checks each blob against its digest.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_spec::oci::{self, Descriptor, Manifest};
use serde_json::json;

use super::registry::Registry;

const LAYOUT_PREFIX: &str = "oci:";
const REGISTRY_PREFIX: &str = "docker://";

enum Origin {
    Layout(PathBuf),
    Registry(Box<Registry>),
}

pub(super) fn is_image(source: &str) -> bool {
    source.starts_with(LAYOUT_PREFIX) || source.starts_with(REGISTRY_PREFIX)
}

/// With any `platforms`, the other images of an index are left out. The index itself stays as it is, and so keeps its digest.
pub(super) fn copy(source: &str, platforms: &[String], to: &Path) -> anyhow::Result<()> {
    let opened = match source.strip_prefix(REGISTRY_PREFIX) {
        Some(image) => {
            Registry::open(image).map(|(registry, root)| (Origin::Registry(registry.into()), root))
        }
        None => open_layout(source.trim_start_matches(LAYOUT_PREFIX)),
    };
    opened
        .and_then(|(mut origin, root)| copy_blobs(&mut origin, root, platforms, to))
        .with_context(|| format!("cannot read {source}"))
}

/// `place` is `DIR`, or `DIR:TAG` for a layout with several images.
fn open_layout(place: &str) -> anyhow::Result<(Origin, Descriptor)> {
    let (folder, tag) = match place.rsplit_once(':') {
        Some((folder, tag)) if !Path::new(place).exists() => (folder, Some(tag)),
        _ => (place, None),
    };
    let mut images = read_manifest(&Path::new(folder).join(oci::INDEX_FILE))
        .context("it is not an OCI image layout")?
        .manifests;
    let tags = Vec::from_iter(images.iter().filter_map(Descriptor::tag)).join(", ");
    images.retain(|it| tag.is_none() || it.tag() == tag);
    match <[_; 1]>::try_from(images) {
        Ok([root]) => Ok((Origin::Layout(folder.into()), root)),
        Err(images) => bail!(
            "{} of its images match; choose one, as in oci:{folder}:TAG, of the tags: {tags}",
            images.len()
        ),
    }
}

fn copy_blobs(
    origin: &mut Origin,
    root: Descriptor,
    platforms: &[String],
    to: &Path,
) -> anyhow::Result<()> {
    ensure!(
        root.is_manifest(),
        "it is a {:?}, and not an OCI image or one of Docker's schema 2",
        root.media_type
    );
    for folder in ["", "blobs", "blobs/sha256"].map(|name| to.join(name)) {
        fs::create_dir(&folder).and_then(|()| set_mode(&folder, 0o755))?;
    }
    write(
        &to.join(oci::MARKER_FILE),
        json!({"imageLayoutVersion": "1.0.0"}).to_string().as_bytes(),
    )?;
    write(
        &to.join(oci::INDEX_FILE),
        json!({"schemaVersion": 2, "manifests": [root]}).to_string().as_bytes(),
    )?;
    let root_path = to.join(oci::blob_path(&root.digest)?);
    let (mut copied, mut uncopied) = (BTreeSet::new(), vec![root]);
    while let Some(blob) = uncopied.pop() {
        if !copied.insert(blob.digest.clone()) {
            continue;
        }
        ensure!(copied.len() <= oci::MAX_BLOBS, "it has more than {} blobs", oci::MAX_BLOBS);
        let path = to.join(oci::blob_path(&blob.digest)?);
        let size_bytes = origin
            .open(&blob)
            .and_then(|bytes| write(&path, bytes.take(blob.size)))
            .with_context(|| format!("the blob {}", blob.digest))?;
        ensure!(
            size_bytes == blob.size,
            "the blob {} has only {size_bytes} of its {} bytes",
            blob.digest,
            blob.size
        );
        if blob.is_manifest() {
            let manifest = read_manifest(&path)?;
            let is_wanted = |it: &&Descriptor| {
                platforms.is_empty()
                    || it
                        .platform
                        .as_ref()
                        .is_none_or(|own| platforms.iter().any(|wanted| own.is(wanted)))
            };
            if let Some(missing) = platforms.iter().find(|wanted| lacks_platform(&manifest, wanted))
            {
                bail!("it has no image for {missing}");
            }
            uncopied.extend(
                manifest
                    .manifests
                    .iter()
                    .filter(is_wanted)
                    .chain(manifest.blobs().filter(|it| it.urls.is_empty()))
                    .cloned(),
            );
        }
    }
    // An image that is no index has its platform in its configuration.
    if let Some(config) = read_manifest(&root_path)?.config.filter(|_| !platforms.is_empty()) {
        let own: oci::Platform = read_json(&to.join(oci::blob_path(&config.digest)?))
            .context("it does not say what its platform is")?;
        if let Some(missing) = platforms.iter().find(|wanted| !own.is(wanted)) {
            bail!("it has no image for {missing}");
        }
    }
    Ok(())
}

fn lacks_platform(index: &Manifest, wanted: &str) -> bool {
    let mut platforms = index.manifests.iter().filter_map(|it| it.platform.as_ref()).peekable();
    platforms.peek().is_some() && !platforms.any(|it| it.is(wanted))
}

impl Origin {
    fn open(&mut self, blob: &Descriptor) -> anyhow::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Layout(folder) => {
                Box::new(File::open(folder.join(oci::blob_path(&blob.digest)?))?)
            }
            Self::Registry(registry) => Box::new(registry.open_blob(blob)?),
        })
    }
}

fn read_manifest(path: &Path) -> anyhow::Result<Manifest> {
    read_json(path)
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    serde_json::from_reader(io::BufReader::new(file.take(oci::MAX_MANIFEST_BYTES)))
        .with_context(|| format!("{} is not a manifest", path.display()))
}

fn write(path: &Path, mut bytes: impl Read) -> anyhow::Result<u64> {
    let size_bytes = io::copy(&mut bytes, &mut File::create_new(path)?)?;
    set_mode(path, 0o644)?;
    Ok(size_bytes)
}

/// Modes count in an artifact's hash, so the umask must not.
#[cfg_attr(not(unix), expect(unused_variables))]
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    Ok(())
}
