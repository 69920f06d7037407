//! Limits the connections that have not yet shown who they are. A stranger can fill every slot, but
//! cannot keep others out: the address that holds the most slots gives one up.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

#[derive(Clone)]
pub struct PreAuthLimiter(Arc<Mutex<Slots>>);

struct Slots {
    free: usize,
    serial: u64,
    /// Each address's pending connections, oldest first.
    taken: BTreeMap<IpAddr, BTreeMap<u64, PendingConnection>>,
}

struct PendingConnection {
    has_spoken: bool,
    evicted: Arc<Notify>,
}

/// One connection's slot. Dropping it frees the slot.
pub struct PreAuthSlot {
    pre_auth: PreAuthLimiter,
    from: IpAddr,
    serial: u64,
    evicted: Arc<Notify>,
}

impl PreAuthLimiter {
    pub fn new(slots: usize) -> Self {
        Self(Arc::new(Mutex::new(Slots { free: slots, serial: 0, taken: BTreeMap::new() })))
    }

    /// Takes a slot. `None` if all are taken, this address holds the most, and all of its
    /// connections have spoken.
    pub fn enter(&self, from: IpAddr) -> Option<PreAuthSlot> {
        // One machine may have all the addresses of an IPv6 network.
        let from = match from.to_canonical() {
            IpAddr::V6(ip) => IpAddr::V6((u128::from(ip) >> 64 << 64).into()),
            ip => ip,
        };
        let slots = &mut *self.0.lock().expect("no holder panics");
        if slots.free == 0 {
            let (&busiest, pending_here) = slots
                .taken
                .iter()
                .max_by_key(|(ip, pending_here)| (pending_here.len(), **ip == from))?;
            let silent = pending_here.iter().find(|(_, pending)| !pending.has_spoken);
            let serial = *silent.or(pending_here.first_key_value().filter(|_| busiest != from))?.0;
            slots.remove(busiest, serial)?.evicted.notify_one();
        }
        let evicted = Arc::new(Notify::new());
        slots.free -= 1;
        slots.serial += 1;
        let pending = PendingConnection { has_spoken: false, evicted: evicted.clone() };
        slots.taken.entry(from).or_default().insert(slots.serial, pending);
        Some(PreAuthSlot { pre_auth: self.clone(), from, serial: slots.serial, evicted })
    }
}

impl Slots {
    fn remove(&mut self, from: IpAddr, serial: u64) -> Option<PendingConnection> {
        let pending_here = self.taken.get_mut(&from)?;
        let pending = pending_here.remove(&serial)?;
        if pending_here.is_empty() {
            self.taken.remove(&from);
        }
        self.free += 1;
        Some(pending)
    }
}

impl PreAuthSlot {
    /// Runs one step of a connection's opening. It fails if the slot is given to another connection
    /// first.
    pub async fn hold<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            done = step => done,
            () = self.evicted.notified() => Err(io::Error::other("too many connections are opening")),
        }
    }

    pub(crate) fn note_spoken(&self) {
        let slots = &mut *self.pre_auth.0.lock().expect("no holder panics");
        let pending = slots
            .taken
            .get_mut(&self.from)
            .and_then(|pending_here| pending_here.get_mut(&self.serial));
        if let Some(pending) = pending {
            pending.has_spoken = true;
        }
    }
}

impl Drop for PreAuthSlot {
    fn drop(&mut self) {
        self.pre_auth.0.lock().expect("no holder panics").remove(self.from, self.serial);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn is_evicted(slot: &PreAuthSlot) -> bool {
        slot.hold(std::future::pending::<io::Result<()>>()).now_or_never().is_some()
    }

    #[test]
    fn the_silent_and_the_many_make_way() {
        let pre_auth = PreAuthLimiter::new(3);
        let [many, one] = [1, 2].map(|it| IpAddr::from([10, 0, 0, it]));
        let slots = [(); 3].map(|()| pre_auth.enter(many).unwrap());
        for at in [0, 2] {
            slots[at].note_spoken();
        }
        let fourth = pre_auth.enter(many).unwrap();
        assert_eq!(slots.each_ref().map(is_evicted), [false, true, false]);
        fourth.note_spoken();
        assert!(pre_auth.enter(many).is_none());
        let other = pre_auth.enter(one).unwrap();
        assert!(is_evicted(&slots[0]) && pre_auth.enter(many).is_none() && !is_evicted(&other));
        drop(fourth);
        assert!(pre_auth.enter(many).is_some());
    }
}
