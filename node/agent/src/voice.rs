//! Makes what an agent says to the master provably its own.

use std::collections::BTreeMap;

use covey_job::wire::{Contact, Hello, Life, Up};
use covey_job::{HostSecret, JobId};

use crate::uplink::Uplink;

pub(crate) struct Voice {
    pub(crate) secret: HostSecret,
    /// As of the last hello.
    pub(crate) life: Life,
}

impl Voice {
    pub(crate) fn new(secret: HostSecret) -> Self {
        Self {
            secret,
            life: Life { id: u64::from_ne_bytes(covey_link::random()), ..Life::default() },
        }
    }

    pub(crate) fn hello(
        &mut self,
        uplink: &Uplink,
        (contact, facts): (Contact, BTreeMap<String, String>),
        jobs: Vec<JobId>,
    ) -> Up {
        self.life =
            Life { hellos: self.life.hellos + 1, clock_ms: covey_link::unix_ms(), ..self.life };
        let (place, dialled, life) = (uplink.place, uplink.dialled.clone(), self.life);
        self.secret.vouch_hello(
            uplink.parent,
            Hello { contact, facts, jobs, place, dialled, life, mac: Default::default() },
        )
    }
}
