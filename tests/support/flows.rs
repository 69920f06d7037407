//! Flows, and what their events say.

use std::process::Command;

use serde_json::Value;

use super::{Ended, Fleet, Process, is_root, needs};

impl Fleet {
    /// Writes the text as the file `flow`, and starts `covey run` on that.
    pub(crate) fn start_flow(&self, text: &str, flags: &[&str]) -> Process {
        std::fs::write(self.path("flow"), text).unwrap();
        self.spawn(&[&["run", "flow"], flags].concat())
    }

    #[track_caller]
    pub(crate) fn flow(&self, text: &str, flags: &[&str]) -> Ended {
        self.start_flow(text, flags).wait()
    }

    /// The lines that tasks have added to `../trace`, with spaces between them.
    pub(crate) fn trace(&self) -> String {
        let trace = std::fs::read_to_string(self.path("trace")).unwrap_or_default();
        Vec::from_iter(trace.lines()).join(" ")
    }

    /// Writes a shell script in a host's work folder.
    pub(crate) fn give_program(&self, host: u8, name: &str, text: &str) {
        std::fs::create_dir_all(self.workdir(host)).unwrap();
        super::write_program(&self.workdir(host).join(name), &format!("#!/bin/sh\n{text}\n"));
    }

    /// Restarts an agent under a root of its own, in which these folders are those of `rootN`.
    pub(crate) fn with_own_folders(
        &self,
        host: u8,
        agent: &Command,
        folders: &[&str],
    ) -> Option<Command> {
        let unshared = Command::new("unshare").args(["--mount", "true"]).status();
        if !needs("a mount namespace", is_root() && unshared.is_ok_and(|it| it.success())) {
            return None;
        }
        // The new root is a tmpfs that only the namespace sees, so that removing the test's folder reaches nothing else.
        let script = r#"set -e; own=$1; new=$1.new; mkdir -p "$new"; mount -t tmpfs tmpfs "$new"
            for it in $2; do mkdir -p "$own/$it" "$new/$it"; mount --bind "$own/$it" "$new/$it"; done
            for it in /*; do
                if [ -e "$new$it" ]; then :
                elif [ -L "$it" ]; then cp -P "$it" "$new$it"
                elif [ -d "$it" ]; then mkdir "$new$it"; mount --rbind "$it" "$new$it"; fi
            done
            shift 2; exec chroot "$new" "$@""#;
        let mut command = Command::new("unshare");
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
            .args(["--mount", "--propagation", "private", "sh", "-c", script, "sh"])
            .arg(self.path(&format!("root{host}")))
            .arg(folders.join(" "));
        command.arg(agent.get_program()).args(agent.get_args());
        Some(command)
    }
}

impl Ended {
    /// The steps' statuses in the order in which they ended, like `drain ok, 7 failed`.
    pub(crate) fn steps(&self) -> String {
        let text = |it: &Value| it.as_str().unwrap().to_owned();
        let ended = self.json().into_iter().filter(|it| {
            it["event"] == "step" && (it["seconds"].is_number() || it["earlier"] == true)
        });
        Vec::from_iter(ended.map(|it| format!("{} {}", text(&it["step"]), text(&it["status"]))))
            .join(", ")
    }

    /// How the flow ended, like `failed: why`.
    pub(crate) fn flow_outcome(&self) -> String {
        let summary = self.json().pop().unwrap();
        let error = summary["error"].as_str().map_or(String::new(), |error| format!(": {error}"));
        format!("{}{error}", summary["flow"].as_str().unwrap())
    }
}
