//! The agent as a unit of systemd's. Without that, or without root, it is a process in the background.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use covey_base::disk;
use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::common::output::note;
use crate::daemon::AgentArgs;
use crate::daemon::service::{InstallPaths, PACKAGED, await_stop, folder_of};

const UNIT: &str = "covey-agent.service";
const UNIT_TEXT: &str = include_str!("../../../../../packaging/covey-agent.service");
const PACKAGED_UNIT: &str = "/lib/systemd/system/covey-agent.service";
const OWN_UNIT: &str = "/etc/systemd/system/covey-agent.service";
/// The first line of a unit that may be replaced or removed.
const OWN_UNIT_HEADER: &str =
    "# Written by `covey service install`. To change it, use `systemctl edit`.\n";

pub(crate) struct Service {
    pub(crate) paths: InstallPaths,
    has_systemd: bool,
}

type IsRunning = Box<dyn FnMut() -> anyhow::Result<bool>>;

impl Service {
    pub(crate) fn find() -> anyhow::Result<Self> {
        let is_root = geteuid().is_root();
        let mut paths = if is_root {
            let program = "/usr/local/bin/covey".into();
            let config = "/etc/covey/agent.toml".into();
            InstallPaths { program, config, data: super::agent_data() }
        } else {
            let home = std::env::home_dir().context("this user has no home folder")?;
            let [program, config, data] =
                [".local/bin/covey", ".config/covey/agent.toml", ".local/state/covey"]
                    .map(|it| home.join(it));
            InstallPaths { program, config, data }
        };
        if std::env::current_exe().is_ok_and(|it| it == *PACKAGED) {
            paths.program = PACKAGED.into();
        }
        Ok(Self { paths, has_systemd: is_root && Path::new("/run/systemd/system").is_dir() })
    }

    pub(crate) fn keeps_log(&self) -> bool {
        self.has_systemd
    }

    pub(crate) fn create_config_folder(&self) -> anyhow::Result<()> {
        Ok(std::fs::create_dir_all(folder_of(&self.paths.config))?)
    }

    /// Does nothing, since a running program can be replaced on Unix.
    pub(crate) fn make_way_for_program(&self) {}

    pub(crate) fn stop(&self, settings: &AgentArgs) -> anyhow::Result<()> {
        if self.has_systemd {
            // `stop` fails if there is no such unit, which is no fault.
            _ = systemctl(&["stop", UNIT]);
        }
        let holder = || disk::holder_of(settings.data.as_deref()?);
        if let Some(pid) = holder().and_then(|it| Pid::from_raw(it.try_into().ok()?)) {
            kill_process(pid, Signal::TERM).context("cannot stop the agent")?;
        }
        await_stop(|| Ok(holder().is_none()))
    }

    /// Starts the agent, and gives a check of whether it is still running.
    pub(crate) fn start(&self) -> anyhow::Result<IsRunning> {
        if self.has_systemd { self.start_unit() } else { self.start_in_background() }
    }

    pub(crate) fn remove(&self, settings: &AgentArgs) -> anyhow::Result<()> {
        ensure!(self.paths.config.exists(), "no agent is installed for this user");
        self.stop(settings)?;
        if self.has_systemd {
            // `disable` fails if the unit has already been removed.
            _ = systemctl(&["disable", UNIT]);
            put_unit(None)?;
        }
        Ok(())
    }

    fn start_unit(&self) -> anyhow::Result<IsRunning> {
        let program = self.paths.program.display().to_string();
        let is_packaged = program == PACKAGED && Path::new(PACKAGED_UNIT).exists();
        put_unit((!is_packaged).then(|| UNIT_TEXT.replace(PACKAGED, &program)))?;
        systemctl(&["enable", UNIT])?;
        systemctl(&["start", UNIT])?;
        Ok(Box::new(|| Ok(systemctl(&["is-active", UNIT]).is_ok())))
    }

    #[expect(unsafe_code, reason = "the standard library cannot start a session")]
    fn start_in_background(&self) -> anyhow::Result<IsRunning> {
        let InstallPaths { program, config, .. } = &self.paths;
        let mut agent = Command::new(program);
        agent.args(["agent", "--config"]).arg(config).current_dir("/");
        agent.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|it| it.as_encoded_bytes().starts_with(b"COVEY_")) {
            agent.env_remove(name);
        }
        // SAFETY: setsid is one system call, which is safe between fork and exec.
        unsafe { agent.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let mut agent = agent.spawn().context("cannot start the agent")?;
        note(format_args!(
            "warning: the agent is not a systemd service, so nothing restarts it; at boot, run `{} agent --config {}`",
            program.display(),
            config.display()
        ));
        Ok(Box::new(move || Ok(agent.try_wait()?.is_none())))
    }
}

/// Writes or removes this program's own unit. One that an administrator wrote is left as it is.
fn put_unit(text: Option<String>) -> anyhow::Result<()> {
    let path = Path::new(OWN_UNIT);
    match (disk::read_if_present(path)?, text) {
        (Some(old), _) if !old.starts_with(OWN_UNIT_HEADER) => {
            note(format_args!("{OWN_UNIT} is left as it is"))
        }
        (_, Some(text)) => {
            drop(disk::replace(path, (OWN_UNIT_HEADER.to_owned() + &text).as_bytes(), 0o644)?)
        }
        (Some(_), None) => std::fs::remove_file(path)?,
        (None, None) => {}
    }
    systemctl(&["daemon-reload"])
}

fn systemctl(words: &[&str]) -> anyhow::Result<()> {
    let ended = Command::new("systemctl").args(words).output().context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "`systemctl {}` failed: {}", words.join(" "), complaint.trim());
    Ok(())
}
