//! `covey service`: the agent, installed so that it runs by itself.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_agent::EnrolledAs;
use covey_base::disk;
use tracing::level_filters::LevelFilter;

use crate::common::output::note;
use crate::daemon::{self, AgentArgs};
use crate::os::service::Service;

/// Where the Debian package has the program.
pub(crate) const PACKAGED: &str = "/usr/bin/covey";
/// An agent that cannot start has stopped within this time.
const STARTUP_WATCH: Duration = Duration::from_secs(2);
const STOPS_WITHIN: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub(crate) enum ServiceCommand {
    /// Enrol this host, install this program, and run the agent. Run it again to change the flags or the program
    #[command(after_help = "Example:\n  covey service install --join master1 --token \"$TOKEN\"")]
    Install(Box<AgentArgs>),
    /// Stop the agent and disable it. Its tasks keep running, and its data stays
    #[command(after_help = "Example:\n  covey service remove")]
    Remove,
    /// What Windows starts
    #[cfg(windows)]
    #[command(hide = true, after_help = "Example:\n  covey service run")]
    Run,
}

/// Where an installed agent has its program, its settings and its data.
pub(crate) struct InstallPaths {
    pub(crate) program: PathBuf,
    pub(crate) config: PathBuf,
    /// The data folder, unless the settings name another.
    pub(crate) data: PathBuf,
}

pub(crate) async fn service(command: ServiceCommand) -> anyhow::Result<()> {
    match command {
        ServiceCommand::Install(args) => install(*args).await,
        ServiceCommand::Remove => {
            let service = Service::find()?;
            service.remove(&settings(AgentArgs::default(), &service.paths)?)?;
            note("the agent has stopped, and will not start again; its data is kept");
            Ok(())
        }
        #[cfg(windows)]
        ServiceCommand::Run => crate::os::service::run(),
    }
}

/// The settings to install. Any that were not given stay as they were.
fn settings(given: AgentArgs, paths: &InstallPaths) -> anyhow::Result<AgentArgs> {
    let mut defaults = AgentArgs::default();
    defaults.data = Some(paths.data.clone());
    if paths.config.exists() {
        defaults = AgentArgs::in_file(&paths.config).on_top_of(defaults)?;
    }
    given.on_top_of(defaults)
}

/// The token is spent first, so it is never stored, and a host that cannot enrol gets no service.
async fn install(given: AgentArgs) -> anyhow::Result<()> {
    daemon::start_log(LevelFilter::WARN, None);
    let service = Service::find()?;
    let old = settings(AgentArgs::default(), &service.paths)?;
    let mut args = settings(given, &service.paths)?;
    let config = args.clone().into_config()?;
    match covey_agent::enrol_now(&config).await? {
        EnrolledAs::Newly(name) => note(format_args!("enrolled as {name}")),
        EnrolledAs::Already(name) => note(format_args!(
            "already enrolled as {name}, in {}; no token is used",
            config.data.display()
        )),
    }
    if !service.keeps_log() {
        args.log_file.get_or_insert(config.data.join("agent.log"));
    }
    let InstallPaths { program, config: file, .. } = &service.paths;
    install_program(&service).with_context(|| format!("cannot install {}", program.display()))?;
    service.create_config_folder().with_context(|| format!("cannot write {}", file.display()))?;
    disk::replace(file, args.to_file()?.as_bytes(), 0o600)?;

    service.stop(&old)?;
    let mut running = service.start()?;
    if poll_until(STARTUP_WATCH, || Ok(!running()?))? {
        let log = args.log_file.and_then(|it| std::fs::read_to_string(it).ok());
        let last = log.as_deref().and_then(|it| it.lines().last());
        anyhow::bail!(
            "the agent has stopped: {}",
            last.unwrap_or("see `journalctl -u covey-agent`")
        );
    }
    note(format_args!("the agent is running; its settings are in {}", file.display()));
    Ok(())
}

fn install_program(service: &Service) -> anyhow::Result<()> {
    let own = std::env::current_exe()?;
    let path = &service.paths.program;
    if path.canonicalize().ok() != Some(own.canonicalize()?) {
        std::fs::create_dir_all(folder_of(path))?;
        let mut file = disk::AtomicFile::of(path, 0o755)?;
        file.write_all(&std::fs::read(own)?)?;
        service.make_way_for_program();
        file.commit()?;
    }
    Ok(())
}

pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent().expect("each installed file is in a folder")
}

pub(crate) fn await_stop(has_stopped: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    anyhow::ensure!(poll_until(STOPS_WITHIN, has_stopped)?, "the agent has not stopped within 30s");
    Ok(())
}

fn poll_until(
    within: Duration,
    mut check: impl FnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<bool> {
    let began = Instant::now();
    while !check()? {
        if began.elapsed() > within {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(true)
}
