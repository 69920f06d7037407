//! Makes what an agent says to the master provably its own.

use std::collections::BTreeMap;

use covey_job::wire::{Contact, Hello, Life, Up};
use covey_job::{HostSecret, JobId};

use crate::uplink::{Renewal, Uplink};

pub(crate) struct Voice {
    pub(crate) secret: HostSecret,
    edition: u32,
    /// As of the last hello.
    pub(crate) life: Life,
}

impl Voice {
    pub(crate) fn new(secret: HostSecret, edition: u32) -> Self {
        Self { secret, edition, life: Life { id: covey_link::random_u64(), ..Life::default() } }
    }

    /// Gives the word of it, if the master needs that, already vouched for.
    pub(crate) fn renew(&mut self, Renewal { edition, secret }: Renewal) -> Option<Up> {
        let is_news = std::mem::replace(&mut self.edition, edition) != edition;
        let old = std::mem::replace(&mut self.secret, secret);
        is_news.then(|| old.vouch_up(Up::Renewed { edition }))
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
            Hello {
                contact,
                facts,
                jobs,
                place,
                dialled,
                edition: self.edition,
                life,
                mac: Default::default(),
            },
        )
    }
}
