//! MACs under the secret that one host shares with the masters. They keep a relay from forging
//! messages in either direction.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_spec::Capabilities;
use covey_types::cbor::{decode, encode};
use covey_types::{CipherKey, HostId, Tag};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::encryption::{DOWN, UP, decrypt};
use crate::{Contact, Down, Hello, ReadReply, Up};

pub type Mac = ByteArray<32>;

/// The key of one host's MACs.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSecret(pub ByteArray<32>);

/// A host's secret, and the one before it. A new CA brings a new secret, while messages under the old
/// one may still be on their way.
#[derive(Clone, Copy)]
pub struct HostSecrets {
    pub current: HostSecret,
    previous: Option<HostSecret>,
}

/// Each MAC is bound to its purpose, so that none can stand in for another.
#[derive(Clone, Copy)]
enum Purpose {
    Up = 1,
    Down = 2,
    Hello = 3,
    Facts = 4,
    ReadReply = 5,
    Capabilities = 6,
    CipherKey = 7,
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

    /// Adds the MAC that a message needs. A message that needs none is returned as it is.
    pub fn authenticate_up(&self, message: Up) -> Up {
        match message {
            Up::Facts { contact, facts, .. } => {
                Up::Facts { mac: self.mac_of_facts(&contact, &facts), contact, facts }
            }
            Up::ReadReply { id, reply, .. } => Up::ReadReply {
                mac: self.mac_of_read_reply(id, &reply),
                id,
                reply,
                is_encrypted: false,
            },
            message if message.needs_mac() => {
                let frame = encode(&message);
                Up::Authenticated { mac: self.mac(Purpose::Up, &frame), frame }
            }
            message => message,
        }
    }

    pub fn authenticate_down(&self, message: &Down) -> Down {
        let frame = encode(message);
        Down::Authenticated { mac: self.mac(Purpose::Down, &frame), frame }
    }

    /// The hello is valid only through `parent`, so that no other relay can draw the host to itself.
    pub fn authenticate_hello(&self, parent: HostId, mut hello: Hello) -> Up {
        hello.mac = self.mac_of_hello(parent, &hello);
        hello.capabilities_mac = self.mac_of_capabilities(&hello.mac, &hello.capabilities);
        Up::Hello(hello.into())
    }

    /// Whether this secret's host sent the hello through `parent`, with these capabilities.
    pub fn verify_hello(&self, parent: HostId, hello: &Hello) -> bool {
        if !are_equal(&self.mac_of_hello(parent, hello), &hello.mac) {
            return false;
        }
        match self.mac_of_capabilities(&hello.mac, &hello.capabilities) {
            Some(expected) => hello.capabilities_mac.is_some_and(|mac| are_equal(&expected, &mac)),
            // A relay that had removed the list would be sent the host's jobs in the clear.
            None => hello.contact.may_be_first_release(),
        }
    }

    pub(crate) fn cipher_key(&self) -> CipherKey {
        CipherKey::new(*self.mac(Purpose::CipherKey, &[]))
    }

    /// The fields are listed one by one, since a field that one version adds must not change what
    /// another version computes. A new field needs a MAC of its own, as the capabilities have.
    fn mac_of_hello(&self, parent: HostId, hello: &Hello) -> Mac {
        let Hello {
            contact,
            facts,
            jobs,
            uplink_digest,
            dialled,
            generation,
            incarnation,
            mac: _,
            capabilities: _,
            capabilities_mac: _,
        } = hello;
        let fields = (
            parent,
            fields_of(contact),
            facts,
            jobs,
            uplink_digest,
            dialled,
            generation,
            (incarnation.id, incarnation.hellos, incarnation.sent_at, incarnation.nonce),
        );
        self.mac(Purpose::Hello, &encode(&fields))
    }

    /// Binds a list of capabilities to one hello. An empty list needs no MAC.
    fn mac_of_capabilities(&self, hello_mac: &Mac, capabilities: &Capabilities) -> Option<Mac> {
        if capabilities.is_empty() {
            return None;
        }
        Some(self.mac(Purpose::Capabilities, &encode(&(hello_mac, capabilities))))
    }

    fn mac_of_facts(&self, contact: &Contact, facts: &BTreeMap<String, String>) -> Mac {
        self.mac(Purpose::Facts, &encode(&(fields_of(contact), facts)))
    }

    fn mac_of_read_reply(&self, id: u64, reply: &ReadReply) -> Mac {
        let covered: Bytes = match reply {
            // The bytes are hashed apart, because BLAKE3 is fastest from the start of its input.
            ReadReply::Bytes(bytes) => encode(&(id, Mac::new(blake3::hash(bytes).into()))),
            other => encode(&(id, other)),
        };
        self.mac(Purpose::ReadReply, &covered)
    }

    fn mac(&self, purpose: Purpose, bytes: &[u8]) -> Mac {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        Mac::new(hasher.update(bytes).update(&[purpose as u8]).finalize().into())
    }
}

impl HostSecrets {
    pub fn new(current: HostSecret) -> Self {
        Self { current, previous: None }
    }

    /// Takes a new secret. Renewing to the same secret retires the previous one.
    pub fn renew(&mut self, secret: HostSecret) {
        let old = std::mem::replace(&mut self.current, secret);
        self.previous = (old != secret).then_some(old);
    }

    /// Checks a message's MAC, and takes it out of its envelope. Returns `None` for a forgery.
    pub fn verify_up(&self, message: Up) -> Option<Up> {
        let is_genuine = match &message {
            Up::Facts { contact, facts, mac } => {
                self.matches(mac, |secret| secret.mac_of_facts(contact, facts))
            }
            Up::Encrypted { frame, tag } => {
                return self
                    .decrypt(UP, frame, tag)
                    .map(|plain| decode(&plain).unwrap_or(Up::Unknown));
            }
            Up::ReadReply { id, reply: ReadReply::Bytes(bytes), mac, is_encrypted: true } => {
                let plain = self.decrypt(&id.to_be_bytes(), bytes, mac)?;
                return Some(Up::read_reply(*id, ReadReply::Bytes(plain.into())));
            }
            Up::ReadReply { id, reply, mac, .. } => {
                self.matches(mac, |secret| secret.mac_of_read_reply(*id, reply))
            }
            Up::Authenticated { frame, mac } => {
                let is_genuine = self.matches(mac, |secret| secret.mac(Purpose::Up, frame));
                return is_genuine.then(|| decode(frame).unwrap_or(Up::Unknown));
            }
            _ => !message.needs_mac(),
        };
        is_genuine.then_some(message)
    }

    /// Checks a message's MAC, and takes it out of its envelope. Returns `None` for a forgery.
    pub fn verify_down(&self, message: Down) -> Option<Down> {
        if let Down::Encrypted { frame, tag } = &message {
            return self
                .decrypt(DOWN, frame, tag)
                .map(|plain| decode(&plain).unwrap_or(Down::Unknown));
        }
        let Down::Authenticated { frame, mac } = &message else {
            return (!message.needs_mac()).then_some(message);
        };
        let is_genuine = self.matches(mac, |secret| secret.mac(Purpose::Down, frame));
        is_genuine.then(|| decode(frame).unwrap_or(Down::Unknown))
    }

    fn decrypt(&self, context: &[u8], frame: &[u8], tag: &Tag) -> Option<Vec<u8>> {
        let mut secrets = std::iter::once(&self.current).chain(&self.previous);
        secrets.find_map(|secret| decrypt(&secret.cipher_key(), context, frame, tag))
    }

    fn matches(&self, mac: &Mac, compute: impl Fn(&HostSecret) -> Mac) -> bool {
        let mut secrets = std::iter::once(&self.current).chain(&self.previous);
        secrets.any(|secret| are_equal(&compute(secret), mac))
    }
}

/// Compares in constant time, as BLAKE3's hashes do.
fn are_equal(one: &Mac, other: &Mac) -> bool {
    blake3::Hash::from(**one) == blake3::Hash::from(**other)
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
    fn only_the_holder_of_a_secret_can_authenticate_and_only_what_it_sent() {
        let [own, other] = [1, 2].map(|host| HostSecret::derive(&[7; 32], HostId(host)));
        let facts = Up::Facts {
            contact: Contact::default(),
            facts: Default::default(),
            mac: Mac::default(),
        };
        let result = Up::Result { job: JobId(1), outcome: Outcome::ok().into() };
        let reply = Up::read_reply(1, ReadReply::Bytes("true".into()));
        let mut secrets = HostSecrets::new(own);
        assert_eq!(secrets.verify_up(own.authenticate_up(result.clone())), Some(result.clone()));
        for message in [&facts, &result, &reply] {
            let forms = [
                own.authenticate_up(message.clone()),
                other.authenticate_up(message.clone()),
                message.clone(),
            ];
            assert_eq!(forms.map(|it| secrets.verify_up(it).is_some()), [true, false, false]);
        }
        let Up::ReadReply { reply, mac, .. } = own.authenticate_up(reply) else { panic!() };
        assert_eq!(
            secrets.verify_up(Up::ReadReply { id: 2, reply, mac, is_encrypted: false }),
            None
        );
        assert_eq!(
            secrets.verify_up(Up::ReadReply {
                id: 1,
                reply: ReadReply::Bytes("lies".into()),
                mac,
                is_encrypted: false
            }),
            None
        );
        let Down::Authenticated { frame, mac } = own.authenticate_down(&Down::Resync) else {
            panic!()
        };
        assert_eq!(secrets.verify_up(Up::Authenticated { frame, mac }), None);
        // A rotation, and then the old CA's retirement.
        for is_still_good in [true, false] {
            secrets.renew(other);
            assert_eq!(
                secrets.verify_up(own.authenticate_up(result.clone())).is_some(),
                is_still_good
            );
        }

        let Up::Hello(hello) = own.authenticate_hello(HostId(3), Hello::default()) else {
            panic!()
        };
        assert!(own.verify_hello(HostId(3), &hello) && !own.verify_hello(HostId(4), &hello));
        assert!(!own.verify_hello(HostId(3), &Hello { jobs: vec![JobId(1)], ..*hello }));
    }

    #[test]
    fn a_relay_can_neither_add_a_capability_nor_remove_one() {
        let secret = HostSecret::derive(&[7; 32], HostId(1));
        let parent = HostId(3);
        let send = |hello| match secret.authenticate_hello(parent, hello) {
            Up::Hello(hello) => *hello,
            other => panic!("{other:?}"),
        };
        let capabilities = Capabilities::from_names(["dry_run", "from_a_newer_version"]);
        let newer = send(Hello { capabilities, ..Hello::default() });
        assert!(secret.verify_hello(parent, &decode(&encode(&newer)).unwrap()));
        // A master of version 0.1 sees no capabilities, and must find the MAC that it expects.
        assert_eq!(newer.mac, send(Hello::default()).mac);

        let contact = Contact { version: "0.2.0".into(), ..Contact::default() };
        let current =
            send(Hello { contact, capabilities: Capabilities::all(), ..Hello::default() });
        assert!(secret.verify_hello(parent, &current));
        assert!(
            !secret
                .verify_hello(parent, &Hello { capabilities: Capabilities::default(), ..current })
        );

        let widened = Hello { capabilities: Capabilities::all(), ..newer.clone() };
        assert!(!secret.verify_hello(parent, &widened));
        let mut older = send(Hello { generation: 1, ..Hello::default() });
        older.capabilities = newer.capabilities;
        assert!(!secret.verify_hello(parent, &older));
        older.capabilities_mac = newer.capabilities_mac;
        assert!(!secret.verify_hello(parent, &older));
    }
}
