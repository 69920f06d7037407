//! A TCP relay in front of an agent, with which a test holds a transfer at a chosen point.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use super::wait_for;

/// Holds how many more bytes may pass, in both directions together.
#[derive(Clone)]
pub(crate) struct Gate(Arc<(Mutex<usize>, Condvar)>);

impl Gate {
    pub(super) fn new(front: SocketAddr, back: SocketAddr) -> Self {
        let gate = Self(Arc::new((usize::MAX.into(), Condvar::new())));
        let listener = TcpListener::bind(front).unwrap();
        let shared = gate.clone();
        std::thread::spawn(move || {
            for outer in listener.incoming().flatten() {
                let Ok(inner) = TcpStream::connect(back) else { continue };
                shared.relay(outer.try_clone().unwrap(), inner.try_clone().unwrap());
                shared.relay(inner, outer);
            }
        });
        gate
    }

    /// Lets this many more bytes pass, and then none.
    pub(crate) fn allow(&self, bytes: usize) {
        *self.0.0.lock().unwrap() = bytes;
        self.0.1.notify_all();
    }

    pub(crate) fn open(&self) {
        self.allow(usize::MAX);
    }

    pub(crate) fn wait_until_shut(&self) {
        wait_for("the gate to shut", || (*self.0.0.lock().unwrap() == 0).then_some(()));
    }

    fn relay(&self, mut from: TcpStream, mut to: TcpStream) {
        let state = self.0.clone();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 32 << 10];
            to.set_nodelay(true).unwrap();
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let mut allowed =
                    state.1.wait_while(state.0.lock().unwrap(), |allowed| *allowed == 0).unwrap();
                *allowed = allowed.saturating_sub(length);
                drop(allowed);
                if to.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            _ = to.shutdown(Shutdown::Both);
        });
    }
}
