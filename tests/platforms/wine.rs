//! A Windows machine, as far as Wine is one.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;
use crate::{built, compile};

/// Rust's standard library needs it, and Wine has it only from 8.15.
const PRNG: &str = "
    #include <windows.h>
    BOOLEAN WINAPI SystemFunction036(PVOID, ULONG);
    __declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE to, SIZE_T n) { return SystemFunction036(to, n); }
";

/// Dropping it ends its programs.
pub(crate) struct Wine {
    /// `x86_64` or `i686`.
    arch: &'static str,
    prefix: tempfile::TempDir,
}

impl Wine {
    /// Starts a machine whose `C:` has `covey.exe`. `None` if the test must be skipped.
    pub(crate) fn start(arch: &'static str) -> Option<Self> {
        let (program, _) = (built(&format!("covey-windows-{arch}.exe"))?, tool("wine")?);
        let wine = Self { arch, prefix: tempfile::tempdir().unwrap() };
        // Unless it is persistent, the server stops with its services whenever no program has a window.
        wine.unix(&["wineserver", "--persistent"]).wait().exits(0);
        // The first program boots it. `wineboot --init` would then start a second service manager.
        wine.unix(&["wine", "cmd", "/c", "exit"]).wait().exits(0);
        let system = if arch == "i686" { "windows/syswow64" } else { "windows/system32" };
        let library = wine.path(system).join("bcryptprimitives.dll");
        if !library.exists() {
            wine.compile(PRNG, &library, &["-shared", "-ladvapi32", "-Wl,--kill-at"]);
        }
        fs::copy(program, wine.path("covey.exe")).unwrap();
        Some(wine)
    }

    /// Where something on `C:` is.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.prefix.path().join("drive_c").join(name)
    }

    pub(crate) fn compile(&self, source: &str, to: &Path, flags: &[&str]) {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        compile(&format!("{}-w64-mingw32-gcc", self.arch), source, to, flags);
    }

    /// The words that start covey. An absolute Unix path then leads where it does here, by `Z:`.
    pub(crate) fn covey_words(&self) -> Vec<OsString> {
        self.words(&["wine", r"C:\covey.exe"])
    }

    pub(crate) fn covey(&self, args: &[&str]) -> Ended {
        Process::spawn(clean_command(&self.covey_words()).args(args)).wait()
    }

    fn unix(&self, words: &[&str]) -> Process {
        Process::spawn(&mut clean_command(&self.words(words)))
    }

    fn words(&self, words: &[&str]) -> Vec<OsString> {
        let prefix = self.prefix.path().display();
        let places = [format!("WINEPREFIX={prefix}"), format!("HOME={prefix}")];
        // Wine would otherwise offer to fetch .NET and a browser.
        let usual = [
            "WINEDEBUG=-all",
            "WINEDLLOVERRIDES=mscoree,mshtml,winemenubuilder.exe=",
            "LANG=C.UTF-8",
            "PATH=/usr/bin:/bin",
        ];
        let start = ["/usr/bin/env", &places[0], &places[1]];
        start.iter().chain(&usual).chain(words).map(Into::into).collect()
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        self.unix(&["wineserver", "--kill"]).wait();
        self.unix(&["wineserver", "--wait"]).wait();
    }
}
