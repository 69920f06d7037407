//! What is particular to Windows. Wine has neither PowerShell nor Cygwin, so a program that prints its
//! arguments stands in for each.

use std::fs;

use crate::support::*;
use crate::wine::Wine;

/// A program that reads its command line as every program from Microsoft's compiler does.
const ECHO: &str = r#"
    #include <windows.h>
    #include <stdio.h>
    int wmain(int count, wchar_t **words) {
        if (count > 1 && !wcscmp(words[1], L"sleep")) Sleep(INFINITE);
        if (count > 1 && !wcscmp(words[1], L"oem")) return fputs("caf\x82\n", stdout) < 0;
        if (count > 1 && !wcscmp(words[1], L"cat")) for (int c; (c = getchar()) != EOF;) putchar(c);
        for (int at = 1; at < count; at++) {
            char text[4096];
            WideCharToMultiByte(CP_UTF8, 0, words[at], -1, text, sizeof text, 0, 0);
            printf("[%s]", text);
        }
        return 0;
    }
"#;

/// `h1` is a service on Windows, and its relative paths start at `C:\work`.
struct Rig {
    wine: Wine,
    fleet: Fleet,
}

#[test]
fn on_64_bits() {
    check("x86_64");
}

#[test]
fn on_32_bits() {
    check("i686");
}

/// A new Wine takes long to start, so these share one.
fn check(arch: &'static str) {
    let Some(wine) = Wine::start(arch) else { return };
    let rig = Rig { wine, fleet: Fleet::start(0) };
    rig.wine.compile(ECHO, &rig.wine.path("my tools/echo.exe"), &["-municode"]);
    the_service_is_installed(&rig);
    arguments_arrive_as_they_were_given(&rig);
    scripts_are_known_by_their_extension(&rig);
    output_is_made_utf_8(&rig);
    a_task_ends_with_all_that_it_started(&rig);
    a_user_must_be_able_to_log_on(&rig);
    drive_paths_work_and_bad_names_are_refused(&rig);
    the_client_works(&rig);
    a_task_outlives_the_service(&rig);
}

impl Rig {
    #[track_caller]
    fn job(&self, kind: &str, args: &[&str]) -> Ended {
        self.fleet.run(&[&[kind, "-w", "h1", "--json"], args].concat())
    }

    #[track_caller]
    fn printed(&self, args: &[&str]) -> String {
        String::from_utf8(self.job("exec", args).exits(0).output("h1", "stdout")).unwrap()
    }

    #[track_caller]
    fn fails(&self, kind: &str, args: &[&str], cause: &str) {
        assert_says(&self.job(kind, args).exits(1).error_of("h1"), cause);
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.fleet.path(name).parent().unwrap()).unwrap();
        fs::write(self.fleet.path(name), text).unwrap();
    }
}

const TOOL: &str = r"C:\my tools\echo.exe";

fn the_service_is_installed(Rig { wine, fleet }: &Rig) {
    let join = fleet.join_address();
    let listen = fleet.address(1, 7442).to_string();
    let install = ["service", "install", "--name", "h1", "--workdir", r"C:\work"];
    let install = [&install[..], &["--join", &join, "--listen", &listen, "--token"]].concat();
    let other = fleet.token(&["--names", "h2"]);
    wine.covey(&[&install[..], &[&other]].concat()).refuses("the token is only for h2");
    wine.covey(&[&install[..], &[&fleet.token(&[])]].concat()).exits(0);
    fleet.wait_until_online(1);
    assert!(wine.path("Program Files/Covey/covey.exe").exists());
    assert_says(
        &fs::read_to_string(wine.path("ProgramData/Covey/agent.log")).unwrap(),
        "connected",
    );
    assert_eq!(file_containing(&wine.path("ProgramData/Covey"), b"covey1_", &[]), None);
}

fn arguments_arrive_as_they_were_given(rig: &Rig) {
    let words = ["", "a b", r#"say "hi""#, r"ends\", r#"\\"\"#, "%PATH%", "a&b|c^", "*", "目录 é"];
    let expected = words.map(|word| format!("[{word}]")).concat();
    assert_eq!(rig.printed(&[&["--argv", "--", TOOL], &words[..]].concat()), expected);
    assert_eq!(
        rig.printed(&["--env", "A=b c", "echo %A% %COVEY_HOST%& cd"]),
        "b c h1\r\nC:\\work\r\n"
    );
    assert_eq!(rig.printed(&["--cwd", "C:/my tools", r#"".\echo.exe" "a b" c"#]), "[a b][c]");
    assert_eq!(rig.job("exec", &["exit 7"]).exits(1).results()["h1"]["exit_code"], 7);
    rig.fails("exec", &["--argv", "--", "absent"], "absent");
    rig.fails("exec", &["echo a\necho b"], "use --script");

    rig.write("input", "piped");
    let mut piped = rig.fleet.client(&["exec", "-a", "--argv", "--", TOOL, "cat"]);
    piped.stdin(fs::File::open(rig.fleet.path("input")).unwrap());
    assert_eq!(Process::spawn(&mut piped).wait().exits(0).stdout, "h1: piped[cat]\n");
}

fn scripts_are_known_by_their_extension(rig: &Rig) {
    let tool = rig.wine.path(&TOOL[3..].replace('\\', "/"));
    assert_eq!(rig.printed(&["--script", tool.to_str().unwrap(), "--", "a b"]), "[a b]");
    for name in ["a.bat", "A.CMD"] {
        rig.write(name, &format!("@echo off\ngoto end\necho no\n:end\n\"{TOOL}\" %1 %2\n"));
        assert_eq!(rig.printed(&["--script", name, "--", "a b", "c&echo d"]), "[a b][c&echo d]");
    }
    rig.write("a.sh", "echo hello");
    rig.write("a.ps1", "'hello'");
    rig.fails("exec", &["--script", "a.sh"], "this host has no bash");
    rig.fails("exec", &["--script", "/bin/true"], "it is not for Windows");

    for name in ["shells/powershell.exe", "unix/bash.exe", "unix/cygwin1.dll"] {
        fs::create_dir_all(rig.wine.path(name).parent().unwrap()).unwrap();
        fs::copy(&tool, rig.wine.path(name)).unwrap();
    }
    let run =
        |name| rig.printed(&["--env", r"PATH=C:\shells;C:\unix", "--script", name, "--", "a b"]);
    let powershell = run("a.ps1");
    let bash = run("a.sh");
    assert!(
        powershell.contains("[Bypass][-File][C:") && powershell.ends_with("a.ps1][a b]"),
        "{powershell}"
    );
    assert!(bash.ends_with("a.sh][a b]"), "{bash}");

    // Any user may make this folder.
    fs::create_dir_all(rig.wine.path("bin")).unwrap();
    fs::write(rig.wine.path("bin/bash.bat"), "@echo planted").unwrap();
    rig.write("b.sh", "#!/bin/bash\n");
    assert!(run("b.sh").ends_with("b.sh][a b]"));
}

fn output_is_made_utf_8(rig: &Rig) {
    assert_eq!(rig.printed(&["--argv", "--", TOOL, "oem"]), "café\r\n");
    assert_eq!(
        rig.printed(&["--env", "COVEY_CODE_PAGE=866", "--argv", "--", TOOL, "oem"]),
        "cafВ\r\n"
    );
    assert_eq!(rig.printed(&["echo é"]), "é\r\n");
}

fn a_task_ends_with_all_that_it_started(rig: &Rig) {
    let mark = format!("mark-{}", rig.fleet.join_address());
    let command = format!(r#"start "" /b "{TOOL}" sleep {mark}-%A% & "{TOOL}" sleep {mark}-%A%"#);
    let job = rig.fleet.spawn(&["exec", "-a", "--json", "--env", "A=x", &command]);
    let are = |count| (processes_naming(&format!("{mark}-x")) == count).then_some(());
    wait_for("both programs to start", || are(2));
    rig.fleet.run(&["job", "cancel", &job.job_id()]).exits(0);
    assert_eq!(job.wait().statuses(), "h1 cancelled");
    wait_for("both programs to end", || are(0));
    assert_eq!(
        rig.job("exec", &["-u", "1", "--argv", "--", TOOL, "sleep"]).statuses(),
        "h1 timeout"
    );
}

/// Wine has one user, and takes any password, so the logon itself cannot be tried.
fn a_user_must_be_able_to_log_on(rig: &Rig) {
    rig.fails("exec", &["-l", "stranger", "cd"], "there is no user named stranger");
    rig.fails("exec", &["-l", "Administrators", "cd"], "cannot log on");
}

fn drive_paths_work_and_bad_names_are_refused(rig: &Rig) {
    rig.write("site/a b/page", "one");
    rig.write("site/old", "");
    rig.job("push", &["site/", r"C:\srv\{host}\site"]).exits(0);
    fs::remove_file(rig.fleet.path("site/old")).unwrap();
    rig.write("site/a b/page", "other");
    let pushed = rig.job("push", &["--delete", "site/", "C:/SRV/h1/site"]).exits(0);
    assert_eq!(names_in(&rig.wine.path("srv/h1/site")), ["a b"], "{}", pushed.stdout);
    rig.job("pull", &[r"c:\srv\h1\site\a b\page", "back"]).exits(0);
    assert_eq!(fs::read(rig.fleet.path("back/h1/page")).unwrap(), b"other");

    for (name, flaw) in [
        ("a:b", "has ':'"),
        ("nul.txt", "device NUL"),
        ("end.", "ends in a dot"),
        ("PAGE", "only in case"),
    ] {
        rig.write(&format!("site/a b/{name}"), "bad");
        rig.fails("push", &["site/", r"C:\srv\h1\site"], flaw);
        fs::remove_file(rig.fleet.path(&format!("site/a b/{name}"))).unwrap();
    }
    rig.fails("push", &["input", r"C:\srv\what?"], "has '?'");
    rig.fails("push", &["input", r"Q:\input"], "Q:");
    assert_eq!(fs::read(rig.wine.path("srv/h1/site/a b/page")).unwrap(), b"other");
    assert_eq!(names_in(&rig.wine.path("srv/h1")), ["site"]);
}

fn the_client_works(Rig { wine, fleet }: &Rig) {
    fs::copy(fleet.path("master/admin.toml"), wine.path("admin.toml")).unwrap();
    let run = |args: &[&str]| wine.covey(&[&["--profile", r"C:\admin.toml"], args].concat());
    assert_says(&run(&["exec", "-a", "echo hello"]).exits(0).stdout, "h1: hello");
    run(&["push", "-a", r"C:\my tools", r"C:\copy\"]).exits(0);
    run(&["pull", "-a", r"C:\copy\my tools", r"C:\back"]).exits(0);
    assert_eq!(names_in(&wine.path("back/h1/my tools")), ["echo.exe"]);
}

fn a_task_outlives_the_service(rig @ Rig { wine, fleet }: &Rig) {
    rig.write(
        "wait.bat",
        "@echo off\necho began\n:again\nif not exist go goto again\necho ended\n",
    );
    let job = fleet.spawn(&["exec", "-a", "-N", "--script", "wait.bat"]);
    job.wait_until_it_says("began");
    wine.covey(&["service", "remove"]).exits(0);
    fleet.wait_until_online(0);
    assert_says(&wine.covey(&["service", "install"]).exits(0).stderr, "already enrolled as h1");
    fs::write(wine.path("work/go"), "").unwrap();
    assert_eq!(job.wait().exits(0).stdout, "began\r\nended\r\n");
}
