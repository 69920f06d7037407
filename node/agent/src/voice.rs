//! Makes what an agent says to the master provably its own.

use std::collections::BTreeMap;

use covey_types::JobId;
use covey_wire::{Contact, Hello, HostSecret, Incarnation, Up};

use crate::uplink::{Renewal, Uplink};

pub(crate) struct Voice {
    pub(crate) secret: HostSecret,
    generation: u32,
    /// As of the last hello.
    pub(crate) incarnation: Incarnation,
}

impl Voice {
    pub(crate) fn new(secret: HostSecret, generation: u32) -> Self {
        Self {
            secret,
            generation,
            incarnation: Incarnation { id: covey_base::random_u64(), ..Incarnation::default() },
        }
    }

    /// Gives the word of it, if the master needs that, already vouched for.
    pub(crate) fn renew(&mut self, Renewal { generation, secret }: Renewal) -> Option<Up> {
        let is_news = std::mem::replace(&mut self.generation, generation) != generation;
        let old = std::mem::replace(&mut self.secret, secret);
        is_news.then(|| old.authenticate_up(Up::Renewed { generation }))
    }

    pub(crate) fn hello(
        &mut self,
        uplink: &Uplink,
        (contact, facts): (Contact, BTreeMap<String, String>),
        jobs: Vec<JobId>,
    ) -> Up {
        self.incarnation = Incarnation {
            hellos: self.incarnation.hellos + 1,
            sent_at: covey_base::wall_time(),
            ..self.incarnation
        };
        let (place, dialled, incarnation) =
            (uplink.place, uplink.dialled.clone(), self.incarnation);
        self.secret.authenticate_hello(
            uplink.parent,
            Hello {
                contact,
                facts,
                jobs,
                uplink_digest: place,
                dialled,
                generation: self.generation,
                incarnation,
                capabilities: covey_spec::Capabilities::all(),
                ..Hello::default()
            },
        )
    }
}
