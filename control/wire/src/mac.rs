//! The secret that one host shares with the masters, by which each knows the other's word from a relay's.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_types::HostId;
use covey_types::cbor::{decode, encode};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::{Contact, Down, Hello, ReadReply, Up};

pub type Mac = ByteArray<32>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSecret(pub ByteArray<32>);

/// A new CA brings a new secret. Messages under the one before may still be on their way.
#[derive(Clone, Copy)]
pub struct HostSecrets {
    pub own: HostSecret,
    earlier: Option<HostSecret>,
}

/// What a message is, so that none can stand in for another.
#[derive(Clone, Copy)]
enum Purpose {
    Up = 1,
    Down = 2,
    Hello = 3,
    Facts = 4,
    Chunk = 5,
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
    pub fn authenticate_up(&self, message: Up) -> Up {
        match message {
            Up::Facts { contact, facts, .. } => {
                Up::Facts { mac: self.mac_of_facts(&contact, &facts), contact, facts }
            }
            Up::ReadReply { id, chunk, .. } => {
                Up::ReadReply { mac: self.mac_of_chunk(id, &chunk), id, chunk }
            }
            message if message.needs_mac() => {
                let (frame, mac) = self.wrap(Purpose::Up, &message);
                Up::Authenticated { frame, mac }
            }
            message => message,
        }
    }

    pub fn authenticate_down(&self, message: &Down) -> Down {
        let (frame, mac) = self.wrap(Purpose::Down, message);
        Down::Authenticated { frame, mac }
    }

    /// It holds only through `parent`, so no other relay can draw the host to itself.
    pub fn authenticate_hello(&self, parent: HostId, hello: Hello) -> Up {
        Up::Hello(Hello { mac: self.mac(Purpose::Hello, &essence(parent, &hello)), ..hello })
    }

    pub fn is_its_hello(&self, parent: HostId, hello: &Hello) -> bool {
        are_equal(&self.mac(Purpose::Hello, &essence(parent, hello)), &hello.mac)
    }

    fn wrap(&self, purpose: Purpose, message: &impl Serialize) -> (Bytes, Mac) {
        let frame = encode(message);
        let mac = self.mac(purpose, &frame);
        (frame, mac)
    }

    fn mac_of_facts(&self, contact: &Contact, facts: &BTreeMap<String, String>) -> Mac {
        self.mac(Purpose::Facts, &encode(&(fields_of(contact), facts)))
    }

    /// The bytes are hashed apart: BLAKE3 is fastest from the start of its input.
    fn mac_of_chunk(&self, id: u64, chunk: &ReadReply) -> Mac {
        self.mac(
            Purpose::Chunk,
            &match chunk {
                ReadReply::Bytes(bytes) => encode(&(id, Mac::new(blake3::hash(bytes).into()))),
                other => encode(&(id, other)),
            },
        )
    }

    fn mac(&self, purpose: Purpose, bytes: &[u8]) -> Mac {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        Mac::new(hasher.update(bytes).update(&[purpose as u8]).finalize().into())
    }
}

impl HostSecrets {
    pub fn new(own: HostSecret) -> Self {
        Self { own, earlier: None }
    }

    pub fn renew(&mut self, secret: HostSecret) {
        self.earlier = Some(std::mem::replace(&mut self.own, secret)).filter(|old| *old != secret);
    }

    /// `None` for a forgery.
    pub fn open_up(&self, message: Up) -> Option<Up> {
        let is_true = match &message {
            Up::Facts { contact, facts, mac } => {
                self.fits(mac, |it| it.mac_of_facts(contact, facts))
            }
            Up::ReadReply { id, chunk, mac } => self.fits(mac, |it| it.mac_of_chunk(*id, chunk)),
            Up::Authenticated { frame, mac } => {
                let fits = self.fits(mac, |it| it.mac(Purpose::Up, frame));
                return fits.then(|| decode(frame).unwrap_or(Up::Unknown));
            }
            _ => !message.needs_mac(),
        };
        is_true.then_some(message)
    }

    /// `None` for a forgery.
    pub fn open_down(&self, message: Down) -> Option<Down> {
        let Down::Authenticated { frame, mac } = &message else {
            return (!message.needs_mac()).then_some(message);
        };
        let fits = self.fits(mac, |it| it.mac(Purpose::Down, frame));
        fits.then(|| decode(frame).unwrap_or(Down::Unknown))
    }

    fn fits(&self, mac: &Mac, compute: impl Fn(&HostSecret) -> Mac) -> bool {
        [&self.own].into_iter().chain(&self.earlier).any(|it| are_equal(&compute(it), mac))
    }
}

/// Hashes compare in constant time.
fn are_equal(one: &Mac, other: &Mac) -> bool {
    blake3::Hash::from(**one) == blake3::Hash::from(**other)
}

/// Relays read hellos, facts and chunks, so those are not wrapped. Their fields are listed here, since a field
/// that one version adds must not change what another computes.
fn essence(parent: HostId, hello: &Hello) -> Bytes {
    let Hello { contact, facts, jobs, place, dialled, generation, incarnation, .. } = hello;
    encode(&(
        parent,
        fields_of(contact),
        facts,
        jobs,
        place,
        dialled,
        generation,
        (incarnation.id, incarnation.hellos, incarnation.clock_ms, incarnation.nonce),
    ))
}

fn fields_of(Contact { version, address, ips }: &Contact) -> (&str, &str, &[String]) {
    (version, address, ips)
}

#[cfg(test)]
mod tests {
    use covey_report::Outcome;
    use covey_types::JobId;

    use super::*;

    #[test]
    fn only_the_holder_can_vouch_and_only_for_what_it_said() {
        let [own, other] = [1, 2].map(|host| HostSecret::derive(&[7; 32], HostId(host)));
        let facts = Up::Facts {
            contact: Contact::default(),
            facts: Default::default(),
            mac: Mac::default(),
        };
        let result = Up::Result { job: JobId(1), outcome: Outcome::ok() };
        let chunk =
            Up::ReadReply { id: 1, chunk: ReadReply::Bytes("true".into()), mac: Mac::default() };
        let mut secrets = HostSecrets::new(own);
        assert_eq!(secrets.open_up(own.authenticate_up(result.clone())), Some(result.clone()));
        for message in [&facts, &result, &chunk] {
            let forms = [
                own.authenticate_up(message.clone()),
                other.authenticate_up(message.clone()),
                message.clone(),
            ];
            assert_eq!(forms.map(|it| secrets.open_up(it).is_some()), [true, false, false]);
        }
        let Up::ReadReply { chunk, mac, .. } = own.authenticate_up(chunk) else { panic!() };
        assert_eq!(secrets.open_up(Up::ReadReply { id: 2, chunk, mac }), None);
        assert_eq!(
            secrets.open_up(Up::ReadReply { id: 1, chunk: ReadReply::Bytes("lies".into()), mac }),
            None
        );
        let Down::Authenticated { frame, mac } = own.authenticate_down(&Down::Resync) else {
            panic!()
        };
        assert_eq!(secrets.open_up(Up::Authenticated { frame, mac }), None);
        // A rotation, and then the old CA's retirement.
        for is_still_good in [true, false] {
            secrets.renew(other);
            assert_eq!(
                secrets.open_up(own.authenticate_up(result.clone())).is_some(),
                is_still_good
            );
        }

        let Up::Hello(hello) = own.authenticate_hello(HostId(3), Hello::default()) else {
            panic!()
        };
        assert!(own.is_its_hello(HostId(3), &hello) && !own.is_its_hello(HostId(4), &hello));
        assert!(!own.is_its_hello(HostId(3), &Hello { jobs: vec![JobId(1)], ..hello }));
    }
}
