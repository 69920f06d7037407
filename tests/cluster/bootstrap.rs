//! `covey bootstrap` and `covey service`, on machines that run a real sshd.

use std::fs;

use crate::support::*;

/// `web1` and `web2` run an sshd, and `web3` does not.
fn start() -> Option<(Network, [Machine; 2])> {
    let network = Network::start(&["master", "web1", "web2", "web3"].map(|name| (name, &[1][..])))?;
    network.prepare_ssh()?;
    let [one, two] =
        ["web1", "web2"].map(|name| Machine::on(&network, name, &format!("{SSHD}; exec $sshd")));
    let machines = [one?, two?];
    for it in machines.iter() {
        it.first.wait_until_it_says("Server listening");
    }
    Some((network, machines))
}

fn bootstrap(network: &Network, flags: &[&str]) -> Ended {
    network.run(&[&["bootstrap", "-F", "ssh", "--json"], flags].concat())
}

#[test]
fn hosts_are_brought_in_over_ssh_and_a_second_run_changes_nothing() {
    let Some((network, [web1, web2])) = start() else { return };
    let left = |machine: &Machine| {
        machine
            .run("ls -A /etc/covey /usr/local/bin | grep -E 'covey$|^.covey|toml' || :")
            .exits(0)
            .stdout
    };
    let dry_run = bootstrap(&network, &["-w", "web[1-3]", "--dry-run"]).exits(1);
    assert_eq!(dry_run.statuses(), "web1 ok, web2 ok, web3 unreachable");
    assert_says(&dry_run.error_of("web3"), "Connection refused");
    assert_eq!(left(&web1), "");

    let policy = "deny = ['secret'] # it's $(touch /ran)\n";
    fs::write(network.folder.path().join("policy"), policy).unwrap();
    let flags = ["-w", "web1", "-l", "deploy", "--label", "role=web", "--policy", "policy"];
    let flags = [&flags[..], &["--", "--workdir", "/srv/it's $(touch /ran)"]].concat();
    let first = bootstrap(&network, &flags).exits(0);
    assert_says(&first.stdout, "nothing restarts it");
    let ran =
        network.run(&["exec", "-w", "@role:web", "id -un; pwd; env | grep -c TOKEN; ls /ran"]);
    assert_eq!(ran.exits(1).stdout, "web1: root\nweb1: /srv/it's $(touch /ran)\nweb1: 0\n");
    assert_eq!(network.run(&["exec", "-a", "--json", "echo secret"]).statuses(), "web1 denied");
    assert_eq!(left(&web1), "agent.toml\npolicy.toml\ncovey\n");
    web1.run("test ! -e /ran; ! grep -r covey1_ /etc/covey /var/lib/covey").exits(0);
    let again = bootstrap(&network, &["-w", "WEB1"]).exits(0);
    assert_eq!([&first, &again].map(|it| it.json()[0]["changed"].clone()), [true, false]);

    // A host that is already online is `ok` only once it has the policy and labels that were given.
    fs::write(network.folder.path().join("policy"), "deny = ['stricter']").unwrap();
    bootstrap(&network, &["-w", "web1", "--policy", "policy", "--label", "tier=1"]).exits(0);
    let denied = network.run(&["exec", "-w", "@tier:1", "--json", "echo stricter"]);
    assert_eq!(denied.statuses(), "web1 denied");

    // A host that is given by its IP goes by its own name.
    let flags = ["-w", &network.address("web2", 1), "-l", "plain"];
    assert_says(&bootstrap(&network, &flags).exits(1).stdout, "or give --no-root");
    bootstrap(&network, &[&flags[..], &["--no-root"]].concat()).exits(0);
    assert_eq!(network.run(&["exec", "-w", "web2", "id -un"]).exits(0).stdout, "web2: plain\n");
    assert_eq!(left(&web2), "");

    // Installing again keeps the host and its settings, and a task goes on throughout.
    let wait = "until [ -e /go ]; do touch /began; sleep 0.05; done; echo done";
    let task = Process::spawn(&mut network.command("master", &["exec", "-w", "web1", wait]));
    web1.run("until [ -e /began ]; do sleep 0.05; done; covey service remove").exits(0);
    wait_for("web1 to go", || network.run(&["hosts"]).stdout.contains("offline").then_some(()));
    let installed = web1.run("covey service install --limit-rate 1GB/s; touch /go").exits(0);
    assert_says(&installed.stderr, "already enrolled as web1");
    assert_eq!(task.wait().exits(0).stdout, "web1: done\n");
    assert_says(&web1.run("cat /etc/covey/agent.toml").stdout, "/srv/it's");
    assert_says(
        &web1.run("covey service install --limit-rate fast").exits(2).stderr,
        "--limit-rate",
    );

    // Another fleet's bootstrap leaves it as it is.
    let stranger = format!("covey1_{}", "A".repeat(64));
    let moved = web1.run(&format!("covey service install --join 10.1.0.4 --token {stranger}"));
    assert_says(&moved.exits(2).stderr, "this host is web1 in another fleet");
    web1.run("! grep 10.1.0.4 /etc/covey/agent.toml").exits(0);
    network.run(&["ping", "-a"]).exits(0);
}

#[test]
fn a_host_that_cannot_be_brought_in_is_told_why_and_gets_no_agent() {
    let Some((network, [web1, _])) = start() else { return };
    for (flags, cause) in [
        (&["-w", "web*"][..], "give names or IPs"),
        (&["-w", "web1", "-x", "web9"], "web9, which was not chosen"),
        (&["-w", "web1", "-u", "0"], "it cannot be 0"),
        (&["-w", "web1", "--binary", "ssh"], "not a program for Unix"),
        (&["-w", "web1", "--policy", "ssh"], "cannot use the policy"),
        (&["-w", "web1", "-o", "Colour=red"], "Bad configuration option"),
        (&["-w", "web1", "--", "--colour"], "--colour"),
        (&["-w", "web1", "--", "--name", "a"], "gives each agent its --name"),
    ] {
        bootstrap(&network, flags).refuses(cause);
    }
    let mut head = fs::read("/bin/true").unwrap()[..64].to_vec();
    fs::write(network.folder.path().join("cut"), &head).unwrap();
    head[18] = 243;
    fs::write(network.folder.path().join("risc"), head).unwrap();
    for (flags, status, cause) in [
        (["-o", "UserKnownHostsFile=none"], "unreachable", "Host key verification failed"),
        (["-l", "stranger"], "unreachable", "Permission denied"),
        (["--binary", "risc"], "failed", "it is Linux on"),
        (["--binary", "cut"], "failed", "a covey that runs there"),
        (["--join", "10.1.0.4:7440"], "failed", "10.1.0.4:7440"),
    ] {
        let ended = bootstrap(&network, &[&["-w", "web1"], &flags[..]].concat()).exits(1);
        assert_eq!(ended.statuses(), format!("web1 {status}"));
        assert_says(&ended.error_of("web1"), cause);
    }
    web1.run("test ! -e /etc/covey; ! ls -A /usr/local/bin | grep covey").exits(0);

    web1.run("mkdir /etc/covey; echo '# mine' >/etc/covey/policy.toml").exits(0);
    fs::write(network.folder.path().join("policy"), "auth = 'fleet'").unwrap();
    bootstrap(&network, &["-w", "web1", "--join", "10.1.0.4:7440", "--policy", "policy"]).exits(1);
    assert_eq!(web1.run("cat /etc/covey/*").stdout, "# mine\n");
}
