//! The agent as a Windows service.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Notify;
use windows_service::service::*;
use windows_service::service_control_handler::{self, ServiceControlHandlerResult as Handled};
use windows_service::service_manager::{ServiceManager, ServiceManagerAccess};

use crate::common::output::note;
use crate::daemon::service::{InstallPaths, await_stop, folder_of};
use crate::daemon::{self, AgentArgs};

const NAME: &str = "covey";

pub(super) static STOP: Notify = Notify::const_new();

pub(crate) struct Service {
    pub(crate) paths: InstallPaths,
    manager: ServiceManager,
}

impl Service {
    pub(crate) fn find() -> anyhow::Result<Self> {
        let access = ServiceManagerAccess::CONNECT | ServiceManagerAccess::CREATE_SERVICE;
        let manager = ServiceManager::local_computer(None::<&str>, access);
        let programs = ["ProgramW6432", "ProgramFiles"].into_iter().find_map(std::env::var_os);
        let programs = PathBuf::from(programs.context("ProgramFiles is not set")?);
        let manager = manager.context("run this as an administrator")?;
        let program = programs.join(r"Covey\covey.exe");
        let data = super::agent_data();
        // Any user may make folders in ProgramData, so nothing in it is read until it is known to be private.
        covey_base::disk::create_private_folder(&data)?;
        Ok(Self { paths: InstallPaths { program, config: config(), data }, manager })
    }

    pub(crate) fn keeps_log(&self) -> bool {
        false
    }

    pub(crate) fn create_config_folder(&self) -> anyhow::Result<()> {
        covey_base::disk::create_private_folder(folder_of(&self.paths.config))
    }

    /// A program that is running can be renamed but not replaced, and supervisors outlive their agent.
    pub(crate) fn make_way_for_program(&self) {
        let folder = folder_of(&self.paths.program);
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|it| it.path());
        for old in paths.filter(|path| path.extension() == Some("old".as_ref())) {
            _ = fs::remove_file(old);
        }
        _ = fs::rename(
            &self.paths.program,
            folder.join(format!("{}.old", covey_base::wall_time().as_ms())),
        );
    }

    pub(crate) fn stop(&self, _: &AgentArgs) -> anyhow::Result<()> {
        let Ok(service) = self.open() else { return Ok(()) };
        // `stop` fails if the service has already stopped.
        _ = service.stop();
        await_stop(|| Ok(service.query_status()?.current_state == ServiceState::Stopped))
    }

    /// Starts the agent, and gives a check of whether it is still running.
    pub(crate) fn start(&self) -> anyhow::Result<impl FnMut() -> anyhow::Result<bool>> {
        let info = ServiceInfo {
            name: NAME.into(),
            display_name: "Covey agent".into(),
            service_type: ServiceType::OWN_PROCESS,
            start_type: ServiceStartType::AutoStart,
            error_control: ServiceErrorControl::Normal,
            executable_path: self.paths.program.clone(),
            launch_arguments: vec!["service".into(), "run".into()],
            dependencies: Vec::new(),
            account_name: None,
            account_password: None,
        };
        let service = match self.open() {
            Ok(old) => old.change_config(&info).map(|()| old),
            Err(_) => self.manager.create_service(&info, ServiceAccess::ALL_ACCESS),
        };
        let service = service.context("cannot create the service")?;
        if let Err(error) = restart_on_failure(&service) {
            note(format_args!("warning: it will not be restarted after a crash: {error}"));
        }
        service.start::<&str>(&[]).context("cannot start the service")?;
        Ok(move || Ok(service.query_status()?.current_state != ServiceState::Stopped))
    }

    pub(crate) fn remove(&self, settings: &AgentArgs) -> anyhow::Result<()> {
        let service = self.open().context("no agent is installed")?;
        self.stop(settings).and_then(|()| Ok(service.delete()?))
    }

    fn open(&self) -> windows_service::Result<windows_service::service::Service> {
        self.manager.open_service(NAME, ServiceAccess::ALL_ACCESS)
    }
}

fn config() -> PathBuf {
    super::agent_data().join("agent.toml")
}

fn restart_on_failure(service: &windows_service::service::Service) -> windows_service::Result<()> {
    let delay = Duration::from_secs(5);
    service.update_failure_actions(ServiceFailureActions {
        reset_period: ServiceFailureResetPeriod::After(Duration::from_secs(3600)),
        reboot_msg: None,
        command: None,
        actions: Some(vec![ServiceAction { action_type: ServiceActionType::Restart, delay }]),
    })?;
    service.set_failure_actions_on_non_crash_failures(true)
}

/// Runs as the service, until Windows stops it.
pub(crate) fn run() -> anyhow::Result<()> {
    windows_service::service_dispatcher::start(NAME, entry).context("only Windows runs this")
}

windows_service::define_windows_service!(entry, serve);

fn serve(_arguments: Vec<std::ffi::OsString>) {
    let Ok(status) = service_control_handler::register(NAME, |control| match control {
        ServiceControl::Stop | ServiceControl::Shutdown => {
            STOP.notify_one();
            Handled::NoError
        }
        ServiceControl::Interrogate => Handled::NoError,
        _ => Handled::NotImplemented,
    }) else {
        return;
    };
    let report = |current_state, exit_code| {
        _ = status.set_service_status(ServiceStatus {
            service_type: ServiceType::OWN_PROCESS,
            current_state,
            controls_accepted: ServiceControlAccept::STOP | ServiceControlAccept::SHUTDOWN,
            exit_code,
            checkpoint: 0,
            wait_hint: Duration::ZERO,
            process_id: None,
        });
    };
    report(ServiceState::Running, ServiceExitCode::NO_ERROR);
    let ended = super::enter(|| {
        let agent = daemon::agent(AgentArgs::in_file(&config()));
        crate::block_on(tokio::runtime::Builder::new_current_thread(), agent)
    });
    let code = ended.map_or(ServiceExitCode::ServiceSpecific(2), |()| ServiceExitCode::NO_ERROR);
    report(ServiceState::Stopped, code);
}
