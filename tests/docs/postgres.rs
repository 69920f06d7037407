//! The guide to backing up a database, followed with a real PostgreSQL under `pgbench`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

/// Each balance must be the sum of its own history, which holds only if every transaction is there whole.
const WRONG_BALANCES: &str = "select count(*) from pgbench_accounts
    left join (select aid, sum(delta) from pgbench_history group by aid) as history using (aid)
    where abalance != coalesce(sum, 0)";

/// A server that listens only on a socket in `folder`, and has its data directory there.
struct Server {
    programs: PathBuf,
    folder: PathBuf,
    process: Option<Process>,
}

impl Server {
    fn new(programs: &Path, folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        Process::spawn(Command::new("chown").arg("postgres").arg(&folder)).wait().exits(0);
        Self { programs: programs.into(), folder, process: None }
    }

    fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    fn spawn(&self, program: &str, args: &[&str]) -> Process {
        let mut command =
            clean_command(&["setpriv", "--reuid=postgres", "--regid=postgres", "--init-groups"]);
        command.env("PGHOST", &self.folder).env("PGDATA", self.data()).current_dir("/");
        Process::spawn(command.arg(self.programs.join(program)).args(args))
    }

    #[track_caller]
    fn run(&self, program: &str, args: &[&str]) -> String {
        self.spawn(program, args).wait().exits(0).stdout
    }

    fn start(&mut self) {
        let folder = self.folder.to_str().unwrap();
        let process = self.spawn(
            "postgres",
            &["-h", "", "-k", folder, "-c", "fsync=off", "-c", "max_wal_size=8MB"],
        );
        process.wait_until_it_says("is ready to accept connections");
        self.process = Some(process);
    }

    #[track_caller]
    fn query(&self, database: &str, query: &str) -> String {
        self.run("psql", &["-XAtc", query, database])
    }

    fn history(&self, database: &str) -> BTreeSet<String> {
        self.query(database, "table pgbench_history").lines().map(String::from).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }
}

#[test]
fn a_database_under_load_is_backed_up_both_ways_and_restored_on_another_host() {
    let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs =
        installed.map(|it| it.path().join("bin")).filter(|it| it.join("initdb").exists()).max();
    if !needs("root and PostgreSQL", is_root() && programs.is_some()) {
        return;
    }
    let fleet = Fleet::start(3);
    let [mut source, mut restored] = ["source", "restored"]
        .map(|name| Server::new(programs.as_ref().unwrap(), fleet.path(name)));
    source.run("initdb", &["--no-sync", "--data-checksums", "--wal-segsize=1", "--auth=trust"]);
    source.start();
    source.run("createdb", &["shop"]);
    source.run("pgbench", &["--initialize", "--quiet", "shop"]);
    let load =
        source.spawn("pgbench", &["--no-vacuum", "--client=2", "--rate=100", "--time=600", "shop"]);

    // The guide's commands, with this fleet's names and folders.
    let [schedule, copy, load_dump] = blocks_of("docs/databases.md", "sh").try_into().unwrap();
    let settings = format!(
        "{} --param keep=2 --param PGHOST={}",
        source.data().display(),
        source.folder.display()
    );
    let script_of = |blocks: &str| {
        let names = [("db1", "h1"), ("files1", "h2"), ("db2", "h3"), ("/srv/pgdata", &settings)];
        let script =
            names.iter().fold(blocks.to_owned(), |text, (from, to)| text.replace(from, to));
        let script = script.replace("/srv/restored", restored.data().to_str().unwrap());
        let own_folder = Path::new(covey(&[]).get_program()).parent().unwrap().to_owned();
        let mut bash = clean_command(&["bash", "-euo", "pipefail", "-c", &script]);
        bash.env("PATH", format!("{}:/usr/bin:/bin", own_folder.display()));
        bash.env("COVEY_PROFILE", fleet.path("master/admin.toml")).current_dir(in_repository(""));
        bash.env("PGHOST", &restored.folder).env("PGUSER", "postgres");
        bash
    };
    let find_night = copy.lines().next().unwrap();
    let [mut schedule, mut copy, mut load_dump] =
        [&schedule, &copy, &format!("{find_night}\n{load_dump}")].map(|it| script_of(it));

    Process::spawn(&mut schedule).wait().exits(0);
    let vault = fleet.workdir(2).join("backups/h1");
    let first_night = names_in(&vault).remove(0);
    fleet.run(&["schedule", "run", "postgres"]).exits(0);
    let before = source.history("shop");
    fleet.run(&["schedule", "run", "postgres"]).exits(0);
    drop(load);
    let after = source.history("shop");
    assert!(!before.is_empty() && after.len() > before.len());
    assert!(names_in(&vault).len() == 2 && !names_in(&vault).contains(&first_night));
    let has_no_slot = || source.query("shop", "table pg_replication_slots").is_empty();
    wait_for("the backup's session to end", || has_no_slot().then_some(()));

    Process::spawn(&mut copy).wait().exits(0);
    restored.start();
    Process::spawn(&mut load_dump).wait().exits(0);
    for database in ["shop", "restored"] {
        let history = restored.history(database);
        assert!(before.is_subset(&history) && history.is_subset(&after), "{database}");
        assert_eq!(restored.query(database, WRONG_BALANCES), "0\n", "{database}");
        assert_eq!(restored.query(database, "select count(*) from pgbench_accounts"), "100000\n");
    }
}
