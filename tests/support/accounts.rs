//! An agent with OS users of its own. Its mount namespace hides the machine's, which stay as they are.

use std::fs;
use std::process::Command;

use super::{Fleet, is_root, needs};

pub(crate) const PASSWORD: &str = "correct horse";

impl Fleet {
    /// Restarts a host with the users `user00`, `expired` and `blank`, and this policy. The first two
    /// have [`PASSWORD`], and the last has none. False if the test must be skipped.
    #[must_use]
    pub(crate) fn give_accounts(&mut self, host: u8, policy: &str) -> bool {
        let unshared = Command::new("unshare").args(["--mount", "true"]).status();
        if !needs("a mount namespace", is_root() && unshared.is_ok_and(|it| it.success())) {
            return false;
        }
        let crypt = format!("print crypt('{PASSWORD}', '$6$covey$')");
        let hash = Command::new("perl").args(["-e", &crypt]).output().unwrap().stdout;
        let hash = String::from_utf8(hash).unwrap();
        let etc = self.path(&format!("etc{host}"));
        let mut passwd = "root:x:0:0::/root:/bin/sh\n".to_owned();
        let mut shadow = String::new();
        for (uid, (name, hash, expires)) in
            (61_000..).zip([("user00", &*hash, ""), ("expired", &hash, "1"), ("blank", "", "")])
        {
            passwd += &format!("{name}:x:{uid}:{uid}::/nonexistent:/bin/sh\n");
            shadow += &format!("{name}:{hash}:20000:0:::: {expires}:\n").replace(' ', "");
        }
        fs::create_dir_all(etc.join("pam.d")).unwrap();
        let stack = "auth required pam_unix.so nullok nodelay\naccount required pam_unix.so\n";
        for (name, text) in
            [("passwd", &*passwd), ("shadow", &shadow), ("pam.d/covey", stack), ("policy", policy)]
        {
            fs::write(etc.join(name), text).unwrap();
        }
        let agent = self.agent(host);
        let mut unshare = Command::new("unshare");
        let script = r#"for it in passwd shadow pam.d; do mount --bind "$0/$it" /etc/$it || exit; done; exec "$@""#;
        unshare.args(["--mount", "sh", "-c", script]).arg(&etc).arg(agent.get_program());
        unshare.args(agent.get_args()).arg("--policy").arg(etc.join("policy"));
        self.replace_agent(
            host,
            unshare.envs(agent.get_envs().filter_map(|(key, value)| Some((key, value?)))),
        );
        true
    }
}
