//! The artifacts that tasks have as their roots. Each is unpacked once on a host, and all its tasks share that, read-only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_base::disk;
use covey_spec::{ArtifactId, oci};
use covey_transfer::{ArtifactStore, InstallJob};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::layout::Layout;
use super::{image, prepare};

const FILES: &str = "files";
const VARIABLES: &str = "env.json";
const LAYOUT: &str = "layout";
/// A batch's next instance, or a rollback, may want a root that nothing has for the moment.
const KEEP_UNUSED: Duration = Duration::from_secs(3600);

pub(super) struct UnpackedRoot {
    pub(super) files: PathBuf,
    /// An image's variables.
    pub(super) env: BTreeMap<String, String>,
}

pub(super) struct Roots {
    folder: PathBuf,
    known: BTreeMap<ArtifactId, Known>,
    in_use: BTreeSet<ArtifactId>,
}

struct Known {
    /// Held while the root is unpacked or removed.
    lock: Arc<Mutex<()>>,
    used_at: Instant,
}

impl UnpackedRoot {
    pub(super) fn open(folder: &Path) -> anyhow::Result<Self> {
        let variables = fs::read(folder.join(VARIABLES))
            .context("its root is gone from the agent's data folder")?;
        Ok(Self { files: folder.join(FILES), env: serde_json::from_slice(&variables)? })
    }
}

impl Default for Known {
    fn default() -> Self {
        Self { lock: Arc::default(), used_at: Instant::now() }
    }
}

impl Roots {
    pub(super) fn open(layout: &Layout) -> Self {
        let names = layout.roots().read_dir().into_iter().flatten().flatten().map(|it| it.path());
        let known = names
            .filter_map(|path| Some((path.file_stem()?.to_str()?.parse().ok()?, Known::default())));
        Self { folder: layout.roots(), known: known.collect(), in_use: BTreeSet::new() }
    }

    pub(super) fn note_in_use(&mut self, ids: BTreeSet<ArtifactId>) {
        for id in std::mem::replace(&mut self.in_use, ids) {
            self.known.entry(id).or_default().used_at = Instant::now();
        }
    }

    /// Returns the work of unpacking a root, unless the host has it. Once begun, that goes on for whoever needs it next.
    pub(super) fn unpack(
        &mut self,
        store: ArtifactStore,
        job: InstallJob,
    ) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let known = self.known.entry(job.content.id).or_default();
        known.used_at = Instant::now();
        let (lock, roots) = (known.lock.clone(), self.folder.clone());
        let work = async move {
            let _held = lock.lock().await;
            let folder = roots.join(job.content.id.to_string());
            if folder.exists() {
                return Ok(());
            }
            let partial = partial_of(&folder);
            let fresh = partial.clone();
            spawn_blocking(move || {
                _ = covey_transfer::remove_tree(&fresh);
                disk::create_private_folder(&roots)?;
                anyhow::Ok(fs::create_dir_all(fresh.join(FILES))?)
            })
            .await??;
            prepare::unpack(&store, job, &partial.join(FILES)).await?;
            spawn_blocking(move || finish(&partial, &folder)).await?
        };
        async { tokio::spawn(work).await? }
    }

    pub(super) fn remove_unused(&mut self) {
        let is_unused = |id: &ArtifactId, known: &Known| {
            !self.in_use.contains(id) && known.used_at.elapsed() > KEEP_UNUSED
        };
        for (id, known) in self.known.iter().filter(|(id, known)| is_unused(id, known)) {
            let folder = self.folder.join(id.to_string());
            let partial = partial_of(&folder);
            if let Ok(held) = known.lock.clone().try_lock_owned()
                && (folder.exists() || partial.exists())
            {
                spawn_blocking(move || {
                    // Half of a root must never stand under the name of a whole one.
                    _ = covey_transfer::remove_tree(&partial);
                    _ = fs::rename(folder, &partial)
                        .and_then(|()| covey_transfer::remove_tree(&partial));
                    drop(held);
                });
            }
        }
    }
}

fn partial_of(folder: &Path) -> PathBuf {
    folder.with_extension("partial")
}

/// Applies an image's layers, and gives the root its name once it is all on disk.
fn finish(partial: &Path, folder: &Path) -> anyhow::Result<()> {
    let (files, layout) = (partial.join(FILES), partial.join(LAYOUT));
    let mut env = BTreeMap::new();
    if files.join(oci::MARKER_FILE).exists() {
        fs::rename(&files, &layout).and_then(|()| fs::create_dir(&files))?;
        env = image::unpack(&layout, &files)?;
        covey_transfer::remove_tree(&layout)?;
    }
    fs::set_permissions(&files, Permissions::from_mode(0o755))?;
    fs::write(partial.join(VARIABLES), serde_json::to_vec(&env)?)?;
    rustix::fs::syncfs(fs::File::open(partial)?)?;
    fs::rename(partial, folder)?;
    Ok(fs::File::open(folder.parent().context("a root is in a folder")?)?.sync_all()?)
}
