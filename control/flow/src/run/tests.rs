use covey_report::Status;
use covey_spec::FlowRequest;

use super::*;
use crate::HostOutcome;

/// Hosts h1 to h3. A command's text says how it ends: `NAME[!HOSTS][/TRIES]` fails on those hosts, for that many
/// tries; `?` in place of `!` loses them, and `NAME^` passes only once. Its output is its name.
#[derive(Default)]
struct Fake {
    running: BTreeMap<JobId, (JobRequest, Vec<HostId>, bool)>,
    last_job: u64,
    tries: BTreeMap<String, u32>,
    is_mended: bool,
    held: BTreeSet<JobId>,
    revoked: Option<HostId>,
    trace: Vec<String>,
    log: Vec<LogEntry>,
    now: Now,
}

impl Fake {
    fn select(start: &StepStart) -> Vec<HostId> {
        let of = |set: &String| match set.strip_prefix("@step:").and_then(|it| it.split_once(':')) {
            Some((label, status)) => {
                Vec::from_iter(start.sets[&(label.into(), status.into())].clone())
            }
            None => set.matches(char::is_numeric).map(|it| HostId(it.parse().unwrap())).collect(),
        };
        start
            .only
            .clone()
            .unwrap_or_else(|| start.request.selection.hosts.iter().flat_map(of).collect())
    }

    fn end(&mut self, run: &mut Run, job: JobId) {
        let (request, hosts, is_cancelled) = self.running.remove(&job).unwrap();
        let command = request.as_exec().and_then(|exec| exec.command.clone()).unwrap_or_default();
        let (spec, tries) = command
            .split_once('/')
            .map_or((&*command, u32::MAX), |(spec, it)| (spec, it.parse().unwrap()));
        let (name, bad) = spec.split_once(['!', '?']).unwrap_or((spec, ""));
        let tried = *self.tries.entry(name.into()).and_modify(|it| *it += 1).or_insert(1);
        let bad = if name.ends_with('^') && tried > 1 { "123" } else { bad };
        let end = |host: &HostId| {
            let fails = bad.contains(&host.to_string()) && tried <= tries && !self.is_mended;
            let (status, code) = if is_cancelled {
                (Status::Cancelled, None)
            } else if !fails {
                (Status::Ok, Some(0))
            } else if spec.contains('?') {
                (Status::Lost, None)
            } else {
                (Status::Failed, Some(host.0 as i32))
            };
            HostOutcome {
                host: *host,
                status,
                code,
                is_started: true,
                stdout: Ok(format!("{name}\n").into()),
            }
        };
        let results = Vec::from_iter(hosts.iter().map(end));
        let cause = results.iter().any(|it| it.status != Status::Ok).then(|| "bad".into());
        run.handle_ended(self.now, job, run.output_watcher(job).summarize(results), cause);
    }

    fn sleep_until(&mut self, time: MonoTime) {
        self.now = self.now.plus_ms(time.ms_since(self.now.steady));
    }

    fn settle(&mut self, run: &mut Run) {
        run.advance(self.now, self);
        // Entries come back from the store, as they would after a restart.
        let stored = |entry| serde_json::from_value::<LogEntry>(serde_json::json!(entry)).unwrap();
        self.log.extend(std::iter::from_fn(|| run.poll_entry()).map(stored));
    }

    /// Jobs that run together end together, and `|` parts such rounds in the trace.
    fn finish(&mut self, run: &mut Run) -> String {
        self.settle(run);
        while run.outcome().is_none() {
            self.trace.push("|".into());
            match Vec::from_iter(self.running.keys().copied()) {
                jobs if !jobs.is_empty() => jobs.into_iter().for_each(|job| self.end(run, job)),
                _ if run.is_paused() => _ = run.handle_continue(self.now),
                _ => self.sleep_until(run.poll_timeout().unwrap()),
            }
            self.settle(run);
        }
        let FlowOutcome { flow, error } = run.outcome().unwrap();
        self.trace
            .push(error.as_ref().map_or(flow.to_string(), |error| format!("{flow}: {error}")));
        std::mem::take(&mut self.trace).join(" ")
    }
}

impl FlowContext for Fake {
    fn stop_deploy(&mut self, _awaited: &str) -> bool {
        true
    }

    fn start(&mut self, start: StepStart) -> StartResult {
        let hosts = Self::select(&start);
        if hosts.is_empty() {
            return StartResult::NoHosts;
        }
        let exec = start.request.as_exec().cloned().unwrap_or_default();
        let name =
            exec.command.iter().flat_map(|it| it.split(['!', '?', '^'])).next().unwrap_or("push");
        let lane = exec.env.get("each").map_or(String::new(), |it| format!("({it})"));
        self.trace.push(format!(
            "{name}{}{lane}",
            String::from_iter(hosts.iter().map(ToString::to_string))
        ));
        self.last_job += 1;
        let id = JobId(self.last_job);
        let count = hosts.len() as u32;
        self.running.insert(id, (start.request, hosts, false));
        StartResult::Job { id, hosts: count, note: None }
    }

    fn select_hosts(&mut self, start: StepStart) -> Result<ChosenHosts, String> {
        Ok(ChosenHosts {
            hosts: Self::select(&start)
                .into_iter()
                .map(|host| (host, format!("h{host}")))
                .collect(),
            note: None,
        })
    }

    fn cancel(&mut self, job: JobId, _: &str) {
        self.running.get_mut(&job).unwrap().2 = true;
    }

    fn hold(&mut self, job: JobId) {
        self.held.insert(job);
    }

    fn is_revoked(&self, host: HostId) -> bool {
        self.revoked == Some(host)
    }
}

/// `%` stands for `exec -w`.
fn flow(text: &str) -> Flow {
    let text = text.replace('%', "exec -w ");
    let request =
        JobRequest::new(FlowRequest { text: Some(text.clone()), ..FlowRequest::default() });
    let (flow, diagnostics) = Flow::check(&request);
    flow.unwrap_or_else(|| panic!("{}", diagnostics.render("", &text)))
}

fn new_run(text: &str) -> Run {
    Run::new(flow(text), Now::default())
}

#[test]
fn a_wait_ignores_a_jump_of_the_wall_clock_and_goes_on_under_a_new_leader() {
    const DAY_MS: u64 = 86_400_000;
    let text = "wait 10s; wait 10s";
    let mut fake = Fake::default();
    let mut run = new_run(text);
    fake.settle(&mut run);
    fake.now.wall = fake.now.wall.plus_ms(DAY_MS);
    fake.settle(&mut run);
    assert_eq!(run.poll_timeout(), Some(MonoTime::from_ms(10_000)));
    fake.sleep_until(MonoTime::from_ms(10_000));
    fake.settle(&mut run);

    // Three seconds into the second wait, a leader with another steady clock takes over.
    fake.now = Now { wall: fake.now.wall.plus_ms(3000), steady: MonoTime::from_ms(5) };
    let mut restored = Run::new(flow(text), fake.now);
    for entry in std::mem::take(&mut fake.log) {
        restored.replay(entry);
    }
    fake.settle(&mut restored);
    assert_eq!(restored.poll_timeout(), Some(MonoTime::from_ms(7005)));
}

#[test]
fn steps_run_in_the_order_that_the_text_gives() {
    for (text, expected) in [
        ("%h1 a; parallel { %h1 b; { %h2 c; %h3 d } }; %h1 e", "a1 | b1 c2 | d3 | e1 | ok"),
        ("%h1 a!1; %h1 b", "a1 | failed: line 1: bad"),
        ("parallel { %h1 a!1; { %h2 b; %h2 c } }; %h1 d", "a1 b2 | c2 | failed: line 1: bad"),
        (
            "x: try %h12 a!2; if x ok { %h1 b } else if x exit == 2 { %@step:x:ok c } else { %h1 d }",
            "a12 | c1 | ok",
        ),
        (
            "x: %h1 a; y: %@step:x:failed b; if y skipped and not (x failed or x output !~ '^a$') { %h1 c }",
            "a1 | c1 | ok",
        ),
        (
            "x: try { %h1 a!1; %h1 b }; if x failed { abort 'no luck' }; %h1 c; finally { %h1 f }",
            "a1 | f1 | failed: aborted at line 1: no luck",
        ),
        ("parallel { wait 1h; { %h1 a; %h1 b }; abort }", "a1 | failed: aborted at line 1"),
        (
            "finally { %h1 f!1 }; x: %h1 a!1; { finally { %h1 g } }",
            "a1 | f1 | failed: x: bad; then, in `finally`, line 1: bad",
        ),
        ("x: retry 2 %h123 a!23/2; %@step:x:ok b", "a123 | | a23 | | a23 | b123 | ok"),
        ("retry 1 %h12 a!2", "a12 | | a2 | failed: line 1: bad"),
        ("retry 3 %h12 a?2", "a12 | failed: line 1: bad"),
        ("retry 1 { %h1 a; %h1 b!1/1 }", "a1 | b1 | | a1 | b1 | ok"),
        ("wait 5s; confirm; wait 3s until %h12 a!1/2", "| | a12 | | a1 | | a1 | ok"),
        (
            "wait 3s every 2s until %h1 a!1",
            "a1 | | a1 | | a1 | failed: line 1: it was not ok within 3s: bad",
        ),
        (
            "each -w h123 -f 2 { %h1 a; %{each} b }",
            "a1(h1) a1(h2) | b1(h1) b2(h2) | a1(h3) | b3(h3) | ok",
        ),
        (
            "e: try each -w h123 -f 1 { x: %{each} a!2 }; %@step:e:skipped b; %@step:x:started c",
            "a1(h1) | a2(h2) | b3 | c12 | ok",
        ),
        (
            "each -w h123 -f 1 --max-errors 1 { %{each} a!13 }",
            "a1(h1) | a2(h2) | a3(h3) | failed: for h1, line 1: bad; and for 1 more",
        ),
        ("try retry 1 { %h1 a^; x: %h2 b!2 }; %@step:x:started c", "a1 | b2 | | a1 | c2 | ok"),
        ("x: %h1 h2; %{x_output} b; if x_output == h2 { %h1 c }", "h21 | b2 | c1 | ok"),
    ] {
        assert_eq!(Fake::default().finish(&mut new_run(text)), expected, "{text}");
    }
}

#[test]
fn values_reach_a_command_as_variables_and_a_path_only_if_they_stay_inside_it() {
    let text = "param p = '$(x); y'\nx: %h12 ..\n%h1 'b $p'\npush -w h1 h2:a b/{x_output}";
    let mut fake = Fake::default();
    let mut run = new_run(text);
    fake.settle(&mut run);
    fake.end(&mut run, JobId(1));
    fake.settle(&mut run);
    let request = fake.running[&JobId(2)].0.as_exec().unwrap();
    assert_eq!(request.command.as_deref(), Some("b $p"));
    assert_eq!(Vec::from_iter(request.env.values()), ["$(x); y", "..\n.."]);
    assert!(fake.finish(&mut run).ends_with(
        r"failed: line 4: {x_output} is `..\n..`, which is not one plain line; a path takes one"
    ));
}

#[test]
fn a_cancel_stops_every_branch_and_spares_only_finally_until_the_second() {
    let text = "parallel { %h1 a; wait 1h; confirm; each -w h12 -f 1 { %{each} b; finally { %{each} g } } }; { finally { %h1 x } }; finally { %h1 f }";
    for (stop, expected) in [
        (StopLevel::Cancel, "a1 b1(h1) | g1(h1) | f1 | cancelled: why"),
        (StopLevel::Kill, "a1 b1(h1) | cancelled: why"),
    ] {
        let mut fake = Fake::default();
        let mut run = new_run(text);
        fake.settle(&mut run);
        run.handle_stop(stop, "why");
        assert_eq!(fake.finish(&mut run), expected);
        assert_eq!(run.counts().cancelled, 2);
    }
}

#[test]
fn a_resumed_run_takes_up_what_failed_and_repeats_nothing_that_passed() {
    for (text, expected) in [
        ("%h1 a; try %h1 t!1; %h12 b!2; %h1 c; finally { %h1 f }", "b2 | c1 | f1 | ok"),
        ("%h1 a; finally { %h1 f; %h1 g!1 }", "g1 | ok"),
        (
            "parallel { x: try %h12 a!2; %h3 m }; if x failed { %@step:x:started undo; abort }; %h1 c",
            "a12 | c1 | ok",
        ),
        ("x: try %h1 a!1; if x failed { %h1 b; %h1 c!1 }", "c1 | ok"),
        (
            "x: try %h12 a!1; %h3 m; if x ok { %h1 b }; y: %@step:x:ok c; %@step:y:ok d; if x failed { abort }",
            "a12 | b1 | c12 | d12 | ok",
        ),
        ("x_output: try %h1 a!1; if x_output failed { abort }", "a1 | ok"),
        ("param p = 1; if p == 1 { %h1 a; finally { %h1 f; %h1 g!1 } } else { %h1 b }", "g1 | ok"),
        ("each -w h12 { x: try %h1 a!1; if x failed { abort } }", "a1(h1) a1(h2) | ok"),
        ("x: %h1 a; if x output =~ a { abort }", "a1 | failed: aborted at line 1"),
        ("each -w h123 -f 1 { %{each} a; %{each} b!2 }", "b2(h2) | a3(h3) | b3(h3) | ok"),
        (
            "each -w h123 -f 1 { x: try { %{each} a; %{each} b!2 }; if x failed { abort } }",
            "a2(h2) | b2(h2) | a3(h3) | b3(h3) | ok",
        ),
        (
            "%h12 a?2",
            "failed: line 1: it may have run on the hosts that were lost; `job retry --include-lost` runs it there again",
        ),
    ] {
        let mut fake = Fake::default();
        let mut first = new_run(text);
        assert!(fake.finish(&mut first).contains("failed"), "{text}");
        fake.is_mended = true;
        assert_eq!(
            fake.finish(&mut Run::resume(flow(text), first, Now::default())),
            expected,
            "{text}"
        );
    }
}

#[test]
fn a_stop_is_not_caught_by_try_and_an_abort_holds_back_other_branches() {
    let text = "try each -w h123 -f 1 --max-errors 5 { %{each} a!1 }";
    let mut fake = Fake::default();
    let mut run = new_run(text);
    fake.settle(&mut run);
    fake.end(&mut run, JobId(1));
    fake.settle(&mut run);
    run.handle_stop(StopLevel::Cancel, "why");
    assert_eq!(fake.finish(&mut run), "a1(h1) a2(h2) | cancelled: why");
    fake.is_mended = true;
    assert_eq!(
        fake.finish(&mut Run::resume(flow(text), run, Now::default())),
        "a1(h1) | a2(h2) | a3(h3) | ok"
    );

    fake.finish(&mut new_run("parallel { %h12 a; abort }"));
    assert_eq!(fake.held, [JobId(fake.last_job)].into());
}

#[test]
fn a_resumed_run_leaves_out_hosts_that_have_been_revoked() {
    for (text, expected) in [
        ("%h123 a!23; %h1 b", "a3 | failed: line 1: bad"),
        ("%h12 a!2; %h1 b", "b1 | ok"),
        ("each -w h123 -f 1 { %{each} a!2 }", "a3(h3) | ok"),
    ] {
        let mut fake = Fake::default();
        let mut first = new_run(text);
        fake.finish(&mut first);
        fake.revoked = Some(HostId(2));
        assert_eq!(
            fake.finish(&mut Run::resume(flow(text), first, Now::default())),
            expected,
            "{text}"
        );
    }
}

/// Gives each command a name of its own.
fn random_block(random: &mut fastrand::Rng, names: &mut u32, depth: u32, in_each: bool) -> String {
    let mut steps = Vec::new();
    for _ in 0..random.usize(1..4) {
        *names += 1;
        let name = *names;
        let prefix = ["", "", "try "][random.usize(..3)];
        let mut inner =
            |random: &mut fastrand::Rng, in_each| random_block(random, names, depth + 1, in_each);
        steps.push(match random.u32(..if depth < 3 { 12 } else { 7 }) {
            0..5 => {
                format!("{prefix}%h12 c{name}x{}", ["", "", "", "", "!2", "?1"][random.usize(..6)])
            }
            5 => ["wait 1", "confirm"][random.usize(..2)].into(),
            6 => format!(
                "l{name}: try %h1 c{name}x{}; if l{name} failed {{ abort }}",
                ["", "", "", "!1"][random.usize(..4)]
            ),
            7 | 8 => format!(
                "{prefix}parallel {{ {{ {} }}; {{ {} }} }}",
                inner(random, in_each),
                inner(random, in_each)
            ),
            9 | 10 if !in_each => format!(
                "{prefix}each -w h123 -f 2 --max-errors {} {{ {} }}",
                random.u8(..2),
                inner(random, true)
            ),
            _ => format!("{prefix}{{ {}; finally {{ %h1 f{name}x }} }}", inner(random, in_each)),
        });
    }
    steps.join("\n")
}

#[test]
fn any_flow_ends_and_starts_each_step_once_whatever_restarts_and_cancels_come() {
    let mut endings = BTreeSet::new();
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let text =
            format!("{}\nfinally {{ %h1 last }}", random_block(&mut random, &mut 0, 0, false));
        let mut fake = Fake::default();
        let mut run = new_run(&text);
        fake.settle(&mut run);
        while run.outcome().is_none() {
            match (random.u32(..100), random.choice(Vec::from_iter(fake.running.keys().copied()))) {
                (0, _) => run.handle_stop(StopLevel::Cancel, "why"),
                (1..15, _) => {
                    run = Run::new(flow(&text), fake.now);
                    for entry in fake.log.iter() {
                        run.replay(entry.clone());
                    }
                }
                (_, Some(job)) => fake.end(&mut run, job),
                _ if run.is_paused() => _ = run.handle_continue(fake.now),
                _ => fake.sleep_until(
                    run.poll_timeout().unwrap_or_else(|| panic!("seed {seed} is stuck")),
                ),
            }
            fake.settle(&mut run);
            assert_eq!(
                run.running_jobs(),
                Vec::from_iter(fake.running.keys().copied()),
                "seed {seed}"
            );
        }
        assert!(fake.running.is_empty() && fake.trace.last().unwrap() == "last1", "seed {seed}");
        assert_eq!(BTreeSet::from_iter(&fake.trace).len(), fake.trace.len(), "seed {seed}");
        assert!((0..).zip(&fake.log).all(|(number, entry)| entry.number == number), "seed {seed}");

        endings.insert(run.outcome().unwrap().flow.to_string());
        // A failure that `try` caught just before a stop stands, and may lead to its `abort` only now.
        for tries in 0.. {
            if run.outcome().unwrap().flow == StepStatus::Ok {
                break;
            }
            let mut again = flow(&text);
            again.request.as_flow_mut().unwrap().include_lost = true;
            fake.is_mended = true;
            run = Run::resume(again, run, fake.now);
            let trace = fake.finish(&mut run);
            let is_sound = trace.ends_with("| ok") || trace.contains("| failed: aborted");
            assert!(is_sound && tries < 3, "seed {seed}: {trace}\n{text}");
        }
    }
    assert_eq!(endings.len(), 3);
}
