//! The builds that there are to install, and which is for a host.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use covey_spec::ElfMachine;

use super::script::Survey;

pub(super) struct Program {
    pub(super) path: PathBuf,
    pub(super) bytes: u64,
    machine: ElfMachine,
}

pub(super) struct Programs {
    all: Vec<Program>,
    is_own: bool,
}

impl Programs {
    pub(super) fn open(given: &[PathBuf]) -> anyhow::Result<Self> {
        if given.is_empty() {
            let own = Program::open(&std::env::current_exe()?);
            return Ok(Self { all: Vec::from_iter(own.ok()), is_own: true });
        }
        Ok(Self { all: given.iter().map(Program::open).collect::<Result<_, _>>()?, is_own: false })
    }

    pub(super) fn pick(&self, Survey { system, machine, .. }: &Survey) -> anyhow::Result<&Program> {
        let suits_system = !self.is_own || system.eq_ignore_ascii_case(std::env::consts::OS);
        // A processor that has no name here gets the first, and the host says if it cannot run it.
        let suits =
            |it: &&Program| ElfMachine::of_host(machine).is_none_or(|host| host == it.machine);
        let program = self.all.iter().find(suits).filter(|_| suits_system);
        program
            .with_context(|| format!("it is {system} on {machine}; give --binary a covey for that"))
    }
}

impl Program {
    fn open(path: &PathBuf) -> anyhow::Result<Self> {
        let open = || {
            ensure!(path.metadata()?.is_file(), "it is not a file");
            let (file, mut head) = (File::open(path)?, Vec::new());
            let bytes = file.metadata()?.len();
            file.take(ElfMachine::HEAD_BYTES as u64).read_to_end(&mut head)?;
            let machine = ElfMachine::of_program(&head).context("it is not a program for Unix")?;
            Ok(Self { path: path.clone(), bytes, machine })
        };
        open().with_context(|| format!("cannot install {}", path.display()))
    }
}
