//! The manual's commands, run as they are written. `manual.sh` has the fleet that they speak of.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::*;

/// `postgres.rs` runs the commands of the first of these pages, and `make test-install` those of the others.
const FOLLOWED_ELSEWHERE: [&str; 4] = ["databases", "bootstrap", "first-fleet", "install"];

/// Runs a page's shell blocks, and the last column of the tables for newcomers, in one shell.
fn follow(page: &str) {
    let folder = tempfile::tempdir().unwrap();
    let page = format!("docs/{}.md", page.replace('_', "-"));
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let mut copy = Command::new("cp");
    copy.arg("-r").args(["examples", "tests/docs/manual.sh"].map(in_repository));
    assert!(copy.arg(folder.path()).status().unwrap().success());
    write_stripped_covey(&folder.path().join("covey"));

    write("first.toml", blocks_of(&page, "toml").first().map_or("", String::as_str));
    write("commands", &commands_of(&page));
    let Some(machine) = Machine::alone(folder.path(), "laptop", "echo up; exec sleep infinity")
    else {
        return;
    };
    machine.first.wait_until_it_says("up");
    machine.run("exec bash /mnt/manual.sh").exits(0);
}

fn commands_of(page: &str) -> String {
    let text = fs::read_to_string(in_repository(page)).unwrap();
    let last_cells = text.lines().filter_map(|row| row.strip_suffix("` |")?.rsplit_once("| `"));
    let in_tables = last_cells.filter(|_| page.ends_with("coming-from.md"));
    let in_tables = in_tables.map(|(_, command)| command.replace(r"\|", "|") + "\n");
    blocks_of(page, "sh").into_iter().chain(in_tables).collect()
}

macro_rules! pages {
    ($($page:ident)*) => {
        const FOLLOWED: &[&str] = &[$(stringify!($page)),*];
        $(#[test]
        fn $page() {
            follow(stringify!($page));
        })*
    };
}
pages!(access api artifacts batches coming_from console exec hosts incidents jobs monitoring operations policy releasing schedules secrets security services shell streams syncs transfers zones);

fn pages() -> Vec<(String, String)> {
    let names = names_in(&in_repository("docs"));
    let names = names.iter().filter_map(|name| name.strip_suffix(".md"));
    names.map(|name| (name.into(), format!("docs/{name}.md"))).collect()
}

#[test]
fn every_page_that_has_commands_is_followed() {
    for (name, page) in pages() {
        let is_followed =
            FOLLOWED.contains(&&*name.replace('-', "_")) || FOLLOWED_ELSEWHERE.contains(&&*name);
        assert_eq!(is_followed, !commands_of(&page).is_empty(), "{page}");
    }
}

#[test]
fn every_synopsis_has_the_flags_that_its_command_has() {
    let blocks = pages().into_iter().flat_map(|(_, page)| blocks_of(&page, "text"));
    let synopses =
        blocks.flat_map(|it| Vec::from_iter(it.split("covey ").skip(1).map(String::from)));
    let mut count = 0;
    for synopsis in synopses {
        let is_name =
            |word: &&str| word.chars().all(|c| c.is_ascii_lowercase()) && *word != "selection";
        let names = Vec::from_iter(synopsis.split(' ').take_while(is_name));
        let help = Process::spawn(covey(&names).arg("--help")).wait().exits(0).stdout;
        let words = synopsis.split([' ', '\n', '[', ']']);
        for flag in words.filter(|it| it.starts_with('-') && *it != "--") {
            assert!(
                help.split_whitespace().any(|it| it.trim_end_matches(',') == flag),
                "{names:?} has no {flag}"
            );
            count += 1;
        }
    }
    assert!(count > 40, "only {count} flags were found");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_are_there() {
    for page in pages().into_iter().map(|it| it.1).chain(["README.md".into()]) {
        let path = in_repository(&page);
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).map(|it| it.split_once(')').unwrap().0);
        for link in links.filter(|it| !it.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { path.clone() } else { path.parent().unwrap().join(file) };
            let has_heading = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && words.replace(|c: char| !c.is_alphanumeric() && c != '-', "") == anchor
            };
            let is_there = match anchor {
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(|it| it.lines().any(has_heading)),
            };
            assert!(is_there, "{page} links to {link}");
        }
    }
}

#[test]
fn completions_and_man_pages_have_the_commands() {
    let script = r#"
        eval "$("$0" completions bash)"
        COMP_WORDS=(covey push --li) COMP_CWORD=2; _covey covey --li push; echo "${COMPREPLY[@]}"
    "#;
    let mut bash = Command::new("bash");
    let completed = Process::spawn(bash.args(["-c", script]).arg(covey(&[]).get_program())).wait();
    assert_eq!(completed.exits(0).stdout, "--limit-rate --link-dest --live\n");
    for shell in ["zsh", "fish", "powershell", "elvish"] {
        assert_says(
            &Process::spawn(&mut covey(&["completions", shell])).wait().exits(0).stdout,
            "bootstrap",
        );
    }
    Process::spawn(&mut covey(&["completions", "csh"])).wait().refuses("bash");

    let folder = tempfile::tempdir().unwrap();
    Process::spawn(covey(&["man"]).arg(folder.path())).wait().exits(0);
    let page = fs::read_to_string(folder.path().join("covey-job-retry.1")).unwrap();
    for part in [
        r"include\-lost",
        "COVEY_PROFILE",
        "retry [OPTIONS] <ID>",
        ".SH EXAMPLES\n.nf\ncovey job retry",
    ] {
        assert_says(&page, part);
    }
}
