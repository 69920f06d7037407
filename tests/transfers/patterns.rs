//! Patterns choose the same files as they do in rsync.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use covey_chunking::{Filter, FilterError, FilterRules};

use crate::support::*;

const FOLDERS: [&str; 5] = ["a", "b", "ab", "site", "a.log"];
const FILES: [&str; 12] =
    ["a", "b", "b.log", ".c", "A1", "é", "{a,b}", "a*", r"a\b", "[a]", "-", "a b"];
#[rustfmt::skip]
const PIECES: [&str; 40] = [
    "a", "a", "b", "b", "ab", "site", ".log", ".", "é", "-", " ", "{a,b}",
    "/", "/", "/", "/", "*", "*", "*", "**", "**", "/**/", "***", "/***", "?", "??",
    "[ab]", "[!a]", "[^a-b]", "[]a-]", "[a/]", "[b-a]", r"[\[]", "[[:upper:]]", "[[:punct:]b]", "[",
    "]", r"\", r"\*", r"\[",
];

/// Three levels of folders, with some of [`FILES`] in each.
fn make_varied_tree(folder: &Path, depth: u32, random: &mut fastrand::Rng) {
    fs::create_dir_all(folder).unwrap();
    for name in FOLDERS {
        if depth < 3 && random.u32(..5) > depth {
            make_varied_tree(&folder.join(name), depth + 1, random);
        }
    }
    for path in FILES.map(|name| folder.join(name)) {
        if !path.exists() && random.bool() {
            fs::write(path, "").unwrap();
        }
    }
}

fn generate_patterns(random: &mut fastrand::Rng) -> Vec<String> {
    let count = if random.u32(..4) == 0 { random.usize(2..5) } else { 1 };
    let pattern = |_| {
        let start = ["", "", "", "", "", "/", "/site/", "+ ", "- "][random.usize(..9)];
        let pieces = (0..random.usize(1..5)).map(|_| PIECES[random.usize(..PIECES.len())]);
        let pattern = start.to_owned() + &String::from_iter(pieces);
        if random.u32(..40) == 0 { "!".into() } else { pattern }
    };
    (0..count).map(pattern).collect()
}

fn exclude_flags(patterns: &[impl AsRef<str>]) -> Vec<String> {
    patterns.iter().map(|it| format!("--exclude={}", it.as_ref())).collect()
}

fn rsync(folder: &Path, patterns: &[impl AsRef<str>], words: &[&str]) -> String {
    let mut rsync = tool("rsync").unwrap();
    let ended =
        rsync.current_dir(folder).args(exclude_flags(patterns)).args(words).output().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    String::from_utf8(ended.stdout).unwrap()
}

/// The paths that rsync would send from inside `site`. `None` if it leaves out `site` itself.
fn sent_by_rsync(folder: &Path, source: &str, patterns: &[String]) -> Option<BTreeSet<String>> {
    let listed = rsync(folder, patterns, &["-r8", "--list-only", source]);
    // A line has the mode, size, date and time, in columns, and then the path.
    let paths = listed.lines().map(|line| &line[line.find(':').unwrap() + ":MM:SS ".len()..]);
    let inside =
        paths.skip(1).map(|path| if source == "site" { &path["site/".len()..] } else { path });
    (!listed.is_empty()).then(|| inside.map(String::from).collect())
}

fn collect_taken(root: &Path, folder: &Path, filter: &Filter, taken: &mut BTreeSet<String>) {
    for name in names_in(&root.join(folder)) {
        let path = folder.join(name);
        let is_folder = root.join(&path).is_dir();
        if filter.takes(path.as_os_str().as_encoded_bytes(), is_folder) {
            taken.insert(path.display().to_string());
            collect_taken(root, &path, filter, taken);
        }
    }
}

/// Says whether the patterns of this seed left anything out. `everything` is what no pattern does.
fn compare_with_rsync(folder: &Path, seed: u64, everything: &BTreeSet<String>) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let patterns = generate_patterns(&mut random);
    let (source, name) = if random.bool() { ("site", "site") } else { ("site/", "") };
    let rules = FilterRules { exclude: patterns.clone(), ..FilterRules::default() };
    let expected = sent_by_rsync(folder, source, &patterns);
    match Filter::new(&rules).and_then(|it| it.in_folder(name.as_bytes())) {
        Ok(filter) => {
            let mut taken = BTreeSet::new();
            collect_taken(&folder.join("site"), Path::new(""), &filter, &mut taken);
            assert_eq!(Some(&taken), expected.as_ref(), "seed {seed}: {source} {patterns:?}");
            return taken != *everything;
        }
        Err(error @ FilterError::ExcludesSource { .. }) => {
            assert_eq!(expected, None, "seed {seed}: {error}");
        }
        // Any other pattern is refused only if it has no effect in rsync.
        Err(error) if patterns.len() == 1 => {
            assert_eq!(expected.as_ref(), Some(everything), "seed {seed}: {error}");
        }
        Err(_) => {}
    }
    false
}

#[test]
fn generated_patterns_take_what_rsync_takes() {
    const SEEDS: u64 = 800;
    // rsync spends most of a short run asleep.
    const THREADS: u64 = 8;
    if tool("rsync").is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    make_varied_tree(&folder.join("site"), 0, &mut fastrand::Rng::with_seed(1));
    let everything = &sent_by_rsync(folder, "site/", &[]).unwrap();
    let selective: usize = std::thread::scope(|scope| {
        let count_from = |first| {
            let seeds = (first..SEEDS).step_by(THREADS as usize);
            scope.spawn(move || {
                seeds.filter(|&it| compare_with_rsync(folder, it, everything)).count()
            })
        };
        let threads = Vec::from_iter((0..THREADS).map(count_from));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(selective as u64 > SEEDS / 8, "only {selective} cases left anything out");
}

/// Pushes `source` with `--delete` over another tree, once with covey and once with rsync.
#[track_caller]
fn assert_mirrors_like_rsync(fleet: &Fleet, source: &str, patterns: &[impl AsRef<str>]) {
    let ours = fleet.workdir(1).join("dest");
    let theirs = fleet.path("dest");
    for dest in [&ours, &theirs] {
        _ = fs::remove_dir_all(dest);
        let old = if source.ends_with('/') { dest.clone() } else { dest.join(source) };
        make_varied_tree(&old, 0, &mut fastrand::Rng::with_seed(2));
    }
    rsync(&fleet.path(""), patterns, &["-r", "--delete", source, "dest/"]);
    let mut push = fleet.client(&["push", "-a", "--delete", source, "dest/"]);
    Process::spawn(push.args(exclude_flags(patterns))).wait().exits(0);
    let paths = |root| BTreeSet::from_iter(describe_folder(root).into_keys());
    let differing = Vec::from_iter(paths(&ours).symmetric_difference(&paths(&theirs)).cloned());
    assert!(differing.is_empty(), "{source} {:?}: {differing:?}", exclude_flags(patterns));
}

/// Starts a fleet, with `site` ready to be pushed. `None` if the test must be skipped.
fn start_with_site() -> Option<Fleet> {
    tool("rsync")?;
    let fleet = Fleet::start(1);
    make_varied_tree(&fleet.path("site"), 0, &mut fastrand::Rng::with_seed(1));
    // rsync fails to replace a folder by a file if the folder has something to spare, so the two
    // trees must agree on which names are folders.
    let old = fleet.path("old");
    make_varied_tree(&old, 0, &mut fastrand::Rng::with_seed(2));
    for path in describe_folder(&old).into_keys() {
        let new = fleet.path("site").join(&path);
        if new.is_file() && old.join(&path).is_dir() {
            fs::remove_file(new).unwrap();
        }
    }
    Some(fleet)
}

#[test]
fn a_push_sends_and_spares_what_rsync_does() {
    let Some(fleet) = start_with_site() else { return };
    for patterns in [&["a/**.log"][..], &["b/***", "{a,b}"], &["+ /a/b.log", "*.log", "/ab/"]] {
        assert_mirrors_like_rsync(&fleet, "site/", patterns);
    }
    let is_selective = |patterns: &Vec<String>| {
        let rules = FilterRules { exclude: patterns.clone(), ..FilterRules::default() };
        Filter::new(&rules).is_ok_and(|filter| {
            let taken = FILES.map(|name| filter.takes(format!("a/b/{name}").as_bytes(), false));
            taken.contains(&false) && filter.takes(b"b.log", false) && filter.takes(b"a", true)
        })
    };
    let generated = (0..).map(|seed| generate_patterns(&mut fastrand::Rng::with_seed(seed)));
    for patterns in generated.filter(is_selective).take(10) {
        assert_mirrors_like_rsync(&fleet, "site/", &patterns);
    }
}

#[test]
fn a_source_with_no_slash_at_its_end_is_the_start_of_every_path() {
    let Some(fleet) = start_with_site() else { return };
    for patterns in [&["/site/a"][..], &["site/b*"], &["/*/*/*.log", "/site/**/a"]] {
        assert_mirrors_like_rsync(&fleet, "site", patterns);
    }
    fleet.run(&["push", "-a", "site", "x/", "--exclude", "/a"]).refuses("write /site/a");

    make_folder(&fleet.workdir(1), &[("conf/key", ""), ("conf/prod/key", "")]);
    fleet.run(&["pull", "-a", "conf", "got", "--exclude", "/conf/key"]).exits(0);
    assert_eq!(paths_in(&fleet.path("got/h1")), "conf conf/prod conf/prod/key");
}

#[test]
fn a_file_of_patterns_takes_its_place_among_the_flags_also_in_a_flow() {
    let fleet = Fleet::start(1);
    std::fs::create_dir(fleet.path("data")).unwrap();
    for name in ["a.log", "keep.log", "late.log", "pid", "table"] {
        std::fs::write(fleet.path("data").join(name), name).unwrap();
    }
    std::fs::write(fleet.path("skip.txt"), "\u{feff}# not for backups\r\n*.log \r\n\r\npid")
        .unwrap();
    let flags = "-a --include keep.log --exclude-from skip.txt --include late.log";
    std::fs::write(fleet.path("backup.flow"), format!("push {flags} data/ by_flow\n")).unwrap();
    for (words, copy) in [
        (format!("push {flags} data/ pushed"), "h1/pushed"),
        (format!("pull {flags} ../data/ pulled"), "pulled/h1"),
        ("run backup.flow".into(), "h1/by_flow"),
    ] {
        fleet.run(&Vec::from_iter(words.split(' '))).exits(0);
        assert_eq!(names_in(&fleet.path(copy)), ["keep.log", "table"], "{words}");
    }
    let missing = fleet.run(&["push", "-a", "--exclude-from", "none.txt", "data/", "other"]);
    assert_says(&missing.exits(2).stderr, "cannot use the patterns in none.txt: No such file");
}
