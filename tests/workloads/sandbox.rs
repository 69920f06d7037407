//! What a sandboxed task can see and do.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::*;

const ONCE: &str = "--priority production --retries 0";

impl Fleet {
    /// What a command prints in a sandbox. It must exit with 0.
    #[track_caller]
    fn in_sandbox(&self, flags: &str, command: &str) -> String {
        printed(&self.batch(&format!("{ONCE} {flags}"), command).exits(0)).join("\n")
    }

    fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }
}

/// Prints each of these shell commands that succeeds.
fn attempts(commands: &[&str]) -> String {
    String::from_iter(
        commands.iter().map(|it| format!("({it}) >/dev/null 2>&1 && echo \"{it}\"; ")),
    ) + "true"
}

fn assert_is_confined(fleet: &Fleet) {
    let look = format!("ls {}", fleet.path("data1").display());
    let signal = format!("kill -0 {}", fleet.agent_process(1).id());
    let forbidden = [
        &*look,
        &signal,
        "ls /root",
        "ls /home",
        "ls /var/lib",
        "touch /etc/x",
        "touch /usr/x",
        "touch /x",
        "chmod 666 /dev/null",
        "grep -q root /etc/shadow",
        "echo 1 >/proc/self/oom_score_adj",
        "ls /proc/1/root/",
        "cat /proc/1/environ",
        "unshare -U true",
        "mount -t tmpfs none /tmp",
        "mknod /tmp/null c 1 3",
        "test -e /tmp/mine",
    ];
    let allowed = [
        "touch mine /tmp/mine /dev/shm/mine",
        "echo >/dev/null",
        "test $HOME = /task -a $PWD = /task",
        "python3 -c 'import os, threading; os.openpty(); threading.Thread().start()'",
    ];
    assert_eq!(fleet.in_sandbox("", &attempts(&allowed)).lines().count(), allowed.len());
    assert_eq!(fleet.in_sandbox("", &attempts(&forbidden)), "");
    let status = "grep -E '^(CapPrm|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2; echo /proc/[0-9]*";
    assert_eq!(
        fleet.in_sandbox("", status),
        "0000000000000000\n0000000000000000\n1\n2\n/proc/1 /proc/2"
    );
    let namespaces = "readlink /proc/self/ns/mnt /proc/self/ns/pid /proc/self/ns/ipc";
    let outside = fleet.run(&["exec", "-w", "h1", "--cwd", "/", namespaces]).exits(0).stdout;
    assert!(fleet.in_sandbox("", namespaces).lines().all(|it| !outside.contains(it)));

    let forks = "argv = ['python3', '-c', '''import os, time\nfor n in range(400):\n  try: os.fork() or time.sleep(60)\n  except OSError: print(n); break''']\nprocesses = 20";
    assert_eq!(
        printed(&fleet.deploy("forks", "kind = 'batch'\npriority = 'production'", forks).exits(0)),
        ["19"]
    );
}

#[test]
fn a_task_sees_only_its_own_and_gains_no_privileges() {
    assert_is_confined(&Fleet::start(1));
}

#[test]
fn an_agent_that_is_not_root_confines_its_tasks_too() {
    if !needs("root, to start an agent as another user", is_root()) {
        return;
    }
    let mut fleet = Fleet::start(1);
    fleet.stop_agent(1);
    fleet.chmod("", 0o755);
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_covey"))
            .arg(fleet.path("covey"))
            .status()
            .unwrap()
            .success()
    );
    assert!(
        Command::new("chown")
            .args(["-R", "nobody"])
            .arg(fleet.path("data1"))
            .status()
            .unwrap()
            .success()
    );
    let mut agent = Command::new(fleet.path("covey"));
    agent.args(fleet.agent(1).get_args()).uid(65534).gid(65534);
    fleet.replace_agent(1, &mut agent);
    assert_is_confined(&fleet);
    assert_has_roots(&fleet);
}

#[test]
fn a_volume_is_opened_with_its_users_rights_and_never_shows_the_agents_data() {
    if !needs("root, to run as another user", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("private/open"), &[("file", "text")]);
    for (path, mode) in [("", 0o755), ("private", 0o700), ("private/open", 0o777)] {
        fleet.chmod(path, mode);
    }
    let top = fleet.path("").display().to_string();
    let as_nobody =
        |volumes: &str| fleet.batch(&format!("{ONCE} -l nobody {volumes}"), "touch /data/new");
    let open = format!("--volume {top}/private/open:/data");
    assert_says(&as_nobody(&open).exits(1).stderr, "nobody cannot open it: Permission denied");
    fleet.chmod("private", 0o755);
    assert_says(&as_nobody(&format!("{open}:ro")).exits(1).stderr, "Read-only file system");
    let nested =
        format!("--volume {top}/private:/data --volume {top}/private/open:/data/made-by-root");
    assert_says(
        &as_nobody(&nested).exits(1).stderr,
        "cannot mount at /data/made-by-root: Permission denied",
    );
    as_nobody(&open).exits(0);
    assert!(fleet.path("private/open/new").exists());

    assert_eq!(
        fleet.in_sandbox(
            &format!("--volume {top}:/all"),
            "cat /all/private/open/file; ls -A /all/data1"
        ),
        "text"
    );
    let own = fleet.batch(&format!("{ONCE} --volume {top}/data1/workloads:/data"), "true").exits(1);
    assert_says(&own.stderr, "among the agent's own files");
}

#[test]
fn a_task_runs_in_an_artifact_or_an_image_as_its_root() {
    let fleet = Fleet::start(1);
    assert_has_roots(&fleet);
    fleet.covey("artifact put file:1 root/kept").exits(0);
    fleet.batch("--root file:1", "true").refuses("a root is a folder or an image");
}

fn assert_has_roots(fleet: &Fleet) {
    let script = r#"set -e
        for file in /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*'); do install -D $file root$file; done
        echo lower >root/kept; echo lower >root/gone; mkdir -p upper image/blobs/sha256; echo upper >upper/kept; : >upper/.wh.gone
        blob() { sum=$(sha256sum <$2 | cut -c1-64); printf '{"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s}' $1 $sum $(wc -c <$2); mv $2 image/blobs/sha256/$sum; }
        tar czf one -C root .; tar cf two -C upper .; chmod 777 upper
        case $(uname -m) in x86_64) arch=amd64;; aarch64) arch=arm64;; esac
        echo '{"os":"linux","architecture":"'$arch'","config":{"Env":["FROM=image","MODE=image"]}}' >config
        echo "{\"schemaVersion\":2,\"config\":$(blob config.v1+json config),\"layers\":[$(blob layer.v1.tar+gzip one),$(blob layer.v1.tar two)]}" >manifest
        echo "{\"schemaVersion\":2,\"manifests\":[$(blob manifest.v1+json manifest)]}" >image/index.json
        echo '{"imageLayoutVersion":"1.0.0"}' >image/oci-layout"#;
    assert!(
        Command::new("sh")
            .args(["-c", script])
            .current_dir(fleet.path(""))
            .status()
            .unwrap()
            .success()
    );
    fleet.covey("artifact put plain:1 root").exits(0);
    fleet.covey("artifact put image:1 oci:image").exits(0);
    let look = "read kept </kept; echo $kept $FROM $MODE /gon* /usr/bin/pytho*; (: >/new) 2>/dev/null && echo wrote; : >/tmp/a >/deep/er/b";
    let flags = format!("--env MODE=task --volume {}:/deep/er", fleet.path("upper").display());
    assert_eq!(
        fleet.in_sandbox(&format!("{flags} --root plain:1"), look),
        "lower task /gone /usr/bin/pytho*"
    );
    assert_eq!(
        fleet.in_sandbox(&format!("{flags} --root image:1"), look),
        "upper image task /gon* /usr/bin/pytho*"
    );
}

#[test]
fn a_host_that_cannot_sandbox_is_ruled_out_and_never_runs_the_task_bare() {
    if !needs("root, to take a capability from an agent", is_root()) {
        return;
    }
    let (mut fleet, mut wrapper) = (Fleet::start(1), Command::new("setpriv"));
    wrapper.args(["--bounding-set", "-sys_admin", "--inh-caps", "-sys_admin"]);
    fleet.restart_agent_under(1, wrapper);
    fleet.batch("--name b --detach", "true").exits(0);
    assert_says(
        &fleet.covey("workload why b").exits(0).stdout,
        "1 host: the agent cannot make a sandbox",
    );
    assert_says(&fleet.covey("hosts --json").stdout, "cannot make namespaces");
    fleet.batch("--isolation none --priority production", "true").exits(0);
    assert_eq!(fleet.shown("b", "state reason"), "pending no_fit");
}

#[test]
fn a_shell_enters_an_instance_with_its_namespaces_limits_and_variables() {
    let mut fleet = Fleet::offering(1, &[]);
    let facts = "readlink /proc/self/ns/mnt /proc/self/ns/pid; cat /proc/self/cgroup; echo $MODE $COVEY_INDEX $PWD";
    let task = format!(
        "command = '({facts}) >/tmp/own; exec sleep 1000'\nenv.MODE = 'live'\nhealth.command = 'grep -q live /tmp/own'"
    );
    fleet.deploy("w", "count = 2", &task).exits(0);
    let shell = |fleet: &Fleet, target| {
        fleet.run(&[
            "shell",
            target,
            "--",
            &format!("({facts}) | cmp - /tmp/own && tail -n 1 /tmp/own; exit 7"),
        ])
    };
    assert_says(&shell(&fleet, "w/1").exits(7).stdout, "live 1 /task");
    fleet.offer(1, &[]);
    assert_says(&shell(&fleet, "w/0/main").exits(7).stdout, "live 0 /task");
    shell(&fleet, "w/2").refuses("w/2 is not running");
    fleet.run(&["shell", "w/0", "-l", "root"]).refuses("that instance's host and user");
    fleet.add_user("ann", &["--can", "shell,deploy", "--hosts", "h*", "--as", "*"]);
    fleet.run_as("ann", &["shell", "w/0"]).refuses("there is no workload named w");
}

#[test]
fn all_of_a_sandbox_has_its_time_to_stop_and_dies_with_its_supervisor() {
    let mut fleet = Fleet::start(1);
    fs::create_dir(fleet.path("out")).unwrap();
    let volume = format!("volumes = ['{}:/out']", fleet.path("out").display());
    let slow = "command = '''(trap 'sleep 0.3; : >/out/stopped; exit' TERM; : >ready; while :; do sleep 0.05; done) & wait'''\nhealth.command = 'test -e ready'";
    fleet.deploy("w", "", &format!("{slow}\n{volume}")).exits(0);
    fleet.covey("workload stop w").exits(0);
    assert!(fleet.path("out/stopped").exists());

    let mark = format!("sleep 1000.{}", fleet.agent_process(1).id());
    fleet.deploy("w", "", &format!("command = 'setsid -f {mark}; : >ready; exec sleep 1000'\nhealth.command = 'test -e ready'")).exits(0);
    let is_marked = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|it| it.replace('\0', " ").trim() == mark)
    };
    let daemon = wait_for("its daemon", || {
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .flat_map(|it| it.file_name().into_string())
            .find(is_marked)
    });
    let parent_of = |pid: &str| {
        fs::read_to_string(format!("/proc/{pid}/stat"))
            .unwrap()
            .split(' ')
            .nth(3)
            .unwrap()
            .to_owned()
    };
    let supervisor = parent_of(&parent_of(&daemon));
    fleet.stop_agent_gently(1);
    kill(&supervisor);
    wait_until_dead(&daemon);
}
