//! The secret that one host shares with the masters, by which each knows the other's word from a relay's.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::HostId;
use crate::wire::{Contact, Down, Hello, Up, decode, encode};

pub type Mac = ByteArray<32>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSecret(pub ByteArray<32>);

/// What a message is, so that none can stand in for another.
#[derive(Clone, Copy)]
enum Purpose {
    Up = 1,
    Down = 2,
    Hello = 3,
    Facts = 4,
}

impl std::fmt::Debug for HostSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a secret")
    }
}

impl HostSecret {
    /// A host's number is never reused, and so neither is its secret.
    pub fn derive(fleet: &[u8; 32], host: HostId) -> Self {
        Self(ByteArray::new(blake3::keyed_hash(fleet, &host.0.to_be_bytes()).into()))
    }

    /// Leaves a message that needs no vouching as it is.
    pub fn vouch_up(&self, message: Up) -> Up {
        match message {
            Up::Facts { contact, facts, .. } => {
                let mac = self.mac(Purpose::Facts, &encode(&(fields_of(&contact), &facts)));
                Up::Facts { contact, facts, mac }
            }
            message if message.needs_vouching() => {
                let (frame, mac) = self.wrap(Purpose::Up, &message);
                Up::Vouched { frame, mac }
            }
            message => message,
        }
    }

    /// `None` for a forgery.
    pub fn open_up(&self, message: Up) -> Option<Up> {
        match &message {
            Up::Facts { contact, facts, mac } => self
                .fits(Purpose::Facts, &encode(&(fields_of(contact), facts)), mac)
                .then_some(message),
            Up::Vouched { frame, mac } => {
                self.fits(Purpose::Up, frame, mac).then(|| decode(frame).unwrap_or(Up::Unknown))
            }
            _ => (!message.needs_vouching()).then_some(message),
        }
    }

    pub fn vouch_down(&self, message: &Down) -> Down {
        let (frame, mac) = self.wrap(Purpose::Down, message);
        Down::Vouched { frame, mac }
    }

    /// `None` for a forgery.
    pub fn open_down(&self, message: Down) -> Option<Down> {
        match &message {
            Down::Vouched { frame, mac } => {
                self.fits(Purpose::Down, frame, mac).then(|| decode(frame).unwrap_or(Down::Unknown))
            }
            _ => (!message.needs_vouching()).then_some(message),
        }
    }

    /// It holds only through `parent`, so no other relay can draw the host to itself.
    pub fn vouch_hello(&self, parent: HostId, hello: Hello) -> Up {
        Up::Hello(Hello { mac: self.mac(Purpose::Hello, &essence(parent, &hello)), ..hello })
    }

    pub fn is_its_hello(&self, parent: HostId, hello: &Hello) -> bool {
        self.fits(Purpose::Hello, &essence(parent, hello), &hello.mac)
    }

    fn wrap(&self, purpose: Purpose, message: &impl Serialize) -> (Bytes, Mac) {
        let frame = encode(message);
        let mac = self.mac(purpose, &frame);
        (frame, mac)
    }

    fn mac(&self, purpose: Purpose, bytes: &[u8]) -> Mac {
        Mac::new(
            blake3::Hasher::new_keyed(&self.0)
                .update(&[purpose as u8])
                .update(bytes)
                .finalize()
                .into(),
        )
    }

    /// Hashes compare in constant time.
    fn fits(&self, purpose: Purpose, bytes: &[u8], mac: &Mac) -> bool {
        blake3::Hash::from(*self.mac(purpose, bytes)) == blake3::Hash::from(**mac)
    }
}

/// Relays read hellos and facts, so those are not wrapped. Their fields are listed here, since a field
/// that one version adds must not change what another computes.
fn essence(parent: HostId, hello: &Hello) -> Bytes {
    let Hello { contact, facts, jobs, place, dialled, life, .. } = hello;
    encode(&(
        parent,
        fields_of(contact),
        facts,
        jobs,
        place,
        dialled,
        (life.id, life.hellos, life.clock_ms),
    ))
}

fn fields_of(Contact { version, address, ips }: &Contact) -> (&str, &str, &[String]) {
    (version, address, ips)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{JobId, Outcome};

    #[test]
    fn only_the_holder_can_vouch_and_only_for_what_it_said() {
        let [own, other] = [1, 2].map(|host| HostSecret::derive(&[7; 32], HostId(host)));
        let facts = Up::Facts {
            contact: Contact::default(),
            facts: Default::default(),
            mac: Mac::default(),
        };
        let result = Up::Result { job: JobId(1), outcome: Outcome::ok() };
        assert_eq!(own.open_up(own.vouch_up(result.clone())), Some(result.clone()));
        assert!(own.open_up(own.vouch_up(facts.clone())).is_some());
        for message in [facts, result] {
            assert_eq!(
                [own.open_up(other.vouch_up(message.clone())), own.open_up(message)],
                [None, None]
            );
        }
        let Down::Vouched { frame, mac } = own.vouch_down(&Down::Greet) else { panic!() };
        assert_eq!(own.open_up(Up::Vouched { frame, mac }), None);

        let Up::Hello(hello) = own.vouch_hello(HostId(3), Hello::default()) else { panic!() };
        assert!(own.is_its_hello(HostId(3), &hello) && !own.is_its_hello(HostId(4), &hello));
        assert!(!own.is_its_hello(HostId(3), &Hello { jobs: vec![JobId(1)], ..hello }));
    }
}
