//! Hosts that want an OS user's password: by PAM, and by a directory.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use covey_api::{Client, Profile};
use covey_spec::{JobSecrets, SecretString};
use rustix::pty::{self, OpenptFlags};

use crate::support::*;

/// Runs a job on h1, with this password if there is one.
fn attempt(fleet: &Fleet, user: &str, password: Option<&str>, args: &[&str]) -> Ended {
    fs::write(fleet.path("password"), format!("{}\n", password.unwrap_or_default())).unwrap();
    let flags = ["-w", "h1", "--json", "-l", user, "--password-file", "password"];
    fleet.run(&[&args[..1], &flags[..if password.is_some() { 7 } else { 5 }], &args[1..]].concat())
}

#[track_caller]
fn assert_denied(fleet: &Fleet, user: &str, password: Option<&str>, cause: &str) {
    let ended = attempt(fleet, user, password, &["exec", "touch ran"]).exits(1);
    assert_eq!(ended.statuses(), "h1 denied");
    assert_says(&ended.error_of("h1"), cause);
    assert!(!fleet.workdir(1).join("ran").exists());
}

fn open_workdir(fleet: &Fleet, host: u8) {
    fs::create_dir_all(fleet.workdir(host)).unwrap();
    fs::set_permissions(fleet.workdir(host), fs::Permissions::from_mode(0o1777)).unwrap();
}

#[test]
fn pam_checks_the_password_and_the_account_and_guesses_are_limited() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    open_workdir(&fleet, 1);
    fleet.run(&["ping", "-a"]).exits(0);
    assert_denied(&fleet, "user00", None, "needs the password of user00; give --ask-password");
    assert_denied(&fleet, "expired", Some(PASSWORD), "PAM refuses the account of expired");
    assert_denied(&fleet, "blank", Some("anything"), "PAM refuses the password of blank");
    assert_denied(&fleet, "root", Some(PASSWORD), "PAM refuses the password of root");
    attempt(&fleet, "blank", Some(""), &["exec", "true"]).refuses("the password is empty");
    let ran =
        attempt(&fleet, "user00", Some(PASSWORD), &["exec", "id -un; echo correct $0 horse; env"]);
    assert!(ran.exits(0).output("h1", "stdout").starts_with(b"user00\ncorrect /bin/sh horse\n"));
    assert_nowhere(&fleet, PASSWORD, &["password"]);

    fs::write(fleet.path("wrong"), "guess").unwrap();
    let guess = ["exec", "-a", "--json", "-l", "user00", "--password-file", "wrong", "true"];
    let errors = [(); 8].map(|()| fleet.spawn(&guess)).map(|it| it.wait().exits(1).error_of("h1"));
    let count = |part| errors.iter().filter(|it| it.contains(part)).count();
    assert_eq!((count("Authentication failure"), count("too many wrong passwords")), (5, 3));
    assert_denied(
        &fleet,
        "user00",
        Some(PASSWORD),
        "too many wrong passwords for user00; try again in",
    );
    assert_says(&fleet.audited("refusal"), "host h1: PAM refuses the password of user00");
    assert!(fleet.give_accounts(1, "auth = 'pam'"));
    assert_denied(&fleet, "user00", Some(PASSWORD), "too many wrong passwords for user00");
}

const CHECKS_PASSWORD: &str = "auth required pam_unix.so nodelay";

/// Replaces h1's PAM service, which then lets every account in unless these lines say otherwise.
fn write_stack(fleet: &Fleet, lines: &[&str]) {
    let text = lines.join("\n") + "\naccount required pam_permit.so\n";
    fs::write(fleet.path("etc1/pam.d/covey"), text).unwrap();
}

#[test]
fn pam_access_sees_a_job_as_coming_from_the_master() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    let rules = fleet.path("access.conf");
    let access = format!("account required pam_access.so accessfile={}", rules.display());
    // pam_rootok must not let the agent, which is root, past the account's checks either.
    write_stack(&fleet, &[CHECKS_PASSWORD, "account sufficient pam_rootok.so", &access]);
    fs::write(&rules, "+:ALL:LOCAL\n-:ALL:ALL\n").unwrap();
    assert_denied(&fleet, "user00", Some(PASSWORD), "PAM refuses the account of user00");
    let master = fleet.join_address().replace(":7440", "");
    fs::write(&rules, format!("+:user00:{master}\n-:ALL:ALL\n")).unwrap();
    attempt(&fleet, "user00", Some(PASSWORD), &["exec", "true"]).exits(0);
}

#[test]
fn a_stack_passes_only_if_it_has_checked_the_password() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    open_workdir(&fleet, 1);
    write_stack(&fleet, &["auth sufficient pam_rootok.so", CHECKS_PASSWORD]);
    assert_denied(&fleet, "user00", Some("guess"), "PAM refuses the password of user00");
    attempt(&fleet, "user00", Some(PASSWORD), &["exec", "true"]).exits(0);
    for stack in [
        &["auth required pam_permit.so"][..],
        &["auth sufficient pam_succeed_if.so user = user00", CHECKS_PASSWORD],
        &["auth sufficient pam_unix.so nodelay", "auth required pam_permit.so"],
        &["auth optional pam_unix.so nodelay", "auth required pam_succeed_if.so uid > 0"],
    ] {
        write_stack(&fleet, stack);
        assert_denied(&fleet, "user00", Some("guess"), "covey lets user00 in without one");
    }
}

/// The test of whether a stack needs the password is a failure, which pam_faillock counts.
#[test]
fn right_passwords_never_add_up_to_a_lockout() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    fs::create_dir(fleet.path("tallies")).unwrap();
    let faillock = format!("pam_faillock.so deny=2 dir={}", fleet.path("tallies").display());
    let before = format!("auth required {faillock} preauth");
    let failed = format!("auth [default=die] {faillock} authfail");
    // The two ways to clear the count that pam_faillock(8) gives.
    for (passed, clears) in [
        ("done", format!("account required {faillock}")),
        ("1", format!("auth sufficient {faillock} authsucc")),
    ] {
        let check = format!("auth [success={passed} default=bad] pam_unix.so nodelay");
        write_stack(&fleet, &[&before, &check, &failed, &clears]);
        for _ in 0..3 {
            attempt(&fleet, "user00", Some(PASSWORD), &["exec", "true"]).exits(0);
        }
    }
}

#[test]
fn both_ends_of_a_transfer_want_the_password() {
    let mut fleet = Fleet::start(2);
    if ![1, 2].iter().all(|&host| fleet.give_accounts(host, "auth = 'pam'")) {
        return;
    }
    for host in [1, 2] {
        open_workdir(&fleet, host);
    }
    let bytes = fleet.write_source(MIB);
    fs::copy(fleet.path("source"), fleet.workdir(2).join("file")).unwrap();
    for args in [
        ["push", "source", "a"],
        ["push", "h2:file", "b"],
        ["pull", "a", "got"],
        ["pull", "b", "h2:got"],
    ] {
        let ended = attempt(&fleet, "user00", None, &args).exits(1);
        assert_says(&ended.error_of("h1"), "needs the password of user00");
        attempt(&fleet, "user00", Some(PASSWORD), &args).exits(0);
    }
    for path in ["got/h1/a", "h2/got/h1/b"] {
        assert!(fs::read(fleet.path(path)).unwrap() == bytes, "{path}");
    }
    let as_root = ["push", "--source-user", "root", "h2:file", "c"];
    let ended = attempt(&fleet, "user00", Some(PASSWORD), &as_root).exits(1);
    assert_says(&ended.error_of("h1"), "h2: PAM refuses the password of root");
    assert_says(&fleet.audited("refusal"), "host h2: PAM refuses the password of root");
    fleet.run(&["audit", "reconcile"]).exits(0);
}

#[test]
fn a_password_that_is_asked_for_is_not_shown() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'pam'") {
        return;
    }
    let args = ["exec", "-a", "-l", "user00", "--ask-password", "id -un"];
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keys = fs::File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&keys).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&keys, flags).unwrap();
    let mut client = Command::new("setsid");
    client.arg("--ctty").arg(covey(&[]).get_program()).args(args);
    client.env("COVEY_PROFILE", fleet.path("master/admin.toml")).stdin(terminal);
    let exec = Process::spawn(&mut client);
    let mut shown = [0; "Password for user00: ".len()];
    keys.read_exact(&mut shown).unwrap();
    assert_eq!(&shown, b"Password for user00: ");
    writeln!(keys, "{PASSWORD}").unwrap();
    assert_eq!(exec.wait().exits(0).stdout, "h1: user00\n");
    keys.read_exact(&mut shown[..2]).unwrap();
    assert_eq!(&shown[..2], b"\r\n");
}

/// Seals an empty password, as a client with no check of its own would. Gives the host's denial.
fn send_empty_password(fleet: &Fleet) -> String {
    let client =
        Client::new(&Profile::load(&fleet.path("master/admin.toml")).unwrap(), None).unwrap();
    let job = serde_json::json!({"kind": "exec", "all": true, "run_as": "user00", "command": "true", "sealed": {"password": true}});
    let empty = JobSecrets { password: Some(SecretString(String::new())), ..JobSecrets::default() };
    let id = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let id = client
            .submit(&serde_json::from_value(job).unwrap(), "empty password")
            .await
            .unwrap()
            .id
            .unwrap();
        let seals = covey_api::seal_secrets(&empty, &client.seal_recipients(id).await.unwrap());
        client.send_seals(id, &seals.unwrap()).await.unwrap();
        id
    });
    fleet.run(&["job", "watch", "--json", &id.to_string()]).exits(1).error_of("h1")
}

/// Starts a directory that serves `ldaps` on port 7636, and StartTLS on 7389. Like many, it lets an
/// empty password bind.
fn start_directory(fleet: &Fleet) -> Option<Process> {
    needs("Debian's slapd", Path::new("/usr/sbin/slapd").exists()).then_some(())?;
    let ip = fleet.address(200, 0).ip();
    let certified = rcgen::generate_simple_self_signed([ip.to_string()]).unwrap();
    let folder = fleet.path("ldap");
    fs::create_dir_all(folder.join("db")).unwrap();
    let at = folder.display();
    let config = format!(
        "include /etc/ldap/schema/core.schema\nallow bind_anon_dn\n\
         TLSCertificateFile {at}/ca.pem\nTLSCertificateKeyFile {at}/key.pem\n\
         modulepath /usr/lib/ldap\nmoduleload back_mdb\n\
         database mdb\nsuffix o=test\ndirectory {at}/db\n"
    );
    let entries = "dn: o=test\nobjectClass: organization\no: test\n\n\
        dn: cn=user00,o=test\nobjectClass: person\ncn: user00\nsn: a\nuserPassword: from the directory\n";
    let [certificate, key] = [certified.cert.pem(), certified.signing_key.serialize_pem()];
    for (name, text) in
        [("ca.pem", &*certificate), ("key.pem", &key), ("conf", &config), ("ldif", entries)]
    {
        fs::write(folder.join(name), text).unwrap();
    }
    let command = |program, args: &[&str]| {
        Process::spawn(Command::new(program).args(["-f", "conf"]).args(args).current_dir(&folder))
    };
    command("/usr/sbin/slapadd", &["-l", "ldif"]).wait().exits(0);
    let slapd = command(
        "/usr/sbin/slapd",
        &["-d", "stats", "-h", &format!("ldaps://{ip}:7636 ldap://{ip}:7389")],
    );
    wait_for("slapd", || TcpStream::connect((ip, 7389)).ok());
    Some(slapd)
}

#[test]
fn a_directory_checks_the_password_and_only_over_tls_that_is_trusted() {
    let mut fleet = Fleet::start(1);
    let Some(slapd) = start_directory(&fleet) else { return };
    let ip = fleet.address(200, 0).ip();
    let right = Some("from the directory");
    let [own, other] = ["ldap/ca.pem", "master/ca.pem"].map(|it| fleet.path(it));
    let policy = |url: &str, ca: &Path| {
        format!("auth = 'ldap'\n[ldap]\nurl = '{url}'\nbind_dn = 'cn={{user}},o=test'\nca = {ca:?}")
    };
    let urls = [format!("ldaps://{ip}:7636"), format!("ldap://{ip}:7389")];
    open_workdir(&fleet, 1);
    for url in &urls {
        if !fleet.give_accounts(1, &policy(url, &other)) {
            return;
        }
        assert_denied(&fleet, "user00", right, "invalid peer certificate");
    }
    assert!(!slapd.stderr().contains("BIND"));
    for url in &urls {
        assert!(fleet.give_accounts(1, &policy(url, &own)));
        attempt(&fleet, "user00", right, &["exec", "true"]).exits(0);
        assert_denied(
            &fleet,
            "user00",
            Some(PASSWORD),
            "the directory refuses the password of user00",
        );
        assert_denied(&fleet, "blank", right, "the directory refuses the password of blank");
        assert_denied(&fleet, "user00", None, "needs the password of user00");
        attempt(&fleet, "user00", Some(""), &["exec", "true"]).refuses("the password is empty");
    }
    assert_says(&send_empty_password(&fleet), "its secrets were not sealed for this job and host");
    drop(slapd);
    // A directory that is down counts against no one.
    for _ in 0..6 {
        assert_denied(&fleet, "user00", right, "cannot check the password of user00: ldap://");
    }
}
