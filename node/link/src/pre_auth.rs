//! Room for connections that have not yet shown who they are. A stranger can fill it, but cannot keep
//! others out: whoever holds the most of it makes way.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

#[derive(Clone)]
pub struct PreAuthLimiter(Arc<Mutex<Seats>>);

struct Seats {
    free: usize,
    serial: u64,
    /// For each address, oldest first.
    taken: BTreeMap<IpAddr, BTreeMap<u64, PendingConnection>>,
}

struct PendingConnection {
    has_spoken: bool,
    evicted: Arc<Notify>,
}

/// Dropping it leaves the lobby.
pub struct PreAuthSlot {
    pre_auth: PreAuthLimiter,
    from: IpAddr,
    serial: u64,
    evicted: Arc<Notify>,
}

impl PreAuthLimiter {
    pub fn new(seats: usize) -> Self {
        Self(Arc::new(Mutex::new(Seats { free: seats, serial: 0, taken: BTreeMap::new() })))
    }

    /// `None` if this address already has the most seats, and all of them are at work.
    pub fn enter(&self, from: IpAddr) -> Option<PreAuthSlot> {
        // One machine may have all the addresses of an IPv6 network.
        let from = match from.to_canonical() {
            IpAddr::V6(ip) => IpAddr::V6((u128::from(ip) >> 64 << 64).into()),
            ip => ip,
        };
        let seats = &mut *self.0.lock().expect("no holder panics");
        if seats.free == 0 {
            let (&crowd, guests) =
                seats.taken.iter().max_by_key(|(ip, guests)| (guests.len(), **ip == from))?;
            let silent = guests.iter().find(|(_, guest)| !guest.has_spoken);
            let serial = *silent.or(guests.first_key_value().filter(|_| crowd != from))?.0;
            seats.remove(crowd, serial)?.evicted.notify_one();
        }
        let evicted = Arc::new(Notify::new());
        (seats.free, seats.serial) = (seats.free - 1, seats.serial + 1);
        let guest = PendingConnection { has_spoken: false, evicted: evicted.clone() };
        seats.taken.entry(from).or_default().insert(seats.serial, guest);
        Some(PreAuthSlot { pre_auth: self.clone(), from, serial: seats.serial, evicted })
    }
}

impl Seats {
    fn remove(&mut self, from: IpAddr, serial: u64) -> Option<PendingConnection> {
        let guests = self.taken.get_mut(&from)?;
        let guest = guests.remove(&serial)?;
        if guests.is_empty() {
            self.taken.remove(&from);
        }
        self.free += 1;
        Some(guest)
    }
}

impl PreAuthSlot {
    /// Takes a step, unless the seat is given to another first.
    pub async fn hold<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            done = step => done,
            () = self.evicted.notified() => Err(io::Error::other("too many connections are opening")),
        }
    }

    pub(crate) fn note_spoken(&self) {
        let seats = &mut *self.pre_auth.0.lock().expect("no holder panics");
        let guest = seats.taken.get_mut(&self.from).and_then(|guests| guests.get_mut(&self.serial));
        guest.into_iter().for_each(|guest| guest.has_spoken = true);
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

    fn is_evicted(seat: &PreAuthSlot) -> bool {
        seat.hold(std::future::pending::<io::Result<()>>()).now_or_never().is_some()
    }

    #[test]
    fn the_silent_and_the_many_make_way() {
        let (pre_auth, [many, one]) =
            (PreAuthLimiter::new(3), [1, 2].map(|it| IpAddr::from([10, 0, 0, it])));
        let seats = [(); 3].map(|()| pre_auth.enter(many).unwrap());
        [0, 2].into_iter().for_each(|at| seats[at].note_spoken());
        let fourth = pre_auth.enter(many).unwrap();
        assert_eq!(seats.each_ref().map(is_evicted), [false, true, false]);
        fourth.note_spoken();
        assert!(pre_auth.enter(many).is_none());
        let other = pre_auth.enter(one).unwrap();
        assert!(is_evicted(&seats[0]) && pre_auth.enter(many).is_none() && !is_evicted(&other));
        drop(fourth);
        assert!(pre_auth.enter(many).is_some());
    }
}
