//! Keeps this master's certificates and files in step with the state.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use covey_base::unix_ms;

use super::peers::{Request, ask};
use super::recovery::Contact;
use super::{Master, Office};
use crate::fleet::Fleet;
use crate::store::CLUSTER_META;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const STARTING_EVERY: Duration = Duration::from_millis(10);
const NOTE_CONTACT_EVERY: Duration = Duration::from_secs(1);
const RESET_TIMEOUT: Duration = Duration::from_secs(5);

impl Master {
    /// It fails only at the start, when an operator is looking.
    pub(super) async fn keep_house(&self) -> anyhow::Result<Infallible> {
        let has_profile = self.member.lock().expect("no holder panics").has_profile;
        if has_profile && !self.certifier.profile_path().exists() {
            self.replace_admin().await?;
        }
        let (mut is_serving, mut noted, mut last_error) = (false, None::<Instant>, String::new());
        loop {
            match self.certifier.tend(&self.replica.state(), &self.router) {
                Ok(true) if let Some(reign) = self.reign() => {
                    _ = reign.mailbox.tell(|fleet| fleet.reappoint_relays()).await
                }
                Ok(_) => {}
                Err(error) if !is_serving => return Err(error),
                Err(error) if error.to_string() == last_error => {}
                Err(error) => {
                    tracing::error!(
                        "cannot bring this master's certificates and files up to date: {error:#}"
                    );
                    last_error = error.to_string();
                }
            }
            if !is_serving
                && self.certifier.has_written_files()
                && !matches!(*self.office.borrow(), Office::Vacant)
            {
                let mut member = self.member.lock().expect("no holder panics");
                (!std::mem::replace(&mut member.has_profile, true))
                    .then(|| member.save())
                    .transpose()?;
                let (name, contact) = (&self.name, &self.contact);
                tracing::info!(
                    "master {name}: agents join at {}, the API is at https://{}",
                    contact.join,
                    contact.api[0]
                );
                is_serving = true;
            }
            let heard = *self.heard.borrow();
            if let Some((at, committed)) =
                heard.filter(|it| noted.is_none_or(|last| it.0 >= last + NOTE_CONTACT_EVERY))
            {
                let contact =
                    Contact { at_ms: unix_ms() - at.elapsed().as_millis() as u64, committed };
                let data = self.config.data.clone();
                // Elections are watched on this task too, and must go on while the disk hangs.
                tokio::task::spawn_blocking(move || contact.save(&data)).await?;
                noted = Some(at);
            }
            tokio::time::sleep(if is_serving { LOOK_EVERY } else { STARTING_EVERY }).await;
        }
    }

    /// Whoever holds a master's disk can always get back in, by deleting `admin.toml`.
    async fn replace_admin(&self) -> anyhow::Result<()> {
        let state = self.replica.state();
        let key = || anyhow::Ok(state.get(CLUSTER_META, ())?.map(|it| it.admin_key));
        self.certifier.certify(&state, &self.router)?;
        let old = key()?;
        while key()? == old {
            let office = self.office.borrow().clone();
            let reset = async {
                match office {
                    Office::Leads(reign) => Ok(reign.mailbox.change(Fleet::reset_admin).await?),
                    Office::Follows(number, address) => {
                        ask(&mut self.peers.dial(number, &address).await?, &Request::ResetAdmin)
                            .await
                    }
                    Office::Vacant => anyhow::bail!("there is no leader"),
                }
            };
            let is_done = matches!(tokio::time::timeout(RESET_TIMEOUT, reset).await, Ok(Ok(())));
            let until = Instant::now() + if is_done { RESET_TIMEOUT } else { STARTING_EVERY };
            while key()? == old && Instant::now() < until {
                tokio::time::sleep(STARTING_EVERY).await;
            }
        }
        Ok(())
    }
}
