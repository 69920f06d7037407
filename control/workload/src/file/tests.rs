use covey_spec::Program;

use super::*;
use crate::differences;

const LEAST: &str = "name = 'web'\nhosts = 'h*'\n[task.server]\n";

fn parse(text: &str, params: &[(&str, &str)]) -> Result<WorkloadSpec, String> {
    let params = params.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let explain = |mistakes: Vec<Mistake>| {
        Vec::from_iter(mistakes.iter().map(|it| format!("{}: {}", it.line, it.message))).join("\n")
    };
    parse_file(text, &params).map(|it| it.spec).map_err(explain)
}

#[test]
fn every_mistake_is_named_with_its_line() {
    let text = "name = 'Web'\ncuont = 2\nhosts = 'h[1'\nwhere = [\n'arch']\n[task.a]\nmemory = 256\nports = [80]\nhealth = { tcp = 'db' }\n[update]\nbatch = 0";
    let found = parse(text, &[]).unwrap_err();
    let places = Vec::from_iter(
        found.lines().map(|line| line.splitn(3, ": ").take(2).collect::<Vec<_>>().join(" ")),
    );
    let expected = [
        "1 name",
        "2 cuont",
        "3 hosts",
        "5 where",
        "6 task.a",
        "7 task.a.memory",
        "8 task.a.ports",
        "9 task.a.health.tcp",
        "11 update.batch",
    ];
    assert_eq!(places, expected, "{found}");
    assert!(parse("name = 'a'\nname = 'b'", &[]).unwrap_err().starts_with("2: duplicate key"));
    assert_eq!(parse("", &[]).unwrap_err().lines().count(), 3);
}

#[test]
fn a_parameter_stays_text() {
    let text = format!(
        "count = '{{n}}'\n{LEAST}command = 'run {{v}} ${{v}} {{print}}'\nenv.NOTE = '{{note}}'\n[params]\nn = 2"
    );
    let spec = parse(&text, &[("v", "1.4"), ("note", "'\ncount = {n}")]).unwrap();
    let task = &spec.instance.tasks["server"];
    assert_eq!((spec.count, &*task.env["NOTE"]), (2, "'\ncount = {n}"));
    assert_eq!(task.program, Program::Shell("run 1.4 ${v} {print}".into()));
    assert!(parse(&text, &[("v", "1; reboot")]).unwrap_err().contains("not one plain word"));
    assert!(parse(&text, &[("typo", "1")]).unwrap_err().contains("has no {typo}"));
}

#[test]
fn only_what_differs_is_shown() {
    let old =
        parse(&format!("{LEAST}argv = ['sleep', 9]\nenv.A = 1\nmemory = '1GB'"), &[]).unwrap();
    let new = parse(
        &format!("count = 3\n{LEAST}argv = ['sleep', '9']\nports = ['http']\nmemory = '1001MB'"),
        &[],
    )
    .unwrap();
    let lines = Vec::from_iter(differences(Some(&old), &new).iter().map(ToString::to_string));
    assert_eq!(
        lines,
        [
            "~ count = 1 -> 3",
            "- task.server.env.A = \"1\"",
            "~ task.server.memory = 1 GB -> 1001000000",
            "+ task.server.ports.http = any"
        ]
    );
}

#[test]
fn line_ends_make_no_difference_and_common_slips_get_their_remedy() {
    let text = format!("{LEAST}command = '''\necho one\nexec sleep 1\n'''");
    assert_eq!(parse(&text.replace('\n', "\r\n"), &[]).unwrap(), parse(&text, &[]).unwrap());
    for (text, remedy) in [
        (format!("{LEAST}command = 'x'\nartifact = 'web:{{version}}'"), "give --param version="),
        (format!("{LEAST}command = ['sleep', '1']"), "use `argv`"),
        (format!("{LEAST}command = 'x'\nports = ['8080']"), "ports = { http = 8080 }"),
        (format!("{LEAST}command = 'x'\nvolumes = ['data:/data']"), "starts with /"),
        (format!("{LEAST}command = 'x'\nvolumes = ['/a:/b/../proc']"), "has no `..`"),
        (format!("{LEAST}command = 'x'\nvolumes = ['/a:/d', '/b:/d/']"), "two volumes are at /d"),
        (format!("{LEAST}command = 'x'\nisolation = 'none'\nroot = 'a:1'"), "needs the sandbox"),
        (format!("{LEAST}command = 'x'\nenv.A = 1\nsecrets = ['A']"), "also in `env`"),
        (format!("kind = 'batch'\n{LEAST}command = 'x'\nstop_within = '1h'"), "2m at most"),
        (format!("kind = 'reservation'\npriority = 'batch'\n{LEAST}"), "never preempted"),
        ("name = 'w'\nhosts = 'h*'\n[task]\ncommand = 'x'".into(), "like [task.server]"),
    ] {
        let error = parse(&text, &[]).unwrap_err();
        assert!(error.contains(remedy) && error.lines().count() == 1, "{error}");
    }
}
