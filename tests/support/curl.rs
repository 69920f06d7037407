//! The API as `curl` sees it.

use std::process::Command;

use serde_json::Value;

use super::{Fleet, Process};

/// One user's view, by a bearer token. With an empty token it is a stranger's.
pub(crate) struct Api<'a> {
    pub(crate) fleet: &'a Fleet,
    pub(crate) token: String,
}

impl Fleet {
    pub(crate) fn api(&self, user: &str) -> Api<'_> {
        Api { fleet: self, token: self.run(&["user", "token", user]).exits(0).stdout.trim().into() }
    }
}

impl Process {
    /// Waits for a `curl` that was given `-w %{http_code}`.
    #[track_caller]
    pub(crate) fn status_and_body(self) -> (u16, String) {
        let output = self.wait().exits(0).stdout;
        let (body, status) = output.split_at(output.len() - 3);
        (status.parse().unwrap(), body.into())
    }
}

impl Api<'_> {
    /// Starts `curl`, whose output ends with the HTTP status.
    pub(crate) fn start(&self, path: &str, flags: &[&str]) -> Process {
        let mut curl = Command::new("curl");
        curl.current_dir(self.fleet.path("")).args(["-sSN", "--noproxy", "*", "--path-as-is"]);
        curl.args(["-w", "%{http_code}", "--cacert", "master/ca.pem"]).args(flags);
        if !self.token.is_empty() {
            curl.args(["--oauth2-bearer", &self.token]);
        }
        Process::spawn(curl.arg(format!("https://{}{path}", self.fleet.api_address())))
    }

    /// Gives the status and the body.
    #[track_caller]
    pub(crate) fn ask(&self, path: &str, flags: &[&str]) -> (u16, String) {
        self.start(path, flags).status_and_body()
    }

    #[track_caller]
    pub(crate) fn json(&self, path: &str, flags: &[&str]) -> Value {
        let (status, body) = self.ask(path, flags);
        assert!(status < 300, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    /// One field of each item of a page.
    #[track_caller]
    pub(crate) fn list(&self, path: &str, field: &str) -> Vec<String> {
        let page = self.json(path, &[]);
        page["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[field].as_str().unwrap().into())
            .collect()
    }

    /// Submits it, waits for its end, and gives its path and its events.
    #[track_caller]
    pub(crate) fn run(&self, job: &Value) -> (String, String) {
        let started = self.json("/v1/jobs", &["--json", &job.to_string()]);
        let path = format!("/v1/jobs/{}", started["id"].as_str().unwrap());
        let events = self.ask(&format!("{path}/events"), &[]).1;
        (path, events)
    }

    #[track_caller]
    pub(crate) fn refuses(&self, path: &str, flags: &[&str], status: u16, cause: &str) {
        let (code, body) = self.ask(path, flags);
        assert_eq!(code, status, "{path}: {body}");
        let problem: Value = serde_json::from_str(&body).unwrap();
        super::assert_says(problem["detail"].as_str().unwrap(), cause);
    }
}
