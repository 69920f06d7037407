//! The kind of processor that an ELF program is for.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElfMachine {
    /// As in ELF's `e_machine`.
    number: u16,
    bits: u8,
    is_big_endian: bool,
}

pub(crate) const ELF_MAGIC: &[u8] = b"\x7fELF";

impl ElfMachine {
    /// How much of a program's start names its machine.
    pub const HEAD_BYTES: usize = 20;

    pub fn of_program(head: &[u8]) -> Option<Self> {
        let &[class, order, .., a, b] = head.get(..Self::HEAD_BYTES)?.strip_prefix(ELF_MAGIC)?
        else {
            return None;
        };
        let is_big_endian = order == 2;
        let number = if is_big_endian { u16::from_be_bytes } else { u16::from_le_bytes }([a, b]);
        Some(Self { number, bits: if class == 1 { 32 } else { 64 }, is_big_endian })
    }

    /// The machine of a host on which `uname -m` prints this.
    pub fn of_host(uname: &str) -> Option<Self> {
        let (number, bits, is_big_endian) = match uname {
            "x86_64" | "amd64" => (62, 64, false),
            "i386" | "i486" | "i586" | "i686" => (3, 32, false),
            "aarch64" | "arm64" => (183, 64, false),
            arm if arm.starts_with("armv") => (40, 32, arm.ends_with('b')),
            "ppc64le" => (21, 64, false),
            "ppc64" => (21, 64, true),
            "s390x" => (22, 64, true),
            "riscv64" => (243, 64, false),
            _ => return None,
        };
        Some(Self { number, bits, is_big_endian })
    }
}

/// The machine in words. Any two machines that differ have different words.
impl fmt::Display for ElfMachine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-bit {}", self.bits, if self.is_big_endian { "big-endian " } else { "" })?;
        match (self.number, self.bits) {
            (3, 32) | (62, 64) => write!(f, "x86"),
            (40, 32) | (183, 64) => write!(f, "Arm"),
            (20, 32) | (21, 64) => write!(f, "PowerPC"),
            (22, _) => write!(f, "s390"),
            (243, _) => write!(f, "RISC-V"),
            (other, _) => write!(f, "ELF machine {other}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_and_a_host_name_a_machine_alike() {
        for (class, order, number, uname, words) in [
            (2, 1, [62, 0], "x86_64", "64-bit x86"),
            (1, 1, [3, 0], "i686", "32-bit x86"),
            (1, 1, [40, 0], "armv7l", "32-bit Arm"),
            (2, 2, [0, 22], "s390x", "64-bit big-endian s390"),
        ] {
            let head = [ELF_MAGIC, &[class, order], &[0; 12], &number].concat();
            assert_eq!(ElfMachine::of_program(&head), ElfMachine::of_host(uname));
            assert_eq!(ElfMachine::of_program(&head).unwrap().to_string(), words);
            assert_eq!(ElfMachine::of_program(&head[..19]), None);
        }
        assert_eq!(ElfMachine::of_program(b"#!/bin/sh\necho not a program"), None);
    }
}
