//! The builds that there are to install, and which is for a host.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use covey_spec::ElfMachine;

use super::script::HostFacts;

pub(super) struct Binary {
    pub(super) path: PathBuf,
    pub(super) bytes: u64,
    machine: ElfMachine,
}

pub(super) struct Binaries {
    all: Vec<Binary>,
    is_this_program: bool,
}

impl Binaries {
    pub(super) fn open(given: &[PathBuf]) -> anyhow::Result<Self> {
        if given.is_empty() {
            let own = Binary::open(&std::env::current_exe()?);
            return Ok(Self { all: Vec::from_iter(own.ok()), is_this_program: true });
        }
        Ok(Self {
            all: given.iter().map(Binary::open).collect::<Result<_, _>>()?,
            is_this_program: false,
        })
    }

    pub(super) fn pick(
        &self,
        HostFacts { system, machine, .. }: &HostFacts,
    ) -> anyhow::Result<&Binary> {
        let fits_system =
            !self.is_this_program || system.eq_ignore_ascii_case(std::env::consts::OS);
        // A host with a processor that Covey does not know gets the first binary, and the host says if it cannot run it.
        let fits_machine =
            |it: &&Binary| ElfMachine::of_host(machine).is_none_or(|host| host == it.machine);
        let program = self.all.iter().find(fits_machine).filter(|_| fits_system);
        program
            .with_context(|| format!("it is {system} on {machine}; give --binary a covey for that"))
    }
}

impl Binary {
    fn open(path: &PathBuf) -> anyhow::Result<Self> {
        let open = || {
            ensure!(path.metadata()?.is_file(), "it is not a file");
            let file = File::open(path)?;
            let mut head = Vec::new();
            let bytes = file.metadata()?.len();
            file.take(ElfMachine::HEAD_BYTES as u64).read_to_end(&mut head)?;
            let machine = ElfMachine::of_program(&head).context("it is not a program for Unix")?;
            Ok(Self { path: path.clone(), bytes, machine })
        };
        open().with_context(|| format!("cannot install {}", path.display()))
    }
}
