//! The builds for Linux: old systems, and users from NSS and PAM.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;
use crate::{built, compile};

/// Runs its arguments where every system call that came after Linux 3.10 is missing.
const OLD_KERNEL: &str = "
    #include <errno.h>
    #include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int main(int count, char **words) {
        struct sock_filter steps[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, SYS_finit_module, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}) || execvp(words[1], words + 1);
    }
";
/// CentOS 7's PAM links to libcap-ng and to NIS's library, which conda-forge lacks. Here they refuse everything.
const STUBS: &str = "
    void *capng_save_state(void) { return 0; }
    void capng_restore_state(void **state) {}
    int capng_have_capability(int which, unsigned capability) { return 0; }
    char *yperr_string() { return 0; }
    int yp_bind() { return 1; }
    int yp_unbind() { return 1; }
    int yp_master() { return 1; }
    int yp_match() { return 1; }
    int yp_get_default_domain() { return 1; }
";
/// A script whose arguments are CentOS 7's files, the fleet's folder, and what to run.
const CENTOS: &str = r#"
    set -e
    root=$1/root; mkdir -p "$root"; cd "$root"
    mkdir -p bin dev etc proc tmp usr/lib64 "./$1"; chmod 1777 tmp
    mount -t overlay -o "lowerdir=$1/stubs:$0/lib64:$0/usr/lib64" overlay usr/lib64; ln -sfn usr/lib64 lib64
    for it in /dev /proc "$1"; do mount --rbind "$it" "./$it"; done
    if [ -e "$1/etc1" ]; then cp -r "$1"/etc1/* etc; fi
    echo 'passwd: files' >etc/nsswitch.conf
    cp /bin/busybox bin; for it in sh id cat sleep; do ln -sf busybox bin/$it; done
    shift; exec chroot . "$@"
"#;

#[test]
fn both_builds_need_no_more_than_glibc_2_17() {
    for program in ["covey-linux-x86_64", "covey-linux-i686"].into_iter().filter_map(built) {
        let headers =
            Process::spawn(Command::new("objdump").arg("-p").arg(program)).wait().exits(0);
        let minor =
            |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
        assert_eq!(headers.stdout.split_whitespace().filter_map(minor).max(), Some(17));
        for library in headers.stdout.lines().filter_map(|it| it.trim().strip_prefix("NEEDED")) {
            let own = ["libc.", "libm.", "libdl.", "libpthread.", "librt.", "libutil.", "ld-linux"];
            assert!(own.iter().any(|it| library.trim().starts_with(it)), "it needs {library}");
        }
    }
}

#[test]
fn the_32_bit_build_has_users_and_passwords() {
    let Some(program) = built("covey-linux-i686") else { return };
    let mut fleet = Fleet::start(0);
    fleet.add_agent(1, vec![program.into()], &fleet.token(&[]));
    check_users(&mut fleet);
}

#[test]
fn the_64_bit_build_works_with_the_libraries_and_system_calls_of_centos_7() {
    let Some(program) = built("covey-linux-x86_64") else { return };
    let centos = in_repository("target/tools/centos7/x86_64-conda-linux-gnu/sysroot");
    if !needs("CentOS 7's libraries, from conda-forge", centos.exists())
        || !needs("root", is_root())
    {
        return;
    }
    let mut fleet = Fleet::start(0);
    fs::copy(program, fleet.path("covey")).unwrap();
    compile("cc", OLD_KERNEL, &fleet.path("old-kernel"), &["-static"]);
    fs::create_dir(fleet.path("stubs")).unwrap();
    for name in ["libcap-ng.so.0", "libnsl.so.1"] {
        compile("cc", STUBS, &fleet.path("stubs").join(name), &["-shared", "-nostdlib"]);
    }
    let words =
        ["/usr/bin/env", "PATH=/usr/sbin:/usr/bin:/bin", "unshare", "--mount", "sh", "-c", CENTOS];
    let paths = [centos, fleet.path(""), fleet.path("old-kernel"), fleet.path("covey")];
    let program = words.map(Into::into).into_iter().chain(paths.map(Into::into)).collect();
    fleet.add_agent(1, program, &fleet.token(&[]));
    check_users(&mut fleet);
    let maps = fs::read_to_string(format!("/proc/{}/maps", fleet.agent_process(1).id())).unwrap();
    assert_says(&maps, "libc-2.17.so");
    assert_says(&maps, "libnss_files-2.17.so");
}

/// A command, a push and a pull as another user, whose password PAM checks.
fn check_users(fleet: &mut Fleet) {
    fleet.wait_until_online(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    open_to_all(&fleet.workdir(1));
    let attempt = |password: &str, args: &[&str]| {
        fs::write(fleet.path("password"), password).unwrap();
        let flags = ["-a", "-l", "user00", "--password-file", "password"];
        fleet.run(&[&args[..1], &flags, &args[1..]].concat())
    };
    assert_says(&attempt("wrong", &["exec", "id"]).exits(1).stderr, "PAM refuses the password");
    assert_eq!(attempt(PASSWORD, &["exec", "id -u"]).exits(0).stdout, "h1: 61000\n");
    assert_says(
        &attempt(PASSWORD, &["exec", "-u", "0.3", "sleep 99 & sleep 99"]).stderr,
        "timeout",
    );

    make_folder(&fleet.path("tree"), &[("a/b", "text"), ("empty/", "")]);
    attempt(PASSWORD, &["push", "tree", "in/"]).exits(0);
    attempt(PASSWORD, &["push", "--delete", "tree", "in/"]).exits(0);
    attempt(PASSWORD, &["pull", "in/tree", "back"]).exits(0);
    assert_eq!(describe_folder(&fleet.path("back/h1/tree")), describe_folder(&fleet.path("tree")));
    let owner =
        std::os::unix::fs::MetadataExt::uid(&fleet.workdir(1).join("in").metadata().unwrap());
    assert_eq!(owner, 61000);
}

fn open_to_all(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o1777)).unwrap();
}
