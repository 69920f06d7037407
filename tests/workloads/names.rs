//! How clients find instances.

use super::*;

#[test]
fn dns_follows_the_endpoints_and_answers_without_a_master() {
    let Some(_) = tool("dig") else { return };
    let mut fleet = Fleet::start(2);
    let server = fleet.address(1, 5353);
    fleet.offer(1, &["--dns", &server.to_string()]);
    let dig = |question: &str| {
        let mut dig = tool("dig").unwrap();
        dig.args([&format!("@{}", server.ip()), "-p", "5353", "+time=1"]).args(question.split(' '));
        let answer = String::from_utf8(dig.output().unwrap().stdout).unwrap();
        Vec::from_iter(std::collections::BTreeSet::from_iter(answer.lines())).join("\n")
    };
    let wait_for_answer = |question: &str, expected: &str| {
        wait_for(expected, || (dig(question) == expected).then_some(()));
    };
    fleet.deploy("web", "count = 2", &format!("{SLEEP}\nports = ['http']")).exits(0);
    let [one, two] = [1, 2].map(|host| fleet.address(host, 0).ip());
    wait_for_answer("+short web.covey", &format!("{one}\n{two}"));
    let first = fleet.covey("endpoints web --json").json().remove(0);
    let (ip, port) = (first["ip"].as_str().unwrap(), &first["ports"]["http"]);
    assert_eq!(dig("+short +tcp 0.WEB.covey"), ip);
    assert_says(&dig("+short _http._tcp.web.covey SRV"), &format!(" {port} 0.web.covey."));
    assert_says(&dig("web.covey AAAA"), "status: NOERROR");
    assert_says(&dig("other.covey"), "status: NXDOMAIN");
    assert_says(&dig("example.com"), "status: REFUSED");

    fleet.covey("workload scale web 1").exits(0);
    wait_for_answer("+short web.covey", ip);
    fleet.kill_master();
    assert_eq!(dig("+short web.covey"), ip);
    let stored = || fs::read(fleet.path("data1/names")).unwrap();
    let ports = || String::from_utf8_lossy(&stored()).matches("http").count();
    wait_for("the table to be stored", || (ports() == 1).then_some(()));
    fleet.stop_agent(1);
    let _agent = Process::spawn(fleet.agent(1).args(["--dns", &server.to_string()]));
    wait_for_answer("+short web.covey", ip);
}

#[test]
fn a_watcher_and_prometheus_see_the_healthy_instances() {
    let fleet = Fleet::start(1);
    fleet.deploy("web", "", &format!("{SLEEP}\nports = ['http']")).exits(0);
    let watcher = fleet.spawn(&["endpoints", "web", "--watch"]);
    let events = || {
        Vec::from_iter(
            watcher.stdout().lines().map(|it| it.split(" h1").next().unwrap().to_owned()),
        )
        .join(", ")
    };
    wait_for("the first line", || (events() == "up 0").then_some(()));
    fleet.covey("workload restart web --wait").exits(0);
    wait_for("the change", || (events() == "up 0, up 0, down 0").then_some(()));
    if has_curl() {
        let endpoint = fleet.covey("endpoints web --json").json().remove(0);
        let found = fleet.api("admin").json("/v1/discovery", &[]);
        let address = format!("{}:{}", endpoint["ip"].as_str().unwrap(), endpoint["ports"]["http"]);
        assert_eq!(found[0]["targets"][0], address);
        let (_, metrics) = fleet.api("admin").ask("/metrics", &[]);
        assert_says(&metrics, "covey_workload_instances_healthy{workload=\"web\"} 1");
    }
}
