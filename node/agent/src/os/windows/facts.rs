//! What Windows says of this host.

use std::path::PathBuf;
use std::ptr::null_mut;

use covey_windows::{check, narrow, wide};
use windows_sys::Wdk::System::SystemServices::RtlGetVersion;
use windows_sys::Win32::System::Registry::{
    HKEY_LOCAL_MACHINE, RRF_RT_ANY, RRF_SUBKEY_WOW6432KEY, RRF_SUBKEY_WOW6464KEY, RegGetValueW,
};
use windows_sys::Win32::System::SystemInformation::{
    GetNativeSystemInfo, GetSystemWindowsDirectoryW, GlobalMemoryStatusEx, MEMORYSTATUSEX,
    OSVERSIONINFOW, PROCESSOR_ARCHITECTURE_AMD64, PROCESSOR_ARCHITECTURE_ARM64,
    PROCESSOR_ARCHITECTURE_INTEL, SYSTEM_INFO,
};

const MB: u64 = 1_000_000;
const MEMORY: &str = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management";

/// An id that differs after every boot.
pub(crate) fn boot_id() -> String {
    let count = registry(&format!(r"{MEMORY}\PrefetchParameters"), "BootId");
    count.map_or(String::new(), |units| format!("{units:?}"))
}

pub(crate) fn facts() -> crate::os::Facts {
    let mut system = SYSTEM_INFO::default();
    let mut version = OSVERSIONINFOW::default();
    let mut memory = MEMORYSTATUSEX::default();
    version.dwOSVersionInfoSize = size_of_val(&version) as u32;
    memory.dwLength = size_of_val(&memory) as u32;
    // SAFETY: each call fills the structure that it is given. The union's parts are both integers.
    let (processor, has_memory) = unsafe {
        GetNativeSystemInfo(&mut system);
        RtlGetVersion(&mut version);
        let has_memory = check(GlobalMemoryStatusEx(&mut memory)).is_ok();
        (system.Anonymous.Anonymous.wProcessorArchitecture, has_memory)
    };
    // Architectures are named as on Linux, so that one filter fits both.
    let arch = match processor {
        PROCESSOR_ARCHITECTURE_AMD64 => Some("x86_64"),
        PROCESSOR_ARCHITECTURE_INTEL => Some("i686"),
        PROCESSOR_ARCHITECTURE_ARM64 => Some("aarch64"),
        _ => None,
    };
    let release = format!("{}.{}", version.dwMajorVersion, version.dwMinorVersion);
    let disk = covey_base::disk_space(&system_root()).ok();
    let mb = |it: u64| (it / MB).to_string();
    [
        ("arch", arch.map(String::from)),
        ("kernel", Some(format!("{release}.{}", version.dwBuildNumber))),
        ("distro", Some(format!("windows-{release}"))),
        ("memory_mb", has_memory.then(|| mb(memory.ullTotalPhys))),
        ("memory_free_mb", has_memory.then(|| mb(memory.ullAvailPhys))),
        ("disk_mb", disk.map(|it| mb(it.size_bytes))),
        ("disk_free_mb", disk.map(|it| mb(it.free_bytes))),
        ("load", None),
    ]
}

/// The system's folder, like `C:\Windows`.
pub(super) fn system_root() -> PathBuf {
    let mut path = [0; 1024];
    // SAFETY: the buffer has the stated size.
    unsafe { GetSystemWindowsDirectoryW(path.as_mut_ptr(), path.len() as u32) };
    narrow(&path).into()
}

/// Cygwin's `bin`, as its installer recorded it. Any user could make a folder in its usual place.
pub(super) fn cygwin() -> Option<PathBuf> {
    registry(r"SOFTWARE\Cygwin\setup", "rootdir").map(|it| PathBuf::from(narrow(&it)).join("bin"))
}

/// One of the machine's registry values, as 64-bit or else 32-bit programs see it.
fn registry(key: &str, name: &str) -> Option<Vec<u16>> {
    let key = wide(key).ok()?;
    let name = wide(name).ok()?;
    [RRF_SUBKEY_WOW6464KEY, RRF_SUBKEY_WOW6432KEY].into_iter().find_map(|view| {
        let mut units = [0u16; 1024];
        let mut bytes = size_of_val(&units) as u32;
        let flags = RRF_RT_ANY | view;
        let root = HKEY_LOCAL_MACHINE;
        let place = units.as_mut_ptr().cast();
        // SAFETY: both names end in a NUL, and the buffer has the stated size.
        let error = unsafe {
            RegGetValueW(root, key.as_ptr(), name.as_ptr(), flags, null_mut(), place, &mut bytes)
        };
        (error == 0).then(|| units[..bytes as usize / 2].into())
    })
}
