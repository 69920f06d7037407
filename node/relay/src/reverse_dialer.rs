//! Keeps a border open to each relay below that cannot dial up.

use std::collections::BTreeMap;
use std::sync::Arc;

use covey_base::Backoff;
use covey_link::{BorderDial, QuicUse, Router, first_to_answer};
use covey_wire::tree::{BorderRules, Child, Transport};
use tokio::task::AbortHandle;

pub struct ReverseDialer {
    router: Arc<Router>,
    tasks: BTreeMap<Child, AbortHandle>,
}

impl ReverseDialer {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, tasks: BTreeMap::new() }
    }

    /// A border that is no longer wanted stays open, for the tunnels that are on it.
    pub fn set(&mut self, children: Vec<Child>) {
        self.tasks
            .extract_if(.., |child, _| !children.contains(child))
            .for_each(|(_, it)| it.abort());
        for child in children {
            let start = |child: &Child| {
                tokio::spawn(call(self.router.clone(), child.clone())).abort_handle()
            };
            self.tasks.entry(child).or_insert_with_key(start);
        }
    }
}

impl Drop for ReverseDialer {
    fn drop(&mut self) {
        self.set(Vec::new());
    }
}

async fn call(router: Arc<Router>, Child { name, host, addresses, border }: Child) {
    let (node, quic) = (host.map(|host| host.0), quic_use(&border));
    let how = BorderDial { as_parent: true, quic, proxy: border.proxy.as_deref(), node };
    let (mut backoff, mut last_error) = (Backoff::new(Backoff::FOR_RELAYS), String::new());
    loop {
        // The child closes a border whose rules have changed.
        let dialled = match node.and_then(|node| router.borders.with(node)) {
            Some(open) => Ok(open),
            None => first_to_answer(&addresses, |address| router.dial_border(address, how)).await,
        };
        match dialled {
            Ok(border) => {
                tracing::info!("the border to {name} is open");
                border.closed().await;
                (backoff, last_error) = (Backoff::new(Backoff::FOR_RELAYS), String::new());
            }
            Err(error) if error.to_string() != last_error => {
                tracing::warn!("cannot dial down to {name}: {error}; will keep trying");
                last_error = error.to_string();
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.wait()).await;
    }
}

/// What a zone's rules ask of whichever end dials its border.
pub fn quic_use(rules: &BorderRules) -> QuicUse {
    match rules.transport {
        Transport::Tcp => QuicUse::Never,
        Transport::Auto if rules.prefers_quic => QuicUse::Always,
        Transport::Auto => QuicUse::WhereFaster,
    }
}
