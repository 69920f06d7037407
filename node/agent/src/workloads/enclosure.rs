//! A task's cgroups and its sandbox, which its supervisor makes, and in which each of its processes starts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use covey_spec::Program;
use covey_workload::{Priority, TASK_FOLDER};

use super::protocol::{TAG_VARIABLE, TaskRun};
use super::roots::UnpackedRoot;
use crate::os::{
    Account, Cgroups, Child, Confinement, Launch, Sandbox, SandboxSpec, SpawnError, TaskControls,
};
use crate::supervisor::launch;
use crate::supervisor::protocol::TaskSetting;

/// Only root may listen on a lower port.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub(super) struct Enclosure {
    pub(super) setting: TaskSetting,
    pub(super) sandbox: Option<Sandbox>,
    pub(super) cgroups: Cgroups,
    account: Account,
}

impl Enclosure {
    pub(super) fn create(run: &TaskRun, tag: &str) -> anyhow::Result<Self> {
        let (spec, is_preemptible) = (&run.spec, run.priority.is_preemptible());
        let missing = spec.secrets.iter().find(|&name| !run.secrets.contains_key(name));
        missing
            .map_or(Ok(()), |name| Err(anyhow::anyhow!("the secret {name} has been removed")))?;
        let account = Account::find(run.user.as_deref())?;
        let controls = TaskControls {
            tag: tag.into(),
            memory_bytes: Some(spec.resources.memory_bytes).filter(|&bytes| bytes > 0),
            share_millicpus: if run.priority == Priority::BestEffort {
                1
            } else {
                spec.resources.millicpus
            },
            is_preemptible,
            max_processes: spec.sandbox.as_ref().map(|it| it.max_processes),
        };
        let cgroups = Cgroups::for_task(&controls).context("cannot enforce the limits")?;
        let root = run.root.as_deref().map(UnpackedRoot::open).transpose()?;
        let sandbox = spec.sandbox.as_ref().map(|sandbox| {
            Sandbox::create(&SandboxSpec {
                account: &account,
                folder: &run.folder,
                root: root.as_ref().map(|it| it.files.as_path()),
                volumes: &sandbox.volumes,
                hidden: &run.hidden,
                cgroups: cgroups.folders(),
                has_gpus: spec.resources.units("gpu") > 0,
                may_bind_low_ports: spec
                    .ports
                    .values()
                    .flatten()
                    .any(|&port| port < FIRST_UNPRIVILEGED_PORT),
                max_processes: sandbox.max_processes,
                is_capped: cgroups.caps_processes(),
            })
        });
        let sandbox = sandbox.transpose().context("cannot make its sandbox")?;

        let mut env =
            BTreeMap::from_iter(sandbox.as_ref().map(|_| ("HOME".into(), TASK_FOLDER.into())));
        env.extend(root.into_iter().flat_map(|it| it.env).chain(spec.env.clone()));
        env.insert(TAG_VARIABLE.into(), tag.into());
        let setting = TaskSetting {
            folder: if sandbox.is_some() { TASK_FOLDER.into() } else { run.folder.clone() },
            env,
            secrets: run.secrets.clone(),
            confinement: Confinement {
                cgroups: cgroups.folders().into(),
                is_preemptible,
                sandbox: sandbox.as_ref().map(Sandbox::address),
            },
        };
        Ok(Self { setting, sandbox, cgroups, account })
    }

    /// Lets `start` make a process of the task.
    pub(super) fn spawn(
        &self,
        program: &Program,
        start: impl FnOnce(Launch) -> Result<Child, SpawnError>,
    ) -> anyhow::Result<Child> {
        let call = launch::call_of(program, Path::new(""))?;
        launch::spawn(program, launch::launch_in(&self.setting, self.account.clone(), call), start)
    }
}
