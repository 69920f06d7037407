//! For benchmarks: an agent that runs only pings, and so is light enough for thousands to share a
//! process. It enrols, links, moves between relays and checks its grants as any agent does.

use anyhow::{Context, bail};
use covey_base::disk;
use covey_link::{Listener, PEER_PORT};
use covey_pki::Principal;
use covey_report::{Outcome, Status};
use covey_spec::Operation;
use covey_types::HostId;
use covey_types::cbor::encode;
use covey_wire::{Down, Up};
use tokio::time::{Instant, interval_at};

use crate::tasks::{FACTS_EVERY, check_grant};
use crate::uplink::{self, KeptPlace, UplinkEvent};
use crate::voice::Voice;
use crate::{Config, enrol, host};

pub async fn stand_in(config: Config) -> anyhow::Result<()> {
    disk::create_private_folder(&config.data)?;
    let listener = Listener::bind(config.listen, PEER_PORT)?;
    let (reach, ip) = (host::Reach::new(listener.address(), None)?, listener.address().ip());
    let enrolment = enrol::load_or_enrol(&config, &listener).await?;
    let (identity, contact) = (enrolment.identity.clone(), reach.contact(ip));
    let Principal::Host(id) = identity.principal() else { bail!("it is not a host") };
    let (mut facts, place) = (host::facts(&contact), KeptPlace::load(&config.data));
    // The facts are read only once, so this one would go stale.
    facts.remove("clock_ms");
    let mut voice = Voice::new(enrolment.secret, identity.credentials().generation);
    let mut events = uplink::start(listener, enrolment, None, place, None)?;
    let (mut uplink, mut chores) = (None, interval_at(Instant::now() + FACTS_EVERY, FACTS_EVERY));
    let described = || (contact.clone(), facts.clone());
    loop {
        let answer = tokio::select! {
            event = events.recv() => match event.context("its uplink has crashed")? {
                UplinkEvent::Connected(new) => Some(voice.hello(uplink.insert(new), described(), Vec::new())),
                UplinkEvent::Message(Down::Resync) => uplink.as_ref().map(|it| voice.hello(it, described(), Vec::new())),
                UplinkEvent::Message(Down::Challenge { nonce }) => {
                    voice.incarnation.nonce = Some(nonce);
                    uplink.as_ref().map(|it| voice.hello(it, described(), Vec::new()))
                }
                UplinkEvent::Message(Down::Start { job, spec, grant, .. }) => {
                    let outcome = match check_grant(&identity, (HostId(id), 0), job, &spec, &grant) {
                        Ok((checked, _)) if checked.operation == Operation::Ping => Outcome::ok(),
                        _ => Outcome::not_ok(Status::Denied, "a stand-in takes only a good ping"),
                    };
                    Some(Up::Result { job, outcome })
                }
                UplinkEvent::Renewed(renewal) => voice.renew(renewal),
                UplinkEvent::Message(_) | UplinkEvent::Forgery => None,
            },
            _ = chores.tick() => Some(Up::Facts { contact: contact.clone(), facts: facts.clone(), mac: Default::default() }),
        };
        answer.map(|it| {
            uplink.take_if(|uplink| {
                uplink.urgent.try_send(encode(&voice.secret.authenticate_up(it))).is_err()
            })
        });
    }
}
