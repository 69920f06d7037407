//! Flows and schedules' times.

use covey_flow::{
    ChosenHosts, CronSchedule, Flow, FlowContext, HostOutcome, Run, StartResult, StepStart,
    StopLevel,
};
use covey_report::Status;
use covey_spec::{FlowRequest, JobRequest};
use covey_types::{HostId, JobId, Now, Timestamp};

/// Two hosts, on which whatever starts is still running.
#[derive(Default)]
struct TwoHosts {
    running: Vec<JobId>,
    last_job: u64,
}

impl FlowContext for TwoHosts {
    fn stop_deploy(&mut self, _awaited: &str) -> bool {
        true
    }

    fn hold(&mut self, _: JobId) {}

    fn is_revoked(&self, _: HostId) -> bool {
        false
    }

    fn start(&mut self, _: StepStart) -> StartResult {
        self.last_job += 1;
        self.running.push(JobId(self.last_job));
        StartResult::Job { id: JobId(self.last_job), hosts: 2, note: None }
    }

    fn select_hosts(&mut self, _: StepStart) -> Result<ChosenHosts, String> {
        Ok(ChosenHosts {
            hosts: vec![(HostId(1), "a".into()), (HostId(2), "b".into())],
            note: None,
        })
    }

    fn cancel(&mut self, _: JobId, _: &str) {}
}

/// The text's own bytes decide how its jobs end, and are their output.
pub fn flow(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(table) = CronSchedule::new(&text, jiff::tz::TimeZone::UTC) {
        let time = Timestamp::from_ms(1 << 40);
        assert!(table.after(time).is_none_or(|next| next > time));
        return true;
    }
    let request =
        JobRequest::new(FlowRequest { text: Some(text.clone().into()), ..FlowRequest::default() });
    let (flow, diagnostics) = Flow::check(&request);
    assert_eq!(diagnostics.render("", &text).is_empty(), diagnostics.iter().next().is_none());
    let Some(flow) = flow.filter(|it| it.missing_params().is_empty()) else { return false };
    _ = flow.needs_client();
    let again = || Flow::check(&request).0.expect("the same text has the same faults");
    let ended = finish(Run::new(flow, Now::default()), bytes);
    finish(Run::resume(again(), ended, Now::default()), &bytes[bytes.len() / 2..]);
    true
}

fn finish(mut run: Run, bytes: &[u8]) -> Run {
    let mut context = TwoHosts::default();
    let mut now = Now::default();
    for (turn, &byte) in bytes.iter().cycle().enumerate() {
        run.advance(now, &mut context);
        while run.poll_entry().is_some() {}
        if run.outcome().is_some() {
            break;
        }
        if let Some(job) = context.running.pop() {
            let status = [Status::Failed, Status::Lost]
                .get(usize::from(byte % 8))
                .copied()
                .unwrap_or(Status::Ok);
            let stdout = Ok(bytes.iter().skip(byte.into()).take(6).copied().collect());
            let results = run.output_watcher(job).summarize(vec![HostOutcome {
                host: HostId(1),
                status,
                code: Some(byte.into()),
                is_started: true,
                stdout,
            }]);
            run.handle_ended(now, job, results, (status != Status::Ok).then(String::new));
        } else if run.handle_continue(now) == 0 {
            let due = run.poll_timeout().expect("a flow that has not ended waits for something");
            now = now.plus_ms(due.ms_since(now.steady));
        }
        match turn {
            30 => run.handle_stop(StopLevel::Cancel, ""),
            40 => run.handle_stop(StopLevel::Kill, ""),
            _ => {}
        }
    }
    assert!(run.outcome().is_some() && context.running.is_empty());
    run
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    [
        "a: try exec -w h 'x \"$a\"'\nif a failed or not (a output =~ '^x' and a exit > 1) { abort no } else { confirm }",
        "param p = 1\ne: each -w h[1-2] -f {p} { retry 1 { push -w {each} h:{p}/{date} b }; finally { wait 1 } }",
        "parallel { b: wait 3 every 1 until exec -a x; ping -a }\npull -w @step:b:ok {b_output} h:c # d",
        "*/5 0 1-3 * mon",
    ]
    .map(Into::into)
    .into()
}
