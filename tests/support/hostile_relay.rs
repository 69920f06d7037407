//! A relay that has been taken over. It has a dead agent's key, and one host below it. It passes on all
//! but grants, seals and input, which it hands to the test.

use std::fs;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use covey_base::frame;
use covey_link::{Link, Listener, Router};
use covey_pki::{Identity, Principal, SecretKey};
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, Key};
use covey_wire::tree::{MASTER, RelayOffer};
use covey_wire::{Contact, Down, Hello, HostSecret, HostSecrets, Incarnation, Up};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::Fleet;

const MAX_BYTES: usize = 1 << 20;

/// All that a host's data folder gives to whoever takes it.
pub(crate) struct StolenIdentity {
    pub(crate) identity: Arc<Identity>,
    pub(crate) secret: HostSecret,
    pub(crate) id: HostId,
}

pub(crate) struct HostileRelay {
    pub(crate) own: StolenIdentity,
    held: mpsc::Receiver<Down>,
    to_master: UnboundedSender<Up>,
    to_host: UnboundedSender<Down>,
    _runtime: tokio::runtime::Runtime,
}

impl StolenIdentity {
    pub(crate) fn from(fleet: &Fleet, host: u8) -> Self {
        let read = |name| fs::read_to_string(fleet.path(&format!("data{host}/{name}"))).unwrap();
        let stored: toml::Table = read("enrolment.toml").parse().unwrap();
        let field = |name: &str| stored[name].as_str().unwrap();
        let key = SecretKey::from_pem(&read("key.pem")).unwrap();
        let identity = Identity::new(key, stored.clone().try_into().unwrap()).unwrap();
        let Principal::Host(id) = identity.principal() else { panic!() };
        let secret = HostSecret(Key::new(blake3::Hash::from_hex(field("secret")).unwrap().into()));
        Self { identity: identity.into(), secret, id: HostId(id) }
    }

    /// A control link that the master has welcomed.
    pub(crate) async fn connect(&self, fleet: &Fleet, machine: u8) -> Link {
        let mut link =
            Link::dial_upstream(&self.identity, &fleet.join_address(), None).await.unwrap();
        let address = fleet.address(machine, 7442);
        let id = fastrand::u64(..);
        let mut nonce = None;
        loop {
            let contact = Contact {
                address: address.to_string(),
                ips: vec![address.ip().to_string()],
                ..Contact::default()
            };
            let hello = Hello {
                contact,
                incarnation: Incarnation { id, nonce, ..Incarnation::default() },
                ..Hello::default()
            };
            frame::write(&mut link.stream, &self.secret.authenticate_hello(MASTER, hello))
                .await
                .unwrap();
            nonce = loop {
                match inside(&frame::read(&mut link.stream, MAX_BYTES).await.unwrap()) {
                    Down::Welcome { .. } => return link,
                    Down::Challenge { nonce } => break Some(nonce),
                    _ => {}
                }
            };
        }
    }
}

impl HostileRelay {
    /// Takes the place of h1, in a fleet of three where h2 hangs from h1, and h3 from the master.
    pub(crate) fn replace_h1(fleet: &mut Fleet) -> Self {
        fs::write(fleet.path("zones.toml"), "[zone.a]\nrelays = 'h1'\nhosts = 'h2'").unwrap();
        fleet.run(&["topology", "apply", "zones.toml"]).exits(0);
        fleet.agent_process(2).wait_until_it_says("through");
        fleet.stop_agent(1);
        let rogue = Self::start(fleet, 1, 2);
        fleet.wait_until_online(3);
        rogue
    }

    pub(crate) fn start(fleet: &Fleet, relay: u8, host: u8) -> Self {
        let own = StolenIdentity::from(fleet, relay);
        let below = StolenIdentity::from(fleet, host);
        let host_secret = below.secret;
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let address = fleet.address(relay, 7442);
        let ((to_master, mut upward), (to_host, mut downward)) =
            (unbounded_channel(), unbounded_channel());
        let ((hold, held), (up, down)) = (mpsc::channel(), (to_master.clone(), to_host.clone()));
        let host = below.id;
        let key = Key::new(below.identity.key().public().0);
        runtime.block_on(async {
            let mut link = own.connect(fleet, relay).await;
            let offer = loop {
                if let Down::RelayConfig(relay_config) =
                    inside(&frame::read(&mut link.stream, MAX_BYTES).await.unwrap())
                {
                    break RelayOffer {
                        authorization: Some(relay_config.authorization),
                        is_attached: true,
                        ..RelayOffer::default()
                    };
                }
            };
            let (accepted, mut links) = unbounded_channel();
            Router::open(
                Listener::bind(Some(address), 0).unwrap(),
                own.identity.clone(),
                move |mut link, _| {
                    let offer = Down::Offer(offer.clone());
                    let accepted = accepted.clone();
                    async move {
                        _ = frame::write(&mut link.stream, &offer).await;
                        if let Ok(hello) = frame::read_encoded(&mut link.stream, MAX_BYTES).await {
                            _ = accepted.send((link, hello));
                        }
                    }
                },
            )
            .unwrap();
            let (host_link, hello) = links.recv().await.unwrap();
            let wrap = move |frame: Vec<u8>| Up::From {
                hosts: vec![host],
                key: Some(key),
                frame: frame.into(),
                is_bulk: false,
            };
            up.send(wrap(hello)).unwrap();
            let (mut from_master, mut master) = tokio::io::split(link.stream);
            let (mut from_host, mut host) = tokio::io::split(host_link.stream);
            let beat = up.clone();
            tokio::spawn(async move {
                while let Some(it) = upward.recv().await
                    && frame::write(&mut master, &it).await.is_ok()
                {}
            });
            tokio::spawn(async move {
                while let Some(it) = downward.recv().await
                    && frame::write(&mut host, &it).await.is_ok()
                {}
            });
            tokio::spawn(async move {
                while let Ok(it) = frame::read_encoded(&mut from_host, MAX_BYTES).await
                    && up.send(wrap(it)).is_ok()
                {}
            });
            tokio::spawn(async move {
                let mut content_key = None;
                while let Ok(message) = frame::read(&mut from_master, MAX_BYTES).await {
                    let message = match message {
                        Down::For { frame, .. } => decode(&frame).unwrap(),
                        own @ Down::Start { .. } => own,
                        _ => Down::Heartbeat { now_ms: 0 },
                    };
                    // It reads each start, as a relay that is one of the job's hosts could.
                    match HostSecrets::new(host_secret).verify_down(message.clone()) {
                        Some(Down::ContentKey { key, .. }) => {
                            content_key = Some(key);
                            _ = down.send(message);
                        }
                        Some(Down::EncryptedStart { job, frame, tag }) => {
                            _ = hold.send(
                                covey_wire::decrypt_start(&content_key.unwrap(), job, &frame, &tag)
                                    .unwrap(),
                            )
                        }
                        Some(
                            Down::Start { .. }
                            | Down::StartEndpoint { .. }
                            | Down::Input { .. }
                            | Down::Seal { .. }
                            | Down::Sealed { .. },
                        ) => _ = hold.send(message),
                        _ => _ = (down.send(message), beat.send(Up::Heartbeat)),
                    }
                }
            });
        });
        Self { own, held, to_master, to_host, _runtime: runtime }
    }

    /// The next message that it has kept from its host.
    #[track_caller]
    pub(crate) fn intercept(&self) -> Down {
        self.held.recv_timeout(super::PATIENCE).unwrap()
    }

    pub(crate) fn tell_host(&self, message: Down) {
        self.to_host.send(message).unwrap();
    }

    pub(crate) fn speak_for(&self, victim: &StolenIdentity, message: &Up) {
        let (key, frame): (_, Bytes) =
            (Some(Key::new(victim.identity.key().public().0)), encode(message));
        self.to_master
            .send(Up::From { hosts: vec![victim.id], key, frame, is_bulk: false })
            .unwrap();
    }
}

/// A message with a MAC is not encrypted, so a relay can read it.
pub(crate) fn inside(message: &Down) -> Down {
    if let Down::Authenticated { frame, .. } = message {
        decode(frame).unwrap()
    } else {
        message.clone()
    }
}
