//! The pages on installing, followed on machines that run a real systemd and sshd.

#[path = "../support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "most of it is for the other tests")]
mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

/// A boot script that starts systemd with sshd and the journal, and none of this machine's own
/// services. The kernel's settings are out of its reach.
const SYSTEMD: &str = r#"
    rm -rf /etc/systemd/system/* /lib/systemd/system/*.wants /lib/systemd/system-generators /usr/sbin/policy-rc.d
    : >/etc/fstab; : >/etc/machine-id
    printf '[Service]\nExecStart=%s\n' "$sshd" >/etc/systemd/system/test-sshd.service
    mkdir /etc/systemd/system/multi-user.target.wants
    ln -s ../test-sshd.service /etc/systemd/system/multi-user.target.wants
    mount --bind -o ro /proc/sys /proc/sys; mount -t sysfs -o ro sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup; mkdir /sys/fs/cgroup/$GROUP; echo $$ >/sys/fs/cgroup/$GROUP/cgroup.procs
    exec unshare --cgroup sh -ec 'umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
        container=test exec /lib/systemd/systemd --unit=multi-user.target'
"#;

/// The user `deploy` is at `laptop`, which becomes the master.
struct Site {
    machines: [Machine; 3],
    network: Network,
    _groups: Cgroups,
}

/// Removes, when it is dropped, the cgroups whose names start with this text.
struct Cgroups(String);

impl Drop for Cgroups {
    fn drop(&mut self) {
        let script = r#"mount -t cgroup2 cgroup2 /mnt; until find /mnt/"$0"-* -type d -delete; do sleep 0.1; done"#;
        let mut command = Command::new("timeout");
        _ = command.args(["10", "unshare", "--mount", "sh", "-c", script, &self.0]).output();
    }
}

impl Site {
    /// `web1` and the laptop have the package. `None` if the test must be skipped.
    fn start(test: &str) -> Option<Self> {
        needs("systemd", Path::new("/lib/systemd/systemd").exists()).then_some(())?;
        let network =
            Network::start(&["master", "laptop", "web1", "web2"].map(|it| (it, &[1][..])))?;
        network.prepare_ssh()?;
        let groups = Cgroups(format!("covey-test-{}-{test}", std::process::id()));
        let boot = |name| format!("{SSHD}; GROUP={}-{name}; {SYSTEMD}", groups.0);
        let [laptop, web1, web2] =
            ["laptop", "web1", "web2"].map(|it| Machine::on(&network, it, &boot(it)));
        let site = Self { machines: [laptop?, web1?, web2?], network, _groups: groups };
        site.pack("1");
        for machine in &site.machines {
            machine.run("until systemctl is-active test-sshd; do sleep 0.1; done").exits(0);
        }
        let [laptop, web1, _] = &site.machines;
        web1.run("dpkg -i /mnt/1/*.deb").exits(0);
        let home = "cd /home/deploy; mkdir -p .ssh target; cp -r /mnt/1 target/dist; cp /mnt/key /mnt/known .";
        laptop.run(&format!("{home}; cp /mnt/ssh .ssh/config; chown -R deploy .")).exits(0);
        let block = &blocks_of("docs/install.md", "sh")[0];
        let installed = site.follow(&block.replace("make deb\n", "")).exits(0);
        assert_says(&installed.stdout, "h2: I am h2");
        Some(site)
    }

    /// Packs the program under test, as `make deb` does.
    fn pack(&self, revision: &str) {
        let mut deb = Command::new(in_repository("scripts/deb"));
        deb.arg(covey(&[]).get_program()).arg(self.network.folder.path().join(revision));
        Process::spawn(deb.env("REVISION", revision).env("DPKG_DEB_COMPRESSOR_LEVEL", "0"))
            .wait()
            .exits(0);
    }

    #[track_caller]
    fn follow(&self, commands: &str) -> Ended {
        fs::write(self.network.folder.path().join("commands"), commands).unwrap();
        self.machines[0].run("exec su - deploy -s /bin/sh -c 'sh -ex /mnt/commands'")
    }
}

#[test]
fn a_first_fleet_is_made_from_the_package_and_survives_an_upgrade() {
    let Some(site) = Site::start("first") else { return };
    let [laptop, web1, web2] = &site.machines;
    let followed = site.follow(&blocks_of("docs/first-fleet.md", "sh").concat()).exits(0);
    assert_says(&followed.stdout, "web[1-2] (2)");
    assert_says(&followed.stdout, "web2: uid=65534(nobody)");
    for (host, program) in [(web1, "/usr/bin/covey"), (web2, "/usr/local/bin/covey")] {
        let shown =
            host.run("systemctl is-enabled covey-agent; systemctl show -p ExecStart covey-agent");
        assert_says(&shown.exits(0).stdout, &format!("enabled\nExecStart={{ path={program} "));
    }
    let listed = laptop
        .run("dpkg -L covey; systemd-analyze verify --man=no /lib/systemd/system/covey-*")
        .exits(0);
    for file in
        ["man1/covey-push.1.gz", "bash-completion/completions/covey", "_covey", "covey.fish"]
    {
        assert_says(&listed.stdout, file);
    }

    let hold = "touch /began; until [ -e /go ]; do sleep 0.05; done; echo done";
    let job = site.follow(&format!("covey exec -a --detach '{hold}'")).exits(0).stdout;
    for host in [web1, web2] {
        host.run("until [ -e /began ]; do sleep 0.05; done; systemctl stop covey-agent").exits(0);
        host.run("systemctl start covey-agent").exits(0);
    }
    site.pack("2");
    for (machine, unit) in [(laptop, "covey-master"), (web1, "covey-agent")] {
        let main = || machine.run(&format!("systemctl show -p MainPID {unit}")).exits(0).stdout;
        let before = main();
        machine.run(&format!("dpkg -i /mnt/2/*.deb; systemctl is-active {unit}")).exits(0);
        assert_ne!(main(), before);
    }
    for host in [web1, web2].iter() {
        _ = host.run("touch /go").exits(0);
    }
    let watched = site
        .follow(&format!("until covey status; do sleep 0.1; done >&2; covey job watch -N {job}"));
    assert_eq!(watched.exits(0).stdout, "done\ndone\n");
    site.follow("covey exec --profile ops.toml -a true").exits(0);

    web1.run(
        "dpkg --purge covey; test -e /var/lib/covey/key.pem; ! pgrep -f '^/usr/bin/covey agent'",
    )
    .exits(0);
    web2.run("covey service remove; ! systemctl cat covey-agent").exits(0);
}

#[test]
fn the_page_on_bootstrap_is_followed() {
    let Some(site) = Site::start("bootstrap") else { return };
    let master = &blocks_of("docs/first-fleet.md", "sh")[0];
    let page = blocks_of("docs/bootstrap.md", "sh");
    let followed = site.follow(&format!("{master}{}covey exec -a -N pwd", page.concat())).exits(0);
    assert_says(&followed.stdout, "as web1, with its package");
    assert!(followed.stdout.ends_with("/srv\n/srv\n"), "{}", followed.stdout);
}

#[test]
fn limits_hold_through_systemds_reloads_and_the_agents_restart_on_cgroups_v2() {
    check_limits_in_virtual_machine("systemd.unified_cgroup_hierarchy=1");
}

#[test]
fn limits_hold_through_systemds_reloads_and_the_agents_restart_on_cgroups_v1() {
    check_limits_in_virtual_machine("systemd.unified_cgroup_hierarchy=0");
}

/// A kernel's controllers are bound to one version of cgroups, so each test brings its own kernel.
fn check_limits_in_virtual_machine(kernel_argument: &str) {
    let kernel = in_repository("target/tools/kernel.deb");
    let has_kernel = needs("Debian's kernel, which `make test-install` fetches", kernel.exists());
    if !has_kernel || tool("qemu-system-x86_64").is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::copy(in_repository("tests/install/cgroups.sh"), folder.path().join("test")).unwrap();
    write_stripped_covey(&folder.path().join("covey"));
    let mut machine = Command::new(in_repository("tests/install/virtual_machine.sh"));
    let ended = machine.arg(kernel).arg(folder.path()).arg(kernel_argument).output().unwrap();
    let said = [ended.stdout, ended.stderr].concat();
    assert_says(&String::from_utf8_lossy(&said), "\nall checks passed");
}

/// The program is built without optimisation or debug information, and with this machine's copy of
/// RocksDB.
#[test]
fn cargo_installs_from_git_a_covey_whose_demo_runs_anywhere() {
    let script = r#"
        source=$0/target/install/source
        rm -rf "$source"; mkdir -p "$source" elsewhere
        tar c -C "$0" --exclude ./target --exclude .git --exclude node_modules . | tar x -C "$source"
        # The same files make the same commit at the same address, which cargo need not compile again.
        export GIT_AUTHOR_DATE=2000-01-01T00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00Z
        (cd "$source"; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm source)
        # Cargo takes a crate from git for unchanged while its address is, so it must forget another commit's.
        commit=$(git -C "$source" rev-parse HEAD)
        [ "$commit" = "$(cat "$source.built" 2>/dev/null)" ] || rm -rf "$0"/target/install/debug/.fingerprint/covey*
        echo "$commit" >"$source.built"
        export REPOSITORY=file://$source CARGO_INSTALL_ROOT=$PWD PATH=$PWD/bin:$PATH
        cargo() { CARGO_PROFILE_DEV_DEBUG=false command cargo "$@" --debug --target-dir "$0/target/install"; rm -rf "${REPOSITORY#file://}"; }
        cd elsewhere
    "#;
    let folder = tempfile::tempdir().unwrap();
    let block = &blocks_of("docs/install.md", "sh")[1];
    let mut sh = Command::new("sh");
    sh.current_dir(&folder).args(["-ec", &format!("{script}{block}")]).arg(in_repository(""));
    let ended = sh.output().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    assert_says(&String::from_utf8_lossy(&ended.stdout), "h2: I am h2");
    assert_eq!(names_in(&folder.path().join("bin")), ["covey"]);
}
