//! Random numbers from the operating system.

use ring::rand::{SecureRandom, SystemRandom};

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system has a random generator");
    bytes
}

pub fn random_u64() -> u64 {
    u64::from_ne_bytes(random())
}
