//! A command on a pseudo-terminal, at which a test types.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::{clean_command, wait_for};

pub(crate) struct Terminal {
    master: File,
    slave: File,
    child: Child,
    /// What has been shown, and not yet waited for.
    shown: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    /// The terminal has 24 rows of 80 columns, and is the command's controlling one.
    pub(crate) fn spawn(command: &Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = File::from(pty::ioctl_tiocgptpeer(&master, flags).unwrap());
        resize(&master, 24, 80);
        let mut session = clean_command(&["setsid", "--ctty"]);
        session.arg(command.get_program()).args(command.get_args()).env("TERM", "vt220");
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        session.current_dir(command.get_current_dir().unwrap());
        let stream = || slave.try_clone().unwrap();
        let child = session.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
        let shown = Arc::<Mutex<Vec<u8>>>::default();
        let (mut reader, collected) = (master.try_clone().unwrap(), shown.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut bytes) {
                collected.lock().unwrap().extend(&bytes[..length]);
            }
        });
        Self { master, slave, child, shown }
    }

    pub(crate) fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for a text that follows the last one that was waited for. Returns all up to its end.
    #[track_caller]
    pub(crate) fn wait_to_show(&self, text: &str) -> String {
        wait_for(text, || {
            let mut shown = self.shown.lock().unwrap();
            let at = shown.windows(text.len()).position(|part| part == text.as_bytes())?;
            Some(String::from_utf8_lossy(shown.drain(..at + text.len()).as_slice()).into())
        })
    }

    pub(crate) fn resize(&self, rows: u16, columns: u16) {
        resize(&self.master, rows, columns);
    }

    pub(crate) fn is_raw(&self) -> bool {
        !tcgetattr(&self.slave).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        wait_for("the command to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "the terminal shows: {:?}",
                String::from_utf8_lossy(&self.shown.lock().unwrap())
            );
        }
    }
}

fn resize(master: &File, rows: u16, columns: u16) {
    tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
}
