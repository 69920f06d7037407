//! Uploads with a mode, folders as one tar, and steps that send them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use serde_json::json;

use crate::support::*;

fn make_tar(fleet: &Fleet) {
    make_tar_with(fleet, &[]);
}

fn make_tar_with(fleet: &Fleet, flags: &[&str]) {
    let mut tar = Command::new("tar");
    tar.args(flags);
    Process::spawn(tar.args(["-cf", "site.tar", "-C", "site", "."]).current_dir(fleet.path("")))
        .wait()
        .exits(0);
}

#[test]
fn an_upload_keeps_its_mode_and_a_tar_becomes_a_folder_that_a_step_can_send() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(1);
    let api = fleet.api("admin");
    let site = fleet.path("site");
    make_folder(&site, &[("bin/run", "#!/bin/sh"), ("empty/", ""), ("stale", "")]);
    fs::set_permissions(site.join("bin/run"), Permissions::from_mode(0o4750)).unwrap();
    symlink("../bin/run", site.join("bin/link")).unwrap();
    fs::hard_link(site.join("bin/run"), site.join("twin")).unwrap();
    fs::hard_link(site.join("bin/link"), site.join("bin/link2")).unwrap();
    for _ in 0..2 {
        make_tar(&fleet);
        api.json("/v1/files/site?unpack=tar", &["-T", "site.tar"]);
        _ = fs::remove_file(site.join("stale"));
    }
    api.json("/v1/files/tool?mode=755", &["-T", "site/bin/run"]);

    let flow = |text: &str| json!({"kind": "flow", "flow": text});
    let (_, events) = api.run(&flow("push -a --on-master site .; push -a --on-master tool ."));
    assert_says(&events, r#""flow":"ok""#);
    let copy = fleet.workdir(1);
    assert_eq!(
        paths_in(&copy),
        "site site/bin site/bin/link site/bin/link2 site/bin/run site/empty site/twin tool"
    );
    let metadata = |path| fs::metadata(copy.join(path)).unwrap();
    assert_eq!([metadata("site/bin/link").mode(), metadata("tool").mode()], [0o100750, 0o100755]);
    assert_eq!(metadata("site/twin").nlink(), 2);
    api.refuses("/v1/jobs", &["--json", &flow("push -a tool .").to_string()], 400, "--on-master");
}

#[test]
fn a_tar_that_is_cut_or_leads_outside_is_refused_and_leaves_the_last_upload_as_it_was() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(0);
    let api = fleet.api("admin");
    make_folder(&fleet.path("site"), &[("a", "first"), ("b", "second")]);
    make_tar(&fleet);
    api.json("/v1/files/site?unpack=tar", &["-T", "site.tar"]);
    let refuses = |cause| api.refuses("/v1/files/site?unpack=tar", &["-T", "site.tar"], 400, cause);

    let whole = fs::read(fleet.path("site.tar")).unwrap();
    for length in [0, 1026, 1536] {
        fs::write(fleet.path("site.tar"), &whole[..length]).unwrap();
        refuses("not a whole, uncompressed tar");
    }
    fs::File::create(fleet.path("site/holes")).unwrap().set_len(MIB as u64).unwrap();
    make_tar_with(&fleet, &["--sparse", "--format=pax"]);
    refuses("it is a sparse file in the pax format");
    make_tar_with(&fleet, &["--gzip"]);
    refuses("not a whole, uncompressed tar: it has a header that is cut short or not valid");
    let long_name = format!("--transform=s,a$,{},", "n".repeat(5000));
    make_tar_with(&fleet, &[&long_name]);
    refuses("its name is too long");
    symlink("../../../admin.toml", fleet.path("site/out")).unwrap();
    make_tar(&fleet);
    refuses("may lead out of the folder");
    api.refuses("/v1/files/tool?mode=4755", &["-T", "site/a"], 400, "from 400 to 777");
    let mut uploads = api.list("/v1/files", "path");
    uploads.sort();
    assert_eq!(uploads, ["site/a", "site/b"]);
}
