//! Answers one DNS query from the table of endpoints.

use std::collections::BTreeSet;
use std::net::IpAddr;

use simple_dns::rdata::{OPT, RData, SRV};
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

use super::table::NameTable;

const DOMAIN: &str = "covey";
/// No answer may be cached, since an instance gets TERM soon after it has left the endpoints.
const TTL: u32 = 0;
/// An answer names at most this many instances, chosen at random.
const MAX_INSTANCES: usize = 256;
const PLAIN_UDP_BYTES: usize = 512;
/// This much passes any network whole.
const MAX_UDP_BYTES: u16 = 1232;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

/// `None` for a message that is no query.
pub(super) fn answer(
    table: &NameTable,
    message: &[u8],
    transport: Transport,
    random: &mut fastrand::Rng,
) -> Option<Vec<u8>> {
    let query = Packet::parse(message).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
    let mut reply = Packet::new_reply(query.id());
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    *reply.opt_mut() = query.opt().map(|_| OPT {
        opt_codes: Vec::new(),
        udp_packet_size: MAX_UDP_BYTES,
        version: 0,
    });
    *reply.rcode_mut() = match &query.questions[..] {
        _ if query.opcode() != OPCODE::StandardQuery => RCODE::NotImplemented,
        [question] => {
            reply.questions.push(question.clone());
            look_up(table, question, &mut reply, random)
        }
        _ => RCODE::FormatError,
    };
    let asked_bytes = query.opt().map_or(0, |opt| opt.udp_packet_size.min(MAX_UDP_BYTES));
    let most_bytes = if transport == Transport::Tcp {
        u16::MAX.into()
    } else {
        PLAIN_UDP_BYTES.max(asked_bytes.into())
    };
    loop {
        let bytes = reply.build_bytes_vec_compressed().ok()?;
        if bytes.len() <= most_bytes || reply.answers.is_empty() {
            return Some(bytes);
        }
        // The addresses of an SRV answer's targets are only a help. Without all its answers, a client asks again by TCP.
        if std::mem::take(&mut reply.additional_records).is_empty() {
            reply.answers.truncate(reply.answers.len() / 2);
            reply.set_flags(PacketFlag::TRUNCATION);
        }
    }
}

fn look_up<'a>(
    table: &NameTable,
    question: &Question<'a>,
    reply: &mut Packet<'a>,
    random: &mut fastrand::Rng,
) -> RCODE {
    let labels = Vec::from_iter(
        question.qname.get_labels().iter().map(|label| label.to_string().to_ascii_lowercase()),
    );
    let labels = Vec::from_iter(labels.iter().map(String::as_str));
    let (Some((&DOMAIN, inside)), QCLASS::CLASS(CLASS::IN) | QCLASS::ANY) =
        (labels.split_last(), question.qclass)
    else {
        return RCODE::Refused;
    };
    if !table.is_known() {
        return RCODE::ServerFailure;
    }
    reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER);
    let is_asked =
        |kind: TYPE| matches!(question.qtype, QTYPE::ANY) || question.qtype == QTYPE::TYPE(kind);
    let (ips, exists) = match *inside {
        [] => (BTreeSet::new(), true),
        ["_tcp", workload] => (BTreeSet::new(), table.endpoints(workload).next().is_some()),
        [workload] => {
            let ips = BTreeSet::from_iter(table.endpoints(workload).map(|(_, (ip, _))| *ip));
            (ips.clone(), !ips.is_empty())
        }
        [index, workload] => {
            let endpoint = index.parse().ok().and_then(|index| table.endpoint(workload, index));
            (endpoint.map(|(ip, _)| *ip).into_iter().collect(), endpoint.is_some())
        }
        [port, "_tcp", workload] if let Some(port) = port.strip_prefix('_') => {
            let targets = table
                .endpoints(workload)
                .filter_map(|(index, (ip, ports))| Some((index, *ip, *ports.get(port)?)));
            let targets = sample(targets, random);
            for &(index, ip, port) in targets.iter().filter(|_| is_asked(TYPE::SRV)) {
                let target =
                    Name::new_unchecked(&format!("{index}.{workload}.{DOMAIN}")).into_owned();
                reply.additional_records.push(address_record(target.clone(), ip));
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TTL,
                    RData::SRV(SRV { priority: 0, weight: 1, port, target }),
                ));
            }
            (BTreeSet::new(), !targets.is_empty())
        }
        _ => (BTreeSet::new(), false),
    };
    let asked =
        ips.into_iter().filter(|ip| is_asked(if ip.is_ipv4() { TYPE::A } else { TYPE::AAAA }));
    reply.answers.extend(
        sample(asked, random).into_iter().map(|ip| address_record(question.qname.clone(), ip)),
    );
    if exists { RCODE::NoError } else { RCODE::NameError }
}

/// Many clients use only the first record, so the order differs each time.
fn sample<T>(all: impl Iterator<Item = T>, random: &mut fastrand::Rng) -> Vec<T> {
    let mut chosen = random.choose_multiple(all, MAX_INSTANCES);
    random.shuffle(&mut chosen);
    chosen
}

fn address_record(name: Name, ip: IpAddr) -> ResourceRecord {
    let data = match ip {
        IpAddr::V4(ip) => RData::A(ip.into()),
        IpAddr::V6(ip) => RData::AAAA(ip.into()),
    };
    ResourceRecord::new(name, CLASS::IN, TTL, data)
}

#[cfg(test)]
mod tests {
    use covey_types::JobId;
    use covey_wire::{Generation, NameChange, NameChanges};

    use super::*;

    fn page(number: u64, has_more: bool, indices: std::ops::Range<u32>) -> NameChanges {
        let change = |index| NameChange {
            workload: "web".into(),
            index,
            instance: JobId(index.into()),
            endpoint: Some((format!("fd00::{index}"), [("http".into(), 80)].into())),
        };
        NameChanges {
            generation: Generation { number, ..Generation::default() },
            starts_afresh: indices.start == 0,
            has_more,
            changes: indices.map(change).collect(),
        }
    }

    fn ask(
        table: &NameTable,
        name: &str,
        kind: TYPE,
        transport: Transport,
    ) -> (RCODE, usize, bool) {
        let mut query = Packet::new_query(1);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        let bytes = answer(
            table,
            &query.build_bytes_vec().unwrap(),
            transport,
            &mut fastrand::Rng::with_seed(1),
        )
        .unwrap();
        let reply = Packet::parse(&bytes).unwrap();
        (reply.rcode(), reply.answers.len(), reply.has_flags(PacketFlag::TRUNCATION))
    }

    #[test]
    fn a_table_answers_only_once_it_is_whole_and_a_long_answer_needs_tcp() {
        let mut table = NameTable::default();
        table.apply(page(2, true, 0..20));
        assert_eq!(ask(&table, "web.covey", TYPE::AAAA, Transport::Tcp).0, RCODE::ServerFailure);
        table.apply(page(3, false, 20..40));
        table.apply(page(1, false, 0..1));
        assert_eq!(
            ask(&table, "_http._tcp.WEB.covey", TYPE::SRV, Transport::Tcp),
            (RCODE::NoError, 40, false)
        );
        assert_eq!(
            ask(&table, "web.covey", TYPE::AAAA, Transport::Udp),
            (RCODE::NoError, 10, true)
        );
        assert_eq!(ask(&table, "3.web.covey", TYPE::A, Transport::Udp), (RCODE::NoError, 0, false));
        let codes = ["40.web.covey", "example.com"]
            .map(|name| ask(&table, name, TYPE::A, Transport::Udp).0);
        assert_eq!(codes, [RCODE::NameError, RCODE::Refused]);
    }
}
