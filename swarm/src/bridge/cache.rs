//! Which answers a bridge holds or expects. The oldest goes first, so its owner can keep them in a ring.

use std::collections::{BTreeMap, VecDeque};

use covey_chunking::PieceIndex;

use crate::{Form, Held, Request};

pub(super) type Ask = (PieceIndex, Form);

pub(super) struct Cache {
    pub(super) slots: usize,
    /// With its serial, once it has come.
    entries: BTreeMap<Ask, Option<u64>>,
    arrivals: VecDeque<Ask>,
    next_serial: u64,
}

impl Cache {
    pub(super) fn new(slots: usize) -> Self {
        Self { slots, entries: BTreeMap::new(), arrivals: VecDeque::new(), next_serial: 0 }
    }

    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.slots
    }

    pub(super) fn expect(&mut self, ask: Ask) {
        self.entries.insert(ask, None);
    }

    pub(super) fn unexpect(&mut self, ask: &Ask) {
        self.entries.remove(ask);
    }

    pub(super) fn add(&mut self, ask: Ask) -> u64 {
        self.entries.insert(ask.clone(), Some(self.next_serial));
        self.arrivals.push_back(ask);
        self.shrink(self.slots);
        self.next_serial += 1;
        self.next_serial - 1
    }

    pub(super) fn oldest(&self) -> Option<PieceIndex> {
        self.arrivals.front().map(|ask| ask.0)
    }

    pub(super) fn evict(&mut self) {
        self.arrivals.pop_front().map(|ask| self.entries.remove(&ask));
    }

    pub(super) fn shrink(&mut self, slots: usize) {
        self.slots = slots;
        (slots..self.arrivals.len()).for_each(|_| self.evict());
    }

    /// It is here, or on its way.
    pub(super) fn covers(&self, ask: &Ask) -> bool {
        self.entries.contains_key(ask)
    }

    pub(super) fn find(&self, Request { piece, form, .. }: &Request) -> Option<Held> {
        let held = |form, needs_cutting| {
            Some(Held { serial: (*self.entries.get(&(*piece, form))?)?, needs_cutting })
        };
        held(form.clone(), false)
            .or_else(|| matches!(form, Form::Ranges(_)).then(|| held(Form::Any, true))?)
    }
}
