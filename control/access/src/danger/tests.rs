use covey_spec::Script;

use super::*;

fn rules_met(guard: &RuleSet, program: &Program, script: &str) -> String {
    let findings = guard.check(&CommandText::of(program, script.as_bytes()));
    Vec::from_iter(findings.iter().map(|it| format!("{} {:?}", it.rule, it.action))).join(", ")
}

#[track_caller]
fn check(expected: &str, commands: &[&str]) {
    for &command in commands {
        assert_eq!(
            rules_met(&RuleSet::default(), &Program::Shell(command.into()), ""),
            expected,
            "{command}"
        );
    }
}

#[test]
fn slips_are_caught_however_they_are_wrapped() {
    check(
        "remove-system Block",
        &[
            "rm -rf /",
            "rm -fr /*",
            "rm -r -f //",
            "/bin/rm --recursive /etc/",
            "rm -rf / tmp/old",
            "rm -rf ~",
            "cd /tmp && sudo -u root rm -Rf '/usr'",
            "rm -rf \"$HOME\"/*",
            "rm -rf /tmp/../var",
            "find / -delete",
        ],
    );
    check("remove-variable Warn", &["rm -rf $DIR/", "rm -rf \"${DIR}\"/*"]);
    check("format Block", &["mkfs /dev/sdb", "mkfs.ext4 -q /dev/sdb1", "wipefs -af /dev/sdb"]);
    check(
        "overwrite-device Block",
        &["dd if=/dev/zero of=/dev/sda bs=1M", "cat image >/dev/nvme0n1", "> /dev/sda"],
    );
    check("own-system Block", &["chmod -R 777 /", "chown -R app: /etc"]);
    check("kill-all Block", &["kill -9 -1"]);
    check(
        "reboot Block",
        &[
            "reboot",
            "\\reboot",
            "sleep 1; shutdown -r now",
            "systemctl --force reboot",
            "init 6",
            "(reboot)",
            "if true; then reboot; fi",
            "A=1 nohup timeout -s KILL 5 reboot &",
            "echo \"$(reboot)\"",
            "echo `reboot`",
            "bash -lc 'sh -c \"reboot\"'",
            "eval reboot",
            "true\nreboot",
            "sudo \\\n reboot",
            "2>/dev/null reboot",
            "bash <<EOF\nreboot\nEOF",
            "cat <<-EOF\n\tx\n\tEOF\nreboot",
            "case $1 in a) reboot;; esac",
            "echo $((1 << 4))\nreboot",
        ],
    );
}

#[test]
fn everyday_commands_pass() {
    check(
        "",
        &[
            "rm -rf ./build",
            "rm -rf /tmp/build /var/cache/app/*",
            "rm -f /etc",
            "rm -rf ~/old",
            "rm -rf ''",
            "rm -rf \"${DIR:?}\"/*",
            "rm -rf $(pwd)/out",
            "find /var -name '*.old' -delete",
            "grep reboot log",
            "last reboot",
            "echo 'rm -rf /'",
            "echo \"done; reboot\"",
            "ls # reboot",
            "man mkfs",
            "mkfs.ext4 --help",
            "command -v reboot",
            "shutdown -c",
            "systemctl status reboot.target",
            "dd if=/dev/sda of=/dev/null",
            "dd if=/dev/zero of=swap",
            "make >/dev/null 2>&1",
            "echo x >/dev/stderr",
            "wipefs /dev/sdb",
            "chmod -R 755 /srv/app",
            "chmod -R go-rwx ~",
            "kill -1 123",
            "cat <<'EOF' >note\nreboot\nEOF\nls",
            "reboot() { echo no; }",
            "case $1 in reboot) echo no;; esac",
            "steps=(reboot halt)",
            "wc -l </dev/sda",
        ],
    );
}

#[test]
fn scripts_words_and_a_fleets_own_rules_are_checked() {
    let rule = |name: &str, pattern: Option<&str>, action| Rule {
        name: name.into(),
        pattern: pattern.map(Into::into),
        action,
    };
    let own = [
        rule("drop", Some("(?i)drop database"), RuleAction::Block),
        rule("reboot", None, RuleAction::Warn),
    ];
    let guard = RuleSet::new(&own).unwrap();
    let script = |text: &str| {
        let runner = Runner::recognise("a", text.as_bytes()).unwrap();
        let script = Script { name: "a".into(), size_bytes: 0, blake3: Default::default(), runner };
        rules_met(&guard, &Program::Script(script, Vec::new()), text)
    };
    assert_eq!(script("#!/usr/bin/env bash\n# drop database\nreboot"), "reboot Warn");
    assert_eq!(script("#!/usr/bin/env -S bash -e\nreboot"), "reboot Warn");
    assert_eq!(script("#!/usr/bin/python3\nreboot = 1\nsql('DROP DATABASE a')"), "drop Block");
    let argv =
        |words: [&str; 3]| rules_met(&guard, &Program::Argv(words.map(Into::into).into()), "");
    assert_eq!([argv(["sh", "-c", "mkfs a"]), argv(["echo", ";", "mkfs"])], ["format Block", ""]);
    for bad in [
        rule("a", None, RuleAction::Warn),
        rule("a", Some("("), RuleAction::Warn),
        rule("reboot", Some("a"), RuleAction::Warn),
    ] {
        assert!(RuleSet::new(&[bad]).is_err());
    }
}

#[test]
fn any_text_is_scanned_to_its_end() {
    let parts = [
        "(", ")", "$(", "`", "'", "\"", "\\", "<<", "a", " ", "\n", "sh -c ", "eval ", "sudo -u",
        ">", "#", "é",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let noise =
            String::from_iter((0..rng.usize(..40)).map(|_| parts[rng.usize(..parts.len())]));
        let found = rules_met(&RuleSet::default(), &Program::Shell(format!("reboot; {noise}")), "");
        assert_eq!(found, "reboot Block", "{noise}");
    }
    check("", &[&"$(".repeat(100_000), &"eval ".repeat(10_000)]);
    check("", &[&("a ".repeat(260_000) + &"<<a".repeat(170_000))]);
}

#[test]
fn a_named_home_and_the_larger_system_folders_count() {
    check(
        "remove-system Block",
        &[
            "rm -rf /home/ada/",
            "rm -rf ~ada",
            "rm -rf /usr/bin",
            "rm -r /var/lib/*",
            "rm -r /home/*/*",
        ],
    );
    check(
        "",
        &[
            "rm -rf /home/ada/build /home/*/.cache",
            "chown -R ada /home/*/.ssh",
            "rm -rf ~ada/tmp /var/lib/app",
            "chown -R ada /home/ada",
        ],
    );
}

#[test]
fn slips_on_windows_are_caught_too() {
    check(
        "remove-system Block",
        &[
            r"RD /S /Q C:\",
            r#"cd x & rmdir /s/q "C:\Program Files""#,
            r"del /s /q %SystemRoot%\*.*",
            r#"powershell -NoProfile -Command "Remove-Item -Recurse -Force $env:windir""#,
        ],
    );
    check("format Block", &["format D: /q /y", "powershell Format-Volume -DriveLetter D"]);
    check("reboot Block", &["SHUTDOWN.EXE /r /t 0", "cmd /c shutdown /s", "pwsh -c Stop-Computer"]);
    check(
        "",
        &[r"rd /s /q C:\app\old", r"del C:\*.log", "shutdown /a", "echo format C:", "rmdir /srv"],
    );
    let runner = Runner::recognise("a.ps1", b"x").unwrap();
    let script = Script { name: "a.ps1".into(), size_bytes: 0, blake3: Default::default(), runner };
    let met = |text| rules_met(&RuleSet::default(), &Program::Script(script.clone(), vec![]), text);
    assert_eq!(met("if ($due) { Restart-Computer -Force }"), "reboot Block");
    assert_eq!(met("# then; Restart-Computer\nGet-Date"), "");
}
