//! What a relay that has been taken over, a copied host, a revoked one and a stranger cannot do.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use covey_base::frame;
use covey_link::Link;
use covey_pki::{Principal, testing};
use covey_report::{Outcome, OutputChunk, Stream};
use covey_types::cbor::encode;
use covey_types::{JobId, Key};
use covey_wire::{
    Down, GRANT_PURPOSE, Grant, Hello, InputChunk, InputEnd, InputRequest, InputSource,
    PayloadHello, TICKET_PURPOSE, Ticket, Up,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::support::hostile_relay::{HostileRelay, StolenIdentity, inside};
use crate::support::*;

fn start() -> (Fleet, HostileRelay) {
    let mut fleet = Fleet::start(3);
    let rogue = HostileRelay::replace_h1(&mut fleet);
    (fleet, rogue)
}

fn submit(fleet: &Fleet, hosts: &str, command: &str) -> (JobId, Process) {
    let exec = fleet.spawn(&["exec", "-w", hosts, "--json", command]);
    (exec.job_id().parse().unwrap(), exec)
}

#[track_caller]
fn wait_for_alarm(fleet: &Fleet, part: &str) {
    wait_for(part, || fleet.audited("security").contains(part).then_some(()));
}

#[test]
fn a_relay_cannot_alter_mint_misdeliver_or_replay_a_job() {
    let (mut fleet, rogue) = start();
    let (_, _altered) = submit(&fleet, "h2", "echo AAAA >>altered");
    let Down::Start { job, spec, grant, by_ms } = rogue.intercept() else { panic!() };
    let altered = Vec::from_iter(spec.iter().map(|&byte| if byte == b'A' { b'B' } else { byte }));
    rogue.tell_host(Down::Start { job, spec: altered.clone().into(), grant: grant.clone(), by_ms });
    wait_for_alarm(
        &fleet,
        "host h2: refused the grant: the job is not the one that its grant was signed for",
    );
    let minted =
        Grant::new(covey_base::wall_time(), 1, &altered, &[StolenIdentity::from(&fleet, 2).id]);
    let minted = rogue.own.identity.sign(GRANT_PURPOSE, &minted).into();
    rogue.tell_host(Down::Start {
        job: JobId(job.0 + 1),
        spec: altered.into(),
        grant: minted,
        by_ms,
    });
    wait_for_alarm(&fleet, "its signer is not a master");
    let other = testing::identity(&testing::authority(), Principal::Master(1));
    let foreign = other.sign(
        GRANT_PURPOSE,
        &Grant::new(covey_base::wall_time(), 1, &spec, &[StolenIdentity::from(&fleet, 2).id]),
    );
    rogue.tell_host(Down::Start {
        job: JobId(job.0 + 3),
        spec: spec.clone(),
        grant: foreign.into(),
        by_ms,
    });
    wait_for_alarm(&fleet, "its signer's certificate is not this fleet's");
    rogue.tell_host(Down::Start { job: JobId(job.0 + 2), spec, grant, by_ms });
    wait_for_alarm(&fleet, "it is for another job");

    fleet.run(&["job", "cancel", &job.to_string()]).exits(0);

    let (job, exec) = submit(&fleet, "h2", "echo ran >>runs");
    let start = rogue.intercept();
    rogue.tell_host(start.clone());
    exec.wait().exits(0);
    drop(rogue);
    fleet.restart_agent_alone(2);
    let rogue = HostileRelay::start(&fleet, 1, 2);
    let is_refused = || {
        rogue.tell_host(start.clone());
        let alarms = fleet.run(&["audit", "list", "--action", "security"]).exits(0).stdout;
        alarms
            .contains(&format!("job {job}: refused a job that this host has already run"))
            .then_some(())
    };
    wait_for("the replay's alarm", is_refused);
    assert_eq!(
        (names_in(&fleet.workdir(2)), fleet.written(2, "runs").lines().count()),
        (vec!["runs".into()], 1)
    );
}

#[test]
fn a_relay_cannot_forge_a_result_output_or_input_or_draw_a_host_to_itself() {
    let (fleet, rogue) = start();
    let [below, outside] = [2, 3].map(|host| StolenIdentity::from(&fleet, host));
    let (job, exec) = submit(&fleet, "h[2-3]", &format!("{HOLD}; exit 7"));
    let start = rogue.intercept();
    let lie = Up::Result { job, outcome: Outcome::ok().into() };
    let output = Up::Output {
        job,
        chunk: OutputChunk { stream: Stream::Stdout, offset: 0, bytes: "lie".into() },
    };
    for (victim, lie) in [&below, &outside].into_iter().flat_map(|it| [(it, &lie), (it, &output)]) {
        rogue.speak_for(victim, lie);
        rogue.speak_for(victim, &rogue.own.secret.authenticate_up(lie.clone()));
    }
    rogue.speak_for(&outside, &rogue.own.secret.authenticate_hello(rogue.own.id, Hello::default()));
    for name in ["h2", "h3"] {
        wait_for_alarm(&fleet, &format!("host h1: passed on a message without the MAC of {name}"));
    }
    rogue.tell_host(start);
    fleet.release();
    let ended = exec.wait().exits(1);
    assert_eq!(
        (ended.statuses(), ended.output("h2", "stdout")),
        ("h2 failed, h3 failed".into(), vec![])
    );

    fs::write(fleet.path("input"), "true input").unwrap();
    let mut client = fleet.client(&["exec", "-w", "h2", "--json", "cat"]);
    let exec = Process::spawn(client.stdin(fs::File::open(fleet.path("input")).unwrap()));
    let job = exec.job_id().parse().unwrap();
    rogue.tell_host(rogue.intercept());
    let true_input = rogue.intercept();
    let want = InputRequest { source: InputSource::Stdin, offset: 0 };
    let lie = Down::Input {
        job,
        chunk: InputChunk { request: want, bytes: "lie".into(), end: Some(InputEnd::Complete) },
    };
    for it in [rogue.own.secret.authenticate_down(&lie), lie] {
        rogue.tell_host(it);
    }
    rogue.tell_host(Down::Cancel { job, discard: true });
    wait_for_alarm(&fleet, "host h2: got a message without the master's MAC");
    rogue.tell_host(true_input);
    exec.wait_until_it_says("true input");
}

#[test]
fn a_relay_cannot_start_a_wave_early() {
    let (fleet, rogue) = start();
    let exec = fleet.spawn(&["exec", "-w", "h[1-2]", "--json", "--batch", "1", "touch early"]);
    rogue.tell_host(rogue.intercept());
    wait_for_alarm(&fleet, "host h2: refused the grant: the grant is for other hosts");
    assert_says(&fleet.run(&["job", "show", &exec.job_id()]).exits(0).stdout, "waiting");
    assert_eq!(names_in(&fleet.workdir(2)), [""; 0]);
}

#[test]
fn a_relay_cannot_read_a_secret_or_move_it_to_another_job() {
    let (fleet, rogue) = start();
    let submit = |value: &str| {
        fs::write(fleet.path("secret"), value).unwrap();
        let exec =
            fleet.spawn(&["exec", "-w", "h2", "--json", "--secret", "KEY=@secret", "echo ${#KEY}"]);
        let passing = [(); 3].map(|()| rogue.intercept());
        assert!(memchr::memmem::find(&encode(&passing), value.as_bytes()).is_none());
        (exec, passing)
    };
    let (first, [seal, body, start]) = submit("the first secret");
    let Down::Sealed { body: first_body, .. } = body.clone() else { panic!() };
    for it in [seal, body, start] {
        rogue.tell_host(it);
    }
    assert_eq!(first.wait().exits(0).output("h2", "stdout"), b"16\n");

    let (second, [seal, _, start]) = submit("the second");
    let swapped = Down::Sealed { job: second.job_id().parse().unwrap(), body: first_body };
    for it in [seal, swapped, start] {
        rogue.tell_host(it);
    }
    assert_eq!(second.wait().exits(1).statuses(), "h2 denied");
    wait_for_alarm(&fleet, "its secrets were not sealed for this job and host");
}

#[test]
fn a_relay_that_poses_as_the_master_is_shown_no_join_token() {
    let fleet = Fleet::start(1);
    let own = StolenIdentity::from(&fleet, 1).identity;
    let chain = own.credentials().certificate().to_owned()
        + &fs::read_to_string(fleet.path("master/ca.pem")).unwrap();
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).map(Result::unwrap).collect();
    let key = PrivateKeyDer::from_pem_slice(own.key().to_pem().as_bytes()).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(covey_pki::tls::crypto_provider());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = builder.with_single_cert(chain, key).unwrap();
    config.alpn_protocols = vec!["covey-enrol/1".into()];

    let listener = TcpListener::bind(fleet.address(1, 7444)).unwrap();
    let flags = ["--join", &fleet.address(1, 7444).to_string(), "--token", &fleet.token(&[])];
    let newcomer = Process::spawn(fleet.agent(2).args(flags));
    let ((mut socket, _), mut preamble, mut open) =
        (listener.accept().unwrap(), Vec::new(), Vec::new());
    frame::append(&mut preamble, &serde_json::json!({"t": "enrol"}));
    frame::append(&mut open, &serde_json::json!({"t": "open"}));
    socket.read_exact(&mut preamble).and_then(|()| socket.write_all(&open)).unwrap();
    let mut tls =
        rustls::StreamOwned::new(rustls::ServerConnection::new(config.into()).unwrap(), socket);
    assert_says(&tls.read(&mut [0]).unwrap_err().to_string(), "BadCertificate");
    newcomer.wait_until_it_says("another member of the fleet answers there");
}

#[test]
fn an_agent_gets_no_piece_of_a_job_that_it_is_not_in() {
    let fleet = Fleet::start(2);
    let thief = StolenIdentity::from(&fleet, 2).identity;
    let bytes = fleet.write_source(8 * MIB);
    let ask = |hello: PayloadHello| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let address = fleet.address(1, 7442).to_string();
            let node = StolenIdentity::from(&fleet, 1).id.0;
            let mut link = Link::dial_host(&thief, &address, None, node).await.unwrap();
            frame::write(&mut link.stream, &hello).await.unwrap();
            assert!(frame::read_bytes(&mut link.stream, &mut [0]).await.is_err(), "{hello:?}");
        });
    };
    let hold = |args: [&str; 3]| {
        fleet.gate(1).allow(MIB);
        let transfer = fleet.spawn(&[&args[..], &["-w", "h1", "--json"]].concat());
        fleet.gate(1).wait_until_shut();
        (transfer.job_id().parse().unwrap(), transfer)
    };
    let (job, push) = hold(["push", "source", "copy"]);
    let ticket = Ticket::new(covey_base::wall_time(), job, Key::new(thief.key().public().0));
    ask(PayloadHello::Download { job, ticket: thief.sign(TICKET_PURPOSE, &ticket).into() });
    ask(PayloadHello::Upload { job, ticket: None });
    fleet.open_gates();
    push.wait().exits(0);
    fleet.assert_holds(1, &bytes);

    let (job, pull) = hold(["pull", "copy", "got"]);
    ask(PayloadHello::Collect { job });
    fleet.open_gates();
    pull.wait().exits(0);
}

#[test]
fn a_revoked_host_that_has_a_ticket_loses_its_open_link_to_a_peer() {
    let mut fleet = Fleet::start(2);
    let stolen = StolenIdentity::from(&fleet, 2);
    let uploader = StolenIdentity::from(&fleet, 1).id.0;
    fleet.kill_agent(2);
    fleet.write_source(8 * MIB);
    fleet.gate(1).allow(MIB);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut control = stolen.connect(&fleet, 2).await;
        fleet.wait_until_online(2);
        let _push = fleet.push(&[]);
        let hello = loop {
            if let Down::Uploaders { job, ticket, .. } =
                inside(&frame::read(&mut control.stream, MIB).await.unwrap())
            {
                break PayloadHello::Download { job, ticket };
            }
        };
        let mut link =
            Link::dial_host(&stolen.identity, &fleet.address(1, 7442).to_string(), None, uploader)
                .await
                .unwrap();
        frame::write(&mut link.stream, &hello).await.unwrap();
        frame::read_encoded(&mut link.stream, MIB).await.unwrap();
        fleet.run(&["hosts", "revoke", "h2"]).exits(0);
        // Neither the push, which the gate holds, nor the link would end by itself.
        for link in [&mut link, &mut control] {
            let closed =
                async { while frame::read_encoded(&mut link.stream, MIB).await.is_ok() {} };
            tokio::time::timeout(Duration::from_secs(5), closed).await.unwrap();
        }
    });
}

#[test]
fn a_relay_cannot_replay_a_hosts_part_as_a_source() {
    let (fleet, rogue) = start();
    fs::create_dir_all(fleet.workdir(2)).unwrap();
    let push = fleet.spawn(&["push", "-w", "h3", "--json", "h2:missing", "copy"]);
    let serve = rogue.intercept();
    rogue.tell_host(serve.clone());
    push.wait().exits(1);
    let is_refused = || {
        rogue.tell_host(serve.clone());
        fleet.audited("security").contains("has already played its part").then_some(())
    };
    wait_for("the replay's alarm", is_refused);
}

#[test]
fn a_copy_of_a_host_is_refused_and_reported() {
    let fleet = Fleet::start(1);
    fs::create_dir(fleet.path("data2")).unwrap();
    let files = ["key.pem", "enrolment.toml", "journal"].map(|it| fleet.path("data1").join(it));
    assert!(Command::new("cp").args(files).arg(fleet.path("data2")).status().unwrap().success());
    let copy = Process::spawn(&mut fleet.agent(2));
    copy.wait_until_it_says("another machine holds this host's key");
    wait_for_alarm(&fleet, "host h1: a second machine holds this host's key");
    fleet.run(&["exec", "-a", "touch here"]).exits(0);
    assert_eq!([1, 2].map(|host| names_in(&fleet.workdir(host)).len()), [1, 0]);
}

#[test]
fn a_revoked_host_is_cut_off_at_once_and_its_name_is_free() {
    let mut fleet = Fleet::start(3);
    fleet.run(&["group", "set", "all", "h[1-3]"]).exits(0);
    fleet.run(&["hosts", "revoke", "h*"]).refuses("give --yes to revoke 3 hosts: h[1-3]");
    let (push, bytes) = fleet.push_and_hold(&[]);
    fleet.run(&["hosts", "revoke", "h3"]).exits(0);
    assert_eq!(fleet.run(&["ping", "-g", "all", "--json"]).exits(0).statuses(), "h1 ok, h2 ok");
    fleet.agent_process(3).wait_until_it_says("it has been revoked");
    fleet.open_gates();
    let ended = push.wait().exits(1);
    assert_eq!(
        (ended.statuses(), ended.error_of("h3")),
        ("h1 ok, h2 ok, h3 lost".into(), "h3 was revoked by admin".into())
    );
    fleet.assert_holds(2, &bytes);

    fleet.kill_master();
    fleet.start_master();
    fleet.restart_agent_alone(3);
    fleet.agent_process(3).wait_until_it_says("it has been revoked");
    fleet.run(&["ping", "-w", "h3"]).refuses("unknown host h3");
    let _new = Process::spawn(fleet.agent(4).args(["--name", "h3", "--token", &fleet.token(&[])]));
    fleet.wait_until_online(3);
    assert_says(&fleet.audited("enrol"), "host h3: as host 4");
}

#[test]
fn idle_connections_keep_no_one_out() {
    covey_base::raise_file_limit().unwrap();
    let mut fleet = Fleet::start(1);
    let ports = [fleet.join_address(), fleet.api_address()];
    let mut idle =
        Vec::from_iter(ports.iter().cycle().take(3000).map(|it| TcpStream::connect(it).unwrap()));
    // Each connection that is closed is opened again, so that pending connections are always at their limit.
    let is_closed =
        |it: &TcpStream| it.set_nonblocking(true).and_then(|()| it.peek(&mut [0])).is_ok();
    let is_done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_done.load(Relaxed) {
                for (socket, port) in
                    idle.iter_mut().zip(ports.iter().cycle()).filter(|it| is_closed(it.0))
                {
                    *socket = TcpStream::connect(port).unwrap();
                }
                std::thread::sleep(Duration::from_millis(200));
            }
        });
        // A client tries only once.
        let pings = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            fleet.restart_agent(1, &[]);
            for _ in 0..10 {
                _ = fleet.run(&["ping", "-a"]).exits(0);
            }
        }));
        is_done.store(true, Relaxed);
        pings.unwrap();
    });
}
