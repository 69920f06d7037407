//! Commands that a test can hold at a chosen point, and the processes behind them.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::{Fleet, wait_for};

/// Shell text that waits for [`Fleet::release`], or for the test's folder to go.
pub(crate) const HOLD: &str = "until [ -e ../go ] || [ ! -e ../master ]; do sleep 0.02; done";

impl Fleet {
    pub(crate) fn release(&self) {
        fs::write(self.path("go"), "").unwrap();
    }

    /// Waits for a task to write a whole line to a file in its host's work folder.
    #[track_caller]
    pub(crate) fn written(&self, host: u8, name: &str) -> String {
        let read = || fs::read_to_string(self.workdir(host).join(name)).ok();
        wait_for(name, || read().filter(|text| text.ends_with('\n')))
    }
}

/// A zombie, which only waits for its parent, does not count.
pub(crate) fn is_alive(pid: &str) -> bool {
    let stat = fs::read_to_string(Path::new("/proc").join(pid.trim()).join("stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

pub(crate) fn kill(pid: &str) {
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    wait_for("the process to die", || (!is_alive(pid)).then_some(()));
}
