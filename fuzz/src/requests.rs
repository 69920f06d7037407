//! The API's bodies, and the small languages inside them.

use covey_access::Policy;
use covey_access::danger::{CommandText, RuleSet};
use covey_api::*;
use covey_chunking::{Filter, FilterRules};
use covey_hosts::{Host, Inventory, Selection};
use covey_report::{Event, Tagged};
use covey_spec::{
    Endpoint, JobAction, PathTemplate, PathVariables, Program, Runner, StoredRequest, clean_script,
};
use covey_tree::topology::Topology;
use covey_types::{HostId, JobId, Key, Timestamp};
use covey_wire::{FromEndpoint, ToEndpoint};
use serde::de::DeserializeOwned;

fn json<T: DeserializeOwned>(bytes: &[u8], then: impl FnOnce(T)) -> bool {
    serde_json::from_slice(bytes).map(then).is_ok()
}

pub fn api(bytes: &[u8]) -> bool {
    let taken = [
        json(bytes, job_request),
        json(bytes, |it: HostSearch| it.selection.iter().for_each(select)),
        json(bytes, |it: EventsRequest| _ = it.seen()),
        json(bytes, |it: GrantRequest| _ = it.right.map(|right| right.check())),
        json(bytes, |it: Rules| _ = RuleSet::new(&it.dangerous)),
        json(bytes, |it: AuditRecord| _ = AuditHead::default().verify_next(&it)),
        json(bytes, |it: Tagged| {
            if let Event::Output(output) = it.event {
                _ = output.decode()
            }
        }),
        json(bytes, drop::<FromEndpoint>) | json(bytes, drop::<ToEndpoint>),
        json(bytes, |it: SyncRequest| job_request(it.job)),
        json(bytes, |it: DeployRequest| _ = covey_workload::parse_file(&it.file, &it.params)),
        json(bytes, drop::<QuotaRequest>)
            | json(bytes, drop::<SecretRequest>)
            | json(bytes, drop::<DrainRequest>),
        json(bytes, drop::<ScheduleRequest>),
        json(bytes, drop::<SealBatch>) | json(bytes, drop::<Recipients>),
        json(bytes, drop::<TokenRequest>)
            | json(bytes, drop::<BearerRequest>)
            | json(bytes, drop::<NewUser>),
        json(bytes, drop::<LabelRequest>)
            | json(bytes, drop::<Group>)
            | json(bytes, drop::<RevokeRequest>),
        json(bytes, drop::<TopologyRequest>)
            | json(bytes, drop::<RetireRequest>)
            | json(bytes, drop::<JournalCheckRequest>),
    ];
    taken.contains(&true)
}

fn job_request(mut request: JobRequest) {
    _ = (request.check(), request.pace(), request.timeouts(), request.take_secrets());
    _ = (request.describe(), request.audit_notes(&[]));
    let endpoint = Endpoint { key: Key::new([0; 32]), host: None, user: None };
    match &request.action {
        JobAction::Exec(exec) => _ = exec.to_exec(None, 1),
        JobAction::Shell(shell) => _ = shell.to_exec(endpoint.key),
        JobAction::Push(push) => _ = push.to_push(endpoint),
        JobAction::Pull(pull) => _ = pull.to_pull(endpoint),
        JobAction::Ping(_) | JobAction::Flow(_) | JobAction::Upgrade(_) => {}
    }
    let json = request.to_json();
    assert!(["password", "secrets"].iter().all(|field| json.get(field).is_none()));
    assert_eq!(StoredRequest::from(&request).to_json(), json);
    select(&request.selection);
}

pub(crate) fn api_seeds() -> Vec<Vec<u8>> {
    [
        r#"{"kind":"exec","hosts":"web[1-3]","where":["cpus>1"],"command":"a","batch":[1,"10%"],"pause":"5s","max_errors":"1%","password":"a","secrets":{"A":"b"}}"#,
        r#"{"kind":"push","all":true,"pick":1,"source":"a:b","dest":"c","mode":"644","owner":"a:b","filter":{"match":["a.*"],"exclude":["*.b"]}}"#,
        r#"{"name":"a","then":"b","job":{"kind":"push","all":true,"source":"artifact://a:b","dest":"c"}}"#,
        r#"{"file":"name = '{a}'","params":{"a":"b"}}"#,
        r#"{"after":1,"seen":"web1:12:0,web2:7:3"}"#,
        r#"{"right":{"hosts":"web*","as":["a"],"can":["exec"]},"max_rate":1}"#,
        r#"{"approve_above":1,"dangerous":[{"name":"a","pattern":"(?i)b+","action":"warn"}]}"#,
        r#"{"number":1,"time":"a","actor":"b","action":"c","detail":"d","hash":"e"}"#,
        r#"{"event":"output","host":"a","stream":"stderr","base64":"6Q==","offset":2}"#,
        r#"{"event":"collected","host":1,"outcome":{"status":"ok"}}"#,
        r#"{"body":"6Q==","seals":[{"host":1,"seal":"6Q=="}]}"#,
    ]
    .map(Vec::from)
    .into()
}

/// Host sets and files, patterns, paths, topologies, policies, scripts, commands, tokens and addresses.
pub fn texts(bytes: &[u8]) -> bool {
    _ = (Runner::recognise("a", bytes), clean_script(bytes));
    let Ok(text) = str::from_utf8(bytes) else { return false };
    select(&Selection::of(text));
    select(&Selection { all: true, filters: vec![text.into()], ..Selection::default() });
    let with = PathVariables {
        host: "a",
        ip: "::1",
        zone: "z",
        job: JobId(1),
        created: Timestamp::default(),
        utc_offset_seconds: 0,
    };
    _ = text.parse::<PathTemplate>().and_then(|path| path.expand(with));
    _ = text.parse::<Topology>().map(|it| it.position_of("web1", &[[10, 0, 0, 1].into()]));
    _ = (
        text.parse::<Policy>(),
        text.parse::<covey_pki::JoinToken>(),
        covey_hosts::with_port(text, 1),
    );
    _ = (covey_hosts::parse_host_file(text, None), covey_hosts::parse_host_file(text, Some("web")));
    _ = covey_args::parse_exclude_file(text)
        .map(|exclude| Filter::new(&FilterRules { exclude, ..FilterRules::default() }));
    RuleSet::default().check(&CommandText::of(&Program::Shell(text.into()), b""));
    true
}

pub(crate) fn text_seeds() -> Vec<Vec<u8>> {
    [
        "web[01-20/2,5]!db*&@web^10.0.0.0/8,@role:a,@zone:root",
        "cpus>=2",
        "a/{host}/{{{date:%Y-%m}/{random}",
        "[zone.a]\nrelays = 'r[1-2]'\ncidrs = ['10.0.0.0/8']\nrate = '1MB/s'\nweights = { r1 = 3 }\n[zone.b]\nparent = 'a'\nrelays = 'b'\ndial = 'down'",
        "auth = 'ldap'\ndeny = ['^a']\n[ldap]\nurl = 'ldaps://a:1'\nbind_dn = 'uid={user}'",
        "#!/usr/bin/env -S sh -e\r\nsudo env A=1 sh -c \"echo $(ls `pwd`) >a\" | cat <<END\n'b'\nEND\n",
        "[::1]:7440",
        "[web]\nweb[01:20] ansible_user=a\nb@c:22\n[all:children]\nweb\n[web:vars]\nansible_port=2\n",
        "# a\n- /a/**/[[:alpha:]]?\n+ b/***\n",
    ]
    .map(Vec::from)
    .into()
}

fn select(selection: &Selection) {
    let mut inventory = Inventory::default();
    let labels = [("role".into(), "a".into())].into();
    let facts = [("cpus".into(), "2".into())].into();
    inventory.insert(
        HostId(1),
        Host {
            name: "web1".into(),
            ips: vec![[10, 0, 0, 1].into()],
            zone: "root".into(),
            labels,
            facts,
        },
    );
    inventory.groups.insert("web".into(), "web*".into());
    if let Ok(hosts) = inventory.select(selection, &|_, _| Ok(Default::default()), 0) {
        assert_eq!(hosts, [HostId(1)]);
    }
}
