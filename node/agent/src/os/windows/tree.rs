//! A task's processes: those of a job object, which none can leave.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use covey_spec::Limits;
use covey_windows::{check, own};
use tokio::sync::Notify;
use windows_sys::Win32::Foundation::WAIT_OBJECT_0;
use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::Threading::{GetExitCodeProcess, INFINITE, WaitForSingleObject};
use windows_sys::Win32::UI::WindowsAndMessaging::{GetSystemMetrics, SM_SHUTTINGDOWN};

use crate::os::{Child, Exit, Launch, Reaped, SpawnError, Step, Stop};

/// Nothing reports the end of a process other than the first, so a task that is stopping is polled.
const LOOK_EVERY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct ProcessTree {
    job: Option<OwnedHandle>,
    /// The latest task's first process, until its end has been reported.
    first: Option<Arc<OwnedHandle>>,
    first_ended: Arc<Notify>,
    is_stopping: bool,
    /// The user's profile stays loaded, for the processes that may outlive the task.
    _account: Option<super::Account>,
}

impl ProcessTree {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self::default())
    }

    pub(crate) fn spawn(&mut self, launch: Launch) -> Result<Child, SpawnError> {
        let job = create_job(launch.limits).map_err(|error| SpawnError(Step::Limits, error))?;
        let (process, child) = super::process::spawn(&launch, &job)?;
        let first = Arc::new(process);
        let ended = self.first_ended.clone();
        (self.job, self.first, self.is_stopping) = (Some(job), Some(first.clone()), false);
        self._account = Some(launch.account);
        tokio::task::spawn_blocking(move || {
            // SAFETY: the handle is open.
            unsafe { WaitForSingleObject(first.as_raw_handle(), INFINITE) };
            ended.notify_one();
        });
        Ok(child)
    }

    /// Completes when a process may have ended. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        if self.is_stopping {
            tokio::time::sleep(LOOK_EVERY).await
        } else {
            self.first_ended.notified().await
        }
    }

    pub(crate) fn reap(&mut self) -> Reaped {
        let mut code = 0;
        let mut counts = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        let kind = JobObjectBasicAccountingInformation;
        let bytes = size_of_val(&counts) as u32;
        // SAFETY: the handles are open, and each call writes only what it is given.
        let ended = unsafe {
            if let Some(job) = &self.job {
                let place = (&raw mut counts).cast();
                QueryInformationJobObject(job.as_raw_handle(), kind, place, bytes, null_mut());
            }
            self.first.take_if(|it| {
                WaitForSingleObject(it.as_raw_handle(), 0) == WAIT_OBJECT_0
                    && GetExitCodeProcess(it.as_raw_handle(), &mut code) != 0
            })
        };
        Reaped {
            exit: ended.map(|_| Exit::Code(code as i32)),
            any_left: counts.ActiveProcesses > 0,
        }
    }

    /// Windows has no way to ask a program with no window to stop.
    pub(crate) fn stop(&mut self, _: Stop) {
        self.is_stopping = true;
        let Some(job) = &self.job else { return };
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(job.as_raw_handle(), 1) };
    }

    /// At its limit a process is refused memory, and not killed.
    pub(crate) fn saw_oom_kill(&self) -> bool {
        false
    }

    /// Lets go of what belonged to the task that has just ended.
    pub(crate) fn release(&mut self) {
        self.is_stopping = false;
        if !self.reap().any_left {
            (self.job, self._account) = (None, None);
        }
    }
}

pub(crate) struct Shutdown(());

impl Shutdown {
    pub(crate) fn watch() -> Self {
        Self(())
    }

    pub(crate) fn has_begun(self) -> bool {
        // SAFETY: the call takes and gives only a number.
        unsafe { GetSystemMetrics(SM_SHUTTINGDOWN) != 0 }
    }
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal.to_string()
}

fn create_job(Limits { millicpus, memory_bytes, .. }: Limits) -> io::Result<OwnedHandle> {
    // SAFETY: the handle is new.
    let job = unsafe { own(CreateJobObjectW(null(), null())) }?;
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    // A crash would otherwise wait for someone to close its dialog.
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
    if let Some(bytes) = memory_bytes {
        limits.BasicLimitInformation.LimitFlags |= JOB_OBJECT_LIMIT_JOB_MEMORY;
        limits.JobMemoryLimit = bytes.try_into().unwrap_or(usize::MAX);
    }
    set(&job, JobObjectExtendedLimitInformation, &limits)?;
    if let Some(millicpus) = millicpus {
        // The rate is in hundredths of a percent of the whole machine.
        let cpus = std::thread::available_parallelism()?.get() as u64;
        let mut rate = JOBOBJECT_CPU_RATE_CONTROL_INFORMATION {
            ControlFlags: JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP,
            ..Default::default()
        };
        rate.Anonymous.CpuRate = (millicpus.saturating_mul(10) / cpus).clamp(1, 10_000) as u32;
        set(&job, JobObjectCpuRateControlInformation, &rate)?;
    }
    Ok(job)
}

fn set<T>(job: &OwnedHandle, kind: JOBOBJECTINFOCLASS, info: &T) -> io::Result<()> {
    let place = std::ptr::from_ref(info).cast();
    let bytes = size_of::<T>() as u32;
    // SAFETY: the call reads only the stated size, and checks it against the kind.
    check(unsafe { SetInformationJobObject(job.as_raw_handle(), kind, place, bytes) })
}
