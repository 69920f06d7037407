//! A job can do what its OS user could at a shell, and no more.

use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};

use crate::support::*;

const USER00: u32 = 61_000;

#[test]
fn a_user_cannot_read_replace_or_delete_roots_files_by_any_job_or_link() {
    let mut fleet = Fleet::start(2);
    if ![1, 2].iter().all(|&host| fleet.give_accounts(host, "auth = 'fleet'")) {
        return;
    }
    let roots = fleet.path("roots");
    let home = fleet.workdir(1);
    for folder in [&roots, &home, &fleet.workdir(2), &fleet.path("tree/folder")] {
        fs::create_dir_all(folder).unwrap();
    }
    for (name, mode) in [("private", 0o600), ("group", 0o660), ("public", 0o644)] {
        fs::write(roots.join(name), format!("root's {name} file")).unwrap();
        fs::set_permissions(roots.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    for (name, target) in [("link", roots.join("private")), ("folder", roots.clone())] {
        symlink(target, home.join(name)).unwrap();
    }
    for path in [home.join("link"), home.join("folder"), home.clone(), fleet.workdir(2)] {
        lchown(path, Some(USER00), Some(USER00)).unwrap();
    }
    ["tree/folder/public", "tree/link", "new"]
        .iter()
        .for_each(|it| fs::write(fleet.path(it), "new").unwrap());
    let before = describe_folder(&roots);
    let at = |name: &str| roots.join(name).display().to_string();
    let run =
        |args: &[&str]| fleet.run(&[&args[..1], &["-l", "user00", "--json"], &args[1..]].concat());

    let h1 = |name: &str| format!("h1:{name}");
    let attempts: [&[&str]; _] = [
        &["exec", "-w", "h1", "cat link"],
        &["exec", "-w", "h1", "cat folder/group"],
        &["exec", "-w", "h1", "echo new >folder/public"],
        &["exec", "-w", "h1", "rm folder/public"],
        &[
            "exec",
            "-w",
            "h1",
            "cat ../data1/key.pem || cat ../data1/enrolment.toml || ls ../data1/spool",
        ],
        &["exec", "-w", "h1", "kill -0 $PPID || cat /proc/$PPID/environ"],
        &["push", "-w", "h1", "new", &at("public")],
        &["push", "-w", "h1", "new", "folder/public"],
        &["push", "-w", "h1", "tree/", "folder/", "--delete"],
        &["push", "-w", "h1", "tree/", &at(""), "--atomic"],
        &["push", "-w", "h1", "new", "owned", "--owner", "root:root"],
        &["pull", "-w", "h1", &at("private"), "got"],
        &["pull", "-w", "h1", "folder/group", "got"],
        &["pull", "-w", "h1", "link", "got"],
        &["push", "-w", "h2", &h1("link"), "copy"],
        &["push", "-w", "h2", &h1("folder/"), "copy"],
        &["pull", "-w", "h2", &at("public"), &h1("folder")],
    ];
    for args in attempts {
        let ended = run(args).exits(1);
        assert!(
            ["ermission denied", "not permitted"].iter().any(|it| ended.stdout.contains(it)),
            "{args:?}: {ended:?}"
        );
    }

    // The user may make the next pushes, and they go no further than the links themselves.
    fs::copy(roots.join("private"), fleet.path("guess")).unwrap();
    let reused = run(&["push", "-w", "h1", "guess", "guessed", "--basis", &at("priv*")]).exits(0);
    assert!(reused.results()["h1"]["received_bytes"].as_u64() > Some(0));
    run(&["exec", "-w", "h1", "cat folder/public; rm guessed"]).exits(0);
    run(&["pull", "-w", "h1", "./", "links"]).exits(0);
    assert!(["link", "folder"].iter().all(|it| fleet.path("links/h1").join(it).is_symlink()));
    run(&["push", "-w", "h1", "tree/", "./", "--delete"]).exits(0);
    assert_eq!(describe_folder(&roots), before);
    assert_nowhere(&fleet, "root's private", &["roots", "guess"]);
    assert_nowhere(&fleet, "root's group", &["roots"]);
}
