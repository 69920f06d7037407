//! Works out the addresses at which others can reach this master.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use covey_hosts::{InvalidAddress, with_port};
use covey_link::MasterContact;

const MAX_IPS: usize = 8;

/// `given` is `--advertise`. A port in it is the one for agents.
pub(crate) fn advertise(
    given: Option<&str>,
    agents: SocketAddr,
    api: SocketAddr,
) -> Result<MasterContact, InvalidAddress> {
    let join = match given {
        Some(address) => with_port(address, agents.port())?,
        None => SocketAddr::new(reachable_ips(agents)[0], agents.port()).to_string(),
    };
    let mut names = Vec::new();
    if given.is_some()
        && let Some((host, _port)) = join.rsplit_once(':')
    {
        names.push(host.trim_matches(['[', ']']).to_owned());
    }
    names.extend(reachable_ips(api).iter().map(IpAddr::to_string));
    names.dedup();
    let api = names.iter().map(|name| with_port(name, api.port())).collect::<Result<_, _>>()?;
    names.extend([covey_base::host_name(), "localhost".into()]);
    Ok(MasterContact { join, api, names })
}

fn reachable_ips(listening: SocketAddr) -> Vec<IpAddr> {
    if !listening.ip().is_unspecified() {
        return vec![listening.ip()];
    }
    let is_served = |ip: &IpAddr| listening.is_ipv6() || ip.is_ipv4();
    let local = covey_base::local_ips().into_iter().filter(is_served).take(MAX_IPS);
    local.chain([Ipv4Addr::LOCALHOST.into()]).collect()
}
