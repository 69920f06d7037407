//! Gives an instance its folder, its artifacts and its ports, and takes them away again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use covey_agent_core::{StoredWorkloads, WorkloadEvent};
use covey_base::disk;
use covey_report::Status;
use covey_transfer::{ArtifactStore, InstallJob, ReceiverEvent};
use covey_wire::Revision;
use covey_workload::{InstanceId, Ports};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_blocking};

use super::layout::{Layout, OTHER_USERS_FOLDER};
use super::roots::Roots;
use crate::driver::Transfers;
use crate::os::Account;

/// Below the ports that Linux gives to outgoing connections.
const FREE_PORTS: Range<u16> = 20_000..32_000;
const MAX_PORT_TRIES: usize = 1000;

#[derive(Default)]
pub(super) struct Preparations(BTreeMap<InstanceId, Preparation>);

struct Preparation {
    work: AbortHandle,
    /// A socket named after each chosen port, so that no other agent on this machine chooses it before the task listens.
    _claims: Vec<UnixDatagram>,
}

impl Preparations {
    pub(super) fn begin(
        &mut self,
        layout: &Layout,
        transfers: &Transfers,
        roots: &mut Roots,
        instance: InstanceId,
        revision: Arc<Revision>,
        taken: &BTreeSet<u16>,
    ) -> anyhow::Result<()> {
        let (mut ports, mut claims) = (Ports::new(), Vec::new());
        for (name, fixed) in revision.spec.ports() {
            let port = fixed.map_or_else(|| claim_free_port(taken, &mut claims), Ok)?;
            ports.insert(name.clone(), port);
        }
        let content_of = |reference: &String| {
            revision
                .artifacts
                .get(reference)
                .cloned()
                .with_context(|| format!("the artifact {reference} has been removed"))
        };
        let (mut installs, mut unpackings) = (Vec::<(String, _)>::new(), Vec::new());
        for task in revision.spec.tasks.values() {
            if let Some(reference) =
                task.artifact.as_ref().filter(|&it| installs.iter().all(|(known, _)| known != it))
            {
                installs.push((
                    reference.clone(),
                    transfers.unpacking(
                        instance,
                        content_of(reference)?,
                        revision.spec.user.clone(),
                    ),
                ));
            }
            if let Some(reference) = task.root() {
                let job = transfers.unpacking(instance, content_of(reference)?, None);
                unpackings
                    .push((reference.clone(), roots.unpack(transfers.artifacts.clone(), job)));
            }
        }
        let (layout, store, events) =
            (layout.clone(), transfers.artifacts.clone(), transfers.events.clone());
        let work = async move {
            let folder = spawn_blocking(move || {
                make_folder(&layout, instance, revision.spec.user.as_deref())
            })
            .await??;
            for (reference, unpacking) in unpackings {
                unpacking.await.with_context(|| format!("cannot unpack {reference}"))?;
            }
            for (number, (reference, job)) in installs.into_iter().enumerate() {
                let list = |folder: PathBuf| {
                    spawn_blocking(
                        move || if number == 0 { BTreeSet::new() } else { files_in(&folder) },
                    )
                };
                let earlier = list(folder.clone()).await?;
                unpack(&store, job, &folder)
                    .await
                    .with_context(|| format!("cannot unpack {reference}"))?;
                if let Some((path, _)) = earlier.difference(&list(folder.clone()).await?).next() {
                    bail!(
                        "{reference} and another task's artifact both have {}, and tasks share a folder",
                        path.strip_prefix(&folder)?.display()
                    );
                }
            }
            anyhow::Ok(ports)
        };
        let work = tokio::spawn(async move {
            events.workloads(WorkloadEvent::Prepared {
                instance,
                result: work.await.map_err(|error| format!("{error:#}")),
            })
        });
        self.0.insert(instance, Preparation { work: work.abort_handle(), _claims: claims });
        Ok(())
    }

    /// The instance's logs stay for a while.
    pub(super) fn remove(&mut self, layout: Layout, instance: InstanceId) {
        self.0.remove(&instance).into_iter().for_each(|it| it.work.abort());
        spawn_blocking(move || remove_folder(&layout.instance(instance)));
    }
}

/// Removes the folders that a crash has left behind.
pub(super) fn remove_strays(layout: &Layout, stored: &StoredWorkloads) {
    // With no state at all, it is not known which are strays.
    if stored.generation == Default::default() {
        return;
    }
    let known =
        BTreeSet::from_iter(stored.instances.iter().map(|it| layout.instance(it.assigned.id)));
    let all = layout.instances().read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let strays = Vec::from_iter(all.filter(|path| !known.contains(path)));
    if !strays.is_empty() {
        spawn_blocking(move || strays.iter().for_each(|path| remove_folder(path)));
    }
}

fn claim_free_port(taken: &BTreeSet<u16>, claims: &mut Vec<UnixDatagram>) -> anyhow::Result<u16> {
    for port in std::iter::repeat_with(|| fastrand::u16(FREE_PORTS))
        .take(MAX_PORT_TRIES)
        .filter(|port| !taken.contains(port))
    {
        if let Ok(claim) =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("covey-port-{port}"))?)
            && TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()
        {
            claims.push(claim);
            return Ok(port);
        }
    }
    bail!("no port from {} to {} is free", FREE_PORTS.start, FREE_PORTS.end - 1)
}

fn make_folder(
    layout: &Layout,
    instance: InstanceId,
    user: Option<&str>,
) -> anyhow::Result<PathBuf> {
    let (account, own) = (Account::find(user)?, layout.instance(instance));
    disk::create_private_folder(&layout.instances())?;
    let make = |folder: &Path| {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("cannot make {}", folder.display()))
    };
    if !account.is_another() {
        return make(&own).map(|()| own);
    }
    let folder = Path::new(OTHER_USERS_FOLDER).join(instance.to_string());
    match symlink(&folder, &own) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        linked => linked.with_context(|| format!("cannot make {}", own.display()))?,
    }
    make(&folder)?;
    fs::set_permissions(OTHER_USERS_FOLDER, fs::Permissions::from_mode(0o711))?;
    account
        .give(fs::File::open(&folder)?)
        .with_context(|| format!("cannot give {} to {}", folder.display(), account.name))?;
    Ok(folder)
}

/// Dropping the future ends the install.
pub(super) async fn unpack(
    store: &ArtifactStore,
    mut job: InstallJob,
    folder: &Path,
) -> anyhow::Result<()> {
    job.receive.dest = format!(
        "{}/",
        folder.to_str().context("the agent's data folder has a name that is not UTF-8")?
    );
    let (sender, mut outcomes) = mpsc::unbounded_channel();
    let report = move |event| {
        if let ReceiverEvent::Finished { outcome, .. } = event {
            _ = sender.send(outcome);
        }
    };
    let _receiver = covey_transfer::install(store, job, report).context("cannot start a thread")?;
    match outcomes.recv().await.context("the install has crashed")? {
        outcome if outcome.status == Status::Ok => Ok(()),
        outcome => bail!("{}", outcome.error.unwrap_or_default()),
    }
}

/// Each with its inode, which an install changes when it replaces the file.
fn files_in(root: &Path) -> BTreeSet<(PathBuf, u64)> {
    let (mut files, mut folders) = (BTreeSet::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|it| it.is_dir()) {
                folders.push(entry.path());
            } else {
                files.insert((entry.path(), entry.ino()));
            }
        }
    }
    files
}

fn remove_folder(own: &Path) {
    let elsewhere = fs::read_link(own)
        .ok()
        .filter(|target| target.parent() == Some(Path::new(OTHER_USERS_FOLDER)));
    for folder in elsewhere.iter().map(PathBuf::as_path).chain([own]) {
        match covey_transfer::remove_tree(folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return tracing::warn!("cannot remove {}: {error}", folder.display());
            }
            _ => {}
        }
    }
}
