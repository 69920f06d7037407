//! A command gets what the host gives a login.

use crate::support::*;

/// Prints what a login's settings decide. sshd's own variables and Covey's are left out.
const SHOW: &str = "env | grep -Ev '^(SSH_|COVEY_|MAIL=|MOTD_|SHLVL=|_=)' | sort; umask; nice; \
    printf héé | wc -m; grep NoNewPrivs /proc/self/status; \
    grep -E 'cpu time|file size|stack|open files|file locks|msgqueue' /proc/self/limits";

/// Every limit that [`SHOW`] prints is given, since sshd and the agent start with different ones.
const SETTINGS: &str = r#"
    groupadd ops; usermod -aG ops deploy; rm /root/.bashrc /home/*/.bashrc
    cat >/etc/environment <<'E'
# A comment
PATH="/opt/bin:/usr/bin:/bin"
  export PROXY='http://a:1/?b=$HOME'
CUT=a#b
SPACED=a b
QUOTES="it's "so""
EMPTY=
not a name=1
E
    cat >/etc/security/pam_env.conf <<'E'
DATA    DEFAULT=@{HOME}/data
CACHE   DEFAULT=none OVERRIDE=${DATA}/@{PAM_USER}\
/cache
PRICE   DEFAULT="\$5 each" OVERRIDE=${MISSING}
SPACED  DEFAULT=replaced
E
    echo 'LANG="C.UTF-8"' >/etc/default/locale
    for who in '*' root; do for limit in 'cpu 600' 'fsize 9000000' 'stack 9000' 'nofile 3000' \
        'locks 500' 'msgqueue 5000' 'core 0'; do echo "$who - $limit"; done; done >/etc/security/limits.conf
    cat >/etc/security/limits.d/10-first.conf <<'E'
deploy  soft  nofile  2000   # The user's own line beats the group's later one.
@ops    -     nofile  2500
@ops    hard  nofile  2800
*       soft  stack   7000
*       hard  locks   400
@ops    -     priority 19
plain   -     nonewprivs 1
1000:   soft  msgqueue 4000
:0      soft  cpu     500
@root   soft  fsize   8000000
E
    echo '* soft stack 6000' >/etc/security/limits.d/20-second.conf
    echo '* soft stack 5000' >/etc/security/limits.d/30-unused.conf.bak"#;

/// The lines of Red Hat's stack that matter here.
const RED_HAT_STACK: &str = r#"
    printf '%s\n' 'auth substack password-auth' 'account required pam_permit.so' \
        'session include password-auth' 'session include postlogin' >/etc/pam.d/sshd
    printf '%s\n' 'auth required pam_env.so' 'auth sufficient pam_unix.so' \
        'session required pam_limits.so' '-session optional pam_missing.so' >/etc/pam.d/password-auth
    echo 'session optional pam_umask.so silent' >/etc/pam.d/postlogin
    sed -i 's/^UMASK.*/UMASK 027/; s/^USERGROUPS_ENAB.*/USERGROUPS_ENAB no/' /etc/login.defs"#;

/// `web1` runs a real sshd, and an agent as root.
struct Site {
    host: Machine,
    network: Network,
}

impl Site {
    /// `None` if the test must be skipped.
    fn start() -> Option<Self> {
        let network = Network::start(&[("master", &[1]), ("web1", &[1])])?;
        network.prepare_ssh()?;
        std::fs::copy(covey(&[]).get_program(), network.folder.path().join("covey")).unwrap();
        let boot = format!("{SSHD}; {SETTINGS}; exec $sshd -o UsePAM=yes");
        let site = Self { host: Machine::on(&network, "web1", &boot)?, network };
        site.host.first.wait_until_it_says("Server listening");
        site.start_agent("root", "web1", 7442);
        Some(site)
    }

    fn start_agent(&self, user: &str, name: &str, port: u16) {
        let token = self.network.run(&["token", "create"]).exits(0).stdout;
        let token = token.trim();
        let master = self.network.address("master", 1);
        let agent = format!(
            "/mnt/covey agent --data /tmp/agent-{name} --name {name} --listen 0.0.0.0:{port} \
             --join {master} --token {token}"
        );
        let as_user = format!("setpriv --reuid {user} --regid {user} --init-groups");
        self.host.run(&format!("ulimit -Sn 1024; ulimit -Hn 4000; {as_user} {agent} &")).exits(0);
        let is_online = || self.network.run(&["ping", "-w", name]).stdout.contains("ok");
        wait_for("the agent", || is_online().then_some(()));
    }

    #[track_caller]
    fn exec(&self, agent: &str, user: &str, command: &str) -> String {
        self.network.run(&["exec", "-w", agent, "-N", "-l", user, command]).exits(0).stdout
    }

    #[track_caller]
    fn assert_like_ssh(&self, agent: &str, user: &str) -> String {
        let mut ssh = self.network.enter("master");
        ssh.args(["/usr/bin/ssh", "-F", "ssh", "-l", user, "web1", SHOW]);
        let expected = Process::spawn(&mut ssh).wait().exits(0).stdout;
        assert_eq!(self.exec(agent, user, SHOW), expected, "as {user}");
        expected
    }
}

#[test]
fn a_command_has_the_variables_and_limits_of_a_login_by_ssh() {
    let Some(site) = Site::start() else { return };
    let [deploy, ..] = ["deploy", "plain", "root"].map(|user| site.assert_like_ssh("web1", user));
    for part in ["LANG=C.UTF-8\n", "CACHE=/home/deploy/data/deploy/cache\n", "\n19\n3\n", " 2000 "]
    {
        assert_says(&deploy, part);
    }
    site.start_agent("deploy", "own", 7443);
    site.assert_like_ssh("own", "deploy");
    let own_value = ["exec", "-w", "web1", "-N", "--env", "LANG=C", "echo $LANG"];
    assert_eq!(site.network.run(&own_value).exits(0).stdout, "C\n");

    // Each edit counts at once, with the same agent.
    site.host.run(RED_HAT_STACK).exits(0);
    assert_says(&site.assert_like_ssh("web1", "deploy"), "\n0027\n");
    site.host.run("echo '@ops hard nofile 1500' >/etc/security/limits.d/40-new.conf").exits(0);
    assert_says(&site.assert_like_ssh("web1", "deploy"), " 1500 ");

    // An agent that is not root gives as much as it has itself.
    site.host.run("echo 'deploy - nofile unlimited' >/etc/security/limits.d/50-more.conf").exits(0);
    assert_eq!(site.exec("own", "deploy", "ulimit -Sn; ulimit -Hn"), "4000\n4000\n");

    // Red Hat's own shell and pam_limits do this, so Debian's sshd cannot be the judge.
    site.host.run("rm /etc/debian_version; echo LANG=C.utf8 >/etc/locale.conf").exits(0);
    site.host
        .run("cd /etc/security; rm limits.d/*; echo '* hard nofile 3500' >limits.conf")
        .exits(0);
    // The agent has raised its own soft limit on open files to its hard one.
    let shown = site.exec("web1", "root", "echo $LANG; ulimit -Sn; ulimit -Hn");
    assert_eq!(shown, "C.utf8\n1024\n3500\n");
}
