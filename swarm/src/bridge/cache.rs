//! Which answers a bridge holds or expects. The oldest goes first, so its owner can keep them in a ring.

use std::collections::{BTreeMap, VecDeque};

use covey_chunking::PieceIndex;

use crate::{Form, Held, Request};

pub(super) type AnswerKey = (PieceIndex, Form);

pub(super) struct Cache {
    pub(super) slots: usize,
    /// Each answer that is expected or held. It has a serial once it has come.
    entries: BTreeMap<AnswerKey, Option<u64>>,
    arrivals: VecDeque<AnswerKey>,
    next_serial: u64,
}

impl Cache {
    pub(super) fn new(slots: usize) -> Self {
        Self { slots, entries: BTreeMap::new(), arrivals: VecDeque::new(), next_serial: 0 }
    }

    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.slots
    }

    pub(super) fn expect(&mut self, key: AnswerKey) {
        self.entries.insert(key, None);
    }

    pub(super) fn unexpect(&mut self, key: &AnswerKey) {
        self.entries.remove(key);
    }

    pub(super) fn add(&mut self, key: AnswerKey) -> u64 {
        self.entries.insert(key.clone(), Some(self.next_serial));
        self.arrivals.push_back(key);
        self.shrink(self.slots);
        self.next_serial += 1;
        self.next_serial - 1
    }

    pub(super) fn oldest(&self) -> Option<PieceIndex> {
        self.arrivals.front().map(|key| key.0)
    }

    pub(super) fn evict(&mut self) {
        if let Some(key) = self.arrivals.pop_front() {
            self.entries.remove(&key);
        }
    }

    pub(super) fn shrink(&mut self, slots: usize) {
        self.slots = slots;
        for _ in slots..self.arrivals.len() {
            self.evict();
        }
    }

    /// Whether the answer is here, or on its way.
    pub(super) fn covers(&self, key: &AnswerKey) -> bool {
        self.entries.contains_key(key)
    }

    pub(super) fn find(&self, Request { piece, form, .. }: &Request) -> Option<Held> {
        let serial_of = |form| *self.entries.get(&(*piece, form))?;
        if let Some(serial) = serial_of(form.clone()) {
            return Some(Held { serial, needs_cutting: false });
        }
        // Ranges can be cut from the whole piece.
        match form {
            Form::Ranges(_) => Some(Held { serial: serial_of(Form::Any)?, needs_cutting: true }),
            _ => None,
        }
    }
}
