//! What a driver tells the core once, when the agent starts.

use std::collections::BTreeMap;

use covey_access::Policy;
use covey_spec::Capabilities;
use covey_types::HostId;
use covey_wire::{Grant, HostSecret, JournalPage};
use covey_workload::Reclaiming;

#[derive(Clone, Debug)]
pub struct Config {
    pub host: HostId,
    pub name: String,
    /// The key of this host's MACs.
    pub secret: HostSecret,
    /// The generation of the CA that issued the host's credentials.
    pub generation: u32,
    /// A random number that differs for each start of the agent.
    pub incarnation: u64,
    /// Differs for each boot of the host.
    pub boot_id: String,
    pub capabilities: Capabilities,
    pub policy: Policy,
    /// How many jobs the journal keeps at least. The master's audit counts on
    /// [`JournalPage::REMEMBERED`], so only a simulator lowers it.
    pub remembered_jobs: usize,
    /// The size of a spool's segments.
    pub spool_segment_bytes: u64,
    /// The system needs a user's password to act as that user, whatever the policy says. Windows does.
    pub logon_needs_password: bool,
    /// The agent can replace its own program. On Windows it cannot.
    pub can_upgrade: bool,
    /// This program is on trial for an upgrade, and must show that it can hold a link.
    pub is_on_trial: bool,
    /// How many units of each named resource the host offers to workloads.
    pub named_resources: BTreeMap<String, u32>,
    pub reclaiming: Reclaiming,
    /// The agent serves DNS, and so needs every endpoint.
    pub watches_names: bool,
}

impl Config {
    /// A Unix host with every capability and no policy.
    pub fn new(host: HostId, name: String, secret: HostSecret) -> Self {
        Self {
            host,
            name,
            secret,
            generation: 0,
            incarnation: 0,
            boot_id: String::new(),
            capabilities: Capabilities::all(),
            policy: Policy::default(),
            remembered_jobs: JournalPage::REMEMBERED,
            spool_segment_bytes: 1 << 20,
            logon_needs_password: false,
            can_upgrade: true,
            is_on_trial: false,
            named_resources: BTreeMap::new(),
            reclaiming: Reclaiming::default(),
            watches_names: false,
        }
    }
}

/// The host's public-key operations. They do no I/O, but they are slow, so a simulator fakes them.
pub trait Keys {
    /// Verifies that a master of this fleet signed the grant. The error says why not, for an alarm.
    fn open_grant(&self, signed: &[u8]) -> Result<Grant, String>;

    /// Decrypts `body` with the key in `seal`, if that was sealed to this host and for `binding`.
    fn unseal(&self, seal: &[u8], binding: &[u8], body: &[u8]) -> Option<Vec<u8>>;

    /// Signs an encoded [`covey_wire::JournalPage`] with the host's key.
    fn sign_journal_page(&self, page: &[u8]) -> Vec<u8>;
}
