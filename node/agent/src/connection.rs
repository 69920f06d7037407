//! Joins the core to its fleet: the host's keys, and its link to the master or a relay.

use std::sync::Arc;

use anyhow::bail;
use covey_agent_core::{HostFacts, Input, Keys};
use covey_base::disk;
use covey_link::{Listener, PEER_PORT, Router};
use covey_pki::{Identity, Principal};
use covey_spec::Capability;
use covey_transfer::PayloadAcceptor;
use covey_types::HostId;
use covey_types::cbor::encode;
use covey_wire::{GRANT_PURPOSE, Grant, JOURNAL_PAGE_PURPOSE, Up};
use tokio::sync::mpsc;

use crate::enrol::{self, Enrolment};
use crate::facts::{self, PeerAddress};
use crate::uplink::{self, StoredUplinkConfig, Uplink, UplinkEvent};
use crate::{Config, os, upgrade};

/// The host's identity, as the core uses it.
pub struct HostKeys(pub(crate) Arc<Identity>);

impl Keys for HostKeys {
    fn open_grant(&self, signed: &[u8]) -> Result<Grant, String> {
        self.0.open(GRANT_PURPOSE, signed).map_err(|error| format!("{error:#}"))
    }

    fn unseal(&self, seal: &[u8], binding: &[u8], body: &[u8]) -> Option<Vec<u8>> {
        self.0.key().unseal(seal, binding, body)
    }

    fn sign_journal_page(&self, page: &[u8]) -> Vec<u8> {
        self.0.key().sign(JOURNAL_PAGE_PURPOSE, page)
    }
}

/// The link was too full to take a message, or has ended. Pass [`Input::Disconnected`] to the core.
#[derive(Debug)]
pub struct LinkLost;

/// The host's control link, which is dialled again whenever it ends.
pub struct Connection {
    events: mpsc::Receiver<UplinkEvent>,
    link: Option<Uplink>,
    address: PeerAddress,
}

impl Connection {
    /// Enrols and links a host that takes no payload, for a program that drives the core itself.
    pub async fn open(
        config: &Config,
    ) -> anyhow::Result<(Self, covey_agent_core::Config, HostKeys)> {
        disk::create_private_folder(&config.data)?;
        let listener = Listener::bind(config.listen, PEER_PORT)?;
        let address = PeerAddress::new(listener.address(), config.advertise.as_deref())?;
        let enrolment = enrol::load_or_enrol(config, &listener).await?;
        let core_config = core_config(config, &enrolment)?;
        let keys = HostKeys(enrolment.identity.clone());
        Ok((Self::start(config, listener, address, enrolment, None)?, core_config, keys))
    }

    pub(crate) fn start(
        config: &Config,
        listener: Listener,
        address: PeerAddress,
        enrolment: Enrolment,
        acceptor: Option<PayloadAcceptor>,
    ) -> anyhow::Result<Self> {
        let stored = StoredUplinkConfig::load(&config.data);
        let events = uplink::start(listener, enrolment, config.proxy.clone(), stored, acceptor)?;
        Ok(Self { events, link: None, address })
    }

    /// The next input for the core, or `None` if the task that keeps the link has crashed. Cancel-safe.
    pub async fn next(&mut self) -> Option<Input> {
        Some(match self.events.recv().await? {
            UplinkEvent::Connected(link, info) => {
                self.link = Some(link);
                Input::Connected(info)
            }
            UplinkEvent::Disconnected => {
                self.link = None;
                Input::Disconnected
            }
            UplinkEvent::Message(message) => Input::Message(message),
            UplinkEvent::Forgery => Input::Forgery,
            UplinkEvent::Renewed(renewal) => {
                Input::Renewed { generation: renewal.generation, secret: renewal.secret }
            }
        })
    }

    /// A link that is full is closed, since the next one starts again from the journal.
    pub fn send(&mut self, message: &Up) -> Result<(), LinkLost> {
        let link = self.link.as_ref().ok_or(LinkLost)?;
        if link.urgent.try_send(encode(message)).is_err() {
            self.reconnect();
            return Err(LinkLost);
        }
        Ok(())
    }

    /// Closes the link, so that another is dialled.
    pub fn reconnect(&mut self) {
        self.link = None;
    }

    /// Reads the host's addresses and facts. Returns `None` without a link, since the address depends on it.
    pub fn read_facts(&self) -> Option<HostFacts> {
        let contact = self.address.contact(self.link.as_ref()?.local_ip);
        Some(HostFacts { facts: facts::read(&contact), contact, own_user: None })
    }

    /// The queue for replies with output, which must delay nothing else.
    pub(crate) fn bulk_queue(&self) -> Option<mpsc::Sender<bytes::Bytes>> {
        self.link.as_ref().map(|link| link.bulk.clone())
    }

    /// The router of a host that has a link and serves as a relay.
    pub(crate) fn relay_router(&self) -> Option<&Router> {
        self.link.as_ref().map(|link| &*link.router).filter(|router| router.borders.is_relay())
    }
}

pub(crate) fn core_config(
    config: &Config,
    enrolment: &Enrolment,
) -> anyhow::Result<covey_agent_core::Config> {
    let Principal::Host(host) = enrolment.identity.principal() else {
        bail!("the certificate is not a host's")
    };
    Ok(covey_agent_core::Config {
        generation: enrolment.identity.credentials().generation,
        incarnation: covey_base::random_u64(),
        boot_id: os::boot_id(),
        policy: config.policy.clone(),
        spool_segment_bytes: config.spool.segment_bytes(),
        logon_needs_password: cfg!(windows),
        can_upgrade: os::CAN_UPGRADE,
        is_on_trial: upgrade::is_on_trial(),
        capabilities: Capability::ALL
            .into_iter()
            .filter(|&it| it != Capability::Workloads || crate::workloads::IS_SUPPORTED)
            .collect(),
        named_resources: config.resources.named.clone(),
        reclaiming: config.reclaiming,
        watches_names: config.dns.is_some(),
        ..covey_agent_core::Config::new(HostId(host), enrolment.name.clone(), enrolment.secret)
    })
}
