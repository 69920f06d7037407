//! Keeps jobs from the relays that carry them. What is for one host is encrypted under that host's secret, and a
//! job's start under its content key.

use bytes::Bytes;
use covey_types::cbor::{self, decode};
use covey_types::{CipherKey, JobId, Tag};
use serde::Serialize;

use crate::{Down, HostSecret, ReadReply, Up};

/// Each direction has a context of its own, so that no message can be sent back to its sender.
pub(crate) const UP: &[u8] = b"up";
pub(crate) const DOWN: &[u8] = b"down";

/// One end's means to send to the other: a host's secret, and whether the other end can decrypt.
#[derive(Clone, Copy, Debug)]
pub struct SendingKey {
    pub secret: HostSecret,
    pub encrypts: bool,
}

impl SendingKey {
    /// Encrypts a message or adds its MAC, if it needs either.
    pub fn protect_up(&self, message: Up) -> Up {
        match message {
            Up::ReadReply { id, reply: ReadReply::Bytes(bytes), .. } if self.encrypts => {
                let mut bytes = Vec::from(bytes);
                let mac = self.secret.cipher_key().encrypt(&id.to_be_bytes(), &mut bytes);
                Up::ReadReply { id, reply: ReadReply::Bytes(bytes.into()), mac, is_encrypted: true }
            }
            // Any master that knows of artifacts or workloads can decrypt.
            message
                if (self.encrypts && message.is_confidential())
                    || matches!(message, Up::Store { .. } | Up::Workloads { .. }) =>
            {
                let (frame, tag) = encrypt(&self.secret.cipher_key(), UP, &message);
                Up::Encrypted { frame, tag }
            }
            message => self.secret.authenticate_up(message),
        }
    }

    /// Encrypts a message that needs a MAC, or adds that MAC.
    pub fn protect_down(&self, message: &Down) -> Down {
        if !self.encrypts || !message.is_confidential() {
            return self.secret.authenticate_down(message);
        }
        let (frame, tag) = encrypt(&self.secret.cipher_key(), DOWN, message);
        Down::Encrypted { frame, tag }
    }
}

pub fn encrypt_start(key: &CipherKey, job: JobId, start: &Down) -> Down {
    let (frame, tag) = encrypt(key, &job.0.to_be_bytes(), start);
    Down::EncryptedStart { job, frame, tag }
}

/// Every host of the job has its key, so what this gives is no more to be trusted than a start that came in the clear.
pub fn decrypt_start(key: &CipherKey, job: JobId, frame: &[u8], tag: &Tag) -> Option<Down> {
    let start = decode(&decrypt(key, &job.0.to_be_bytes(), frame, tag)?)?;
    matches!(start, Down::Start { job: own, .. } | Down::StartEndpoint { job: own, .. } if own == job).then_some(start)
}

fn encrypt(key: &CipherKey, context: &[u8], message: &impl Serialize) -> (Bytes, Tag) {
    let mut frame = Vec::new();
    cbor::append(&mut frame, message);
    let tag = key.encrypt(context, &mut frame);
    (frame.into(), tag)
}

pub(crate) fn decrypt(key: &CipherKey, context: &[u8], frame: &[u8], tag: &Tag) -> Option<Vec<u8>> {
    let mut plain = frame.to_vec();
    key.decrypt(context, &mut plain, tag).then_some(plain)
}

#[cfg(test)]
mod tests {
    use covey_report::Outcome;
    use covey_types::HostId;

    use super::*;
    use crate::HostSecrets;

    const JOB: JobId = JobId(1);

    fn key_of(host: u32) -> SendingKey {
        SendingKey { secret: HostSecret::derive(&[7; 32], HostId(host)), encrypts: true }
    }

    #[test]
    fn only_the_holder_of_a_hosts_secret_reads_its_output_and_results() {
        let result = Up::Result { job: JOB, outcome: Outcome::failed("marker").into() };
        for message in [result, Up::read_reply(1, ReadReply::Bytes("marker".into()))] {
            let sent = key_of(1).protect_up(message.clone());
            assert!(!String::from_utf8_lossy(&cbor::encode(&sent)).contains("marker"));
            assert_eq!(HostSecrets::new(key_of(2).secret).verify_up(sent.clone()), None);
            let mut secrets = HostSecrets::new(key_of(1).secret);
            secrets.renew(key_of(3).secret);
            assert_eq!(secrets.verify_up(sent), Some(message));
        }
    }

    #[test]
    fn a_message_cannot_be_sent_back() {
        let key = Down::ContentKey {
            job: JOB,
            key: CipherKey::new([1; 32]),
            labels: Default::default(),
            secrets: Default::default(),
        };
        let secrets = HostSecrets::new(key_of(1).secret);
        let Down::Encrypted { frame, tag } = key_of(1).protect_down(&key) else { panic!() };
        assert_eq!(secrets.verify_up(Up::Encrypted { frame: frame.clone(), tag }), None);
        assert_eq!(secrets.verify_down(Down::Encrypted { frame, tag }), Some(key));
    }

    #[test]
    fn a_content_key_lets_one_host_give_another_no_order() {
        let key = CipherKey::new([1; 32]);
        let start =
            |job| Down::StartEndpoint { job, spec: Default::default(), grant: Default::default() };
        for (message, is_taken) in
            [(start(JOB), true), (start(JobId(2)), false), (Down::Release { job: JOB }, false)]
        {
            let Down::EncryptedStart { frame, tag, .. } = encrypt_start(&key, JOB, &message) else {
                panic!()
            };
            assert_eq!(decrypt_start(&key, JOB, &frame, &tag), is_taken.then_some(message));
        }
    }
}
