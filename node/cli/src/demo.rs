//! `covey demo`: a real fleet of processes on loopback, with a real push to it, a real command and a real service.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use covey_api::{Client, Profile, TokenRequest};
use indicatif::DecimalBytes;
use tempfile::TempDir;

use crate::common::output::{host_count, line, quote};
use crate::exit::Exit;
use crate::monitor::console::ConsoleLink;
use crate::os::Signals;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const ANY_PORT: &str = "127.0.0.1:0";
const SERVICE: &str = r#"name = "hello"
hosts = "h*"
count = 3

[task.greeter]
command = 'echo {greeting} from $COVEY_HOST; touch ready; exec sleep 86400'
health = { command = "test -e ready" }
isolation = "none"  # so that it also runs in a container, where no sandbox can be made

[update]
healthy_for = "200ms"
"#;

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// How many agents to start
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=256))]
    hosts: u32,
    /// Leave the fleet running, and say how to use it
    #[arg(long)]
    keep: bool,
}

pub(crate) async fn run(args: DemoArgs) -> anyhow::Result<Exit> {
    let mut signals = Signals::catch()?;
    let folder = tempfile::Builder::new()
        .prefix("covey-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    let mut fleet = DemoFleet { program: std::env::current_exe()?, daemons: Vec::new(), folder };
    tokio::select! {
        shown = fleet.show(args.hosts) => shown?,
        _ = signals.next() => return Ok(Exit::Interrupted),
    }
    if args.keep {
        fleet.keep().await?;
    } else {
        drop(fleet);
        line("\nStopped the fleet and removed its files. `covey demo --keep` leaves it up.")?;
    }
    Ok(Exit::Ok)
}

/// The demo's fleet. Dropping it ends its processes and removes its folder.
struct DemoFleet {
    program: PathBuf,
    daemons: Vec<(String, Child)>,
    folder: TempDir,
}

impl DemoFleet {
    async fn show(&mut self, hosts: u32) -> anyhow::Result<()> {
        line(format_args!(
            "Starting a master and {} on loopback, in {}",
            host_count(hosts as usize),
            self.folder.path().display()
        ))?;
        let names = Vec::from_iter((1..=hosts).map(|number| format!("h{number}")));
        self.start(&names).await?;
        let set = covey_hosts::fold(names.iter().map(String::as_str));
        let program = self.program.clone();
        self.run(&["hosts"]).await?;
        self.run(&["ping", "-a"]).await?;

        let began = Instant::now();
        let source = program.to_str().context("this program's path is not valid UTF-8")?;
        self.run(&["push", "--yes", "-w", &set, source, "bin/covey"]).await?;
        let seconds = began.elapsed().as_secs_f64();

        let expected = hash(&program)?;
        let size_bytes = program.metadata()?.len();
        for name in &names {
            let copy = self.folder.path().join(name).join("work/bin/covey");
            ensure!(hash(&copy)? == expected, "{} differs from the source", copy.display());
        }
        let size = DecimalBytes(size_bytes);
        let rate = DecimalBytes((size_bytes as f64 * f64::from(hosts) / seconds) as u64);
        line(format_args!(
            "\nSent {size} to {} in {seconds:.2} s, {rate}/s in all.",
            host_count(names.len())
        ))?;
        line(format_args!("Read back every copy: each has the source's BLAKE3 hash, {expected}"))?;

        self.run(&[
            "exec",
            "--yes",
            "-a",
            "echo \"I am $COVEY_HOST, with $(wc -c <bin/covey) bytes\"",
        ])
        .await?;
        self.run(&["exec", "--yes", "-a", "-b", "uname", "-sr"]).await?;
        self.show_service().await
    }

    async fn show_service(&self) -> anyhow::Result<()> {
        std::fs::write(self.folder.path().join("hello.toml"), SERVICE)?;
        line(format_args!("\n$ cat hello.toml\n{}", SERVICE.trim_end()))?;
        self.run(&["deploy", "hello.toml", "--param", "greeting=hello"]).await?;
        self.run(&["deploy", "hello.toml", "--param", "greeting=bonjour"]).await?;
        self.run(&["workload", "show", "hello"]).await?;
        self.run(&["workload", "logs", "hello"]).await?;
        self.run(&["workload", "stop", "hello"]).await
    }

    async fn start(&mut self, names: &[String]) -> anyhow::Result<()> {
        let mut master =
            self.command(&["master", "--name", "master", "--listen", ANY_PORT, "--api", ANY_PORT]);
        self.spawn("master", master.arg("--data").arg(self.folder.path().join("master")))?;
        let profile = self.profile();
        self.wait_for("the master", async || Ok(profile.exists())).await?;

        let client = Client::new(&Profile::load(&profile)?, None)?;
        let request = TokenRequest { uses: Some(names.len() as u32), ..TokenRequest::default() };
        let token = client.create_join_token(&request).await?.token;
        let join = client.status().await?.join;
        for name in names {
            let home = self.folder.path().join(name);
            let mut agent =
                self.command(&["agent", "--name", name, "--join", &join, "--listen", ANY_PORT]);
            agent.env("COVEY_TOKEN", &token).arg("--data").arg(home.join("data"));
            self.spawn(name, agent.arg("--workdir").arg(home.join("work")))?;
        }
        self.wait_for("the agents", async || Ok(client.status().await?.online == names.len())).await
    }

    /// Shows a command as a user would type it, and runs it.
    async fn run(&self, args: &[&str]) -> anyhow::Result<()> {
        line(format_args!(
            "\n$ covey {}",
            Vec::from_iter(args.iter().map(|arg| quote(arg))).join(" ")
        ))?;
        let mut command = self.command(args);
        command.env("COVEY_PROFILE", self.profile()).current_dir(&self.folder);
        let status = tokio::task::spawn_blocking(move || command.status()).await??;
        ensure!(status.success(), "`covey {}` failed ({status})", args[0]);
        Ok(())
    }

    async fn keep(mut self) -> anyhow::Result<()> {
        let client = Client::new(&Profile::load(&self.profile())?, None)?;
        let link = ConsoleLink::create(&client, None).await?.url;
        let pids =
            Vec::from_iter(self.daemons.iter().map(|(_, child)| child.id().to_string())).join(" ");
        let [folder, profile, covey] = [self.folder.path(), &self.profile(), &self.program]
            .map(|path| quote(&path.to_string_lossy()));
        line(format_args!(
            "\nThe fleet is still up. Use it with:\n\n    export COVEY_PROFILE={profile}\n    \
             {covey} exec -a -b uptime\n    {covey} push -a /etc/hostname 'copies/{{host}}.txt'\n\n\
             Its console is at this link, which works once; `covey console` gives another. A browser will \
             not know its certificate.\n\n  {link}\n\n\
             Each host's files and log are in its folder under {folder}. Stop it with:\n\n    \
             kill -9 {pids}; rm -r {folder}"
        ))?;
        self.daemons.clear();
        self.folder.disable_cleanup(true);
        Ok(())
    }

    /// This program, without the variables that might point it at a real fleet.
    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        let inherited = std::env::vars_os().map(|(name, _)| name);
        for name in inherited.filter(|name| name.as_encoded_bytes().starts_with(b"COVEY_")) {
            command.env_remove(name);
        }
        command.args(args).env("XDG_CACHE_HOME", self.folder.path()).stdin(Stdio::null());
        command
    }

    fn spawn(&mut self, name: &str, command: &mut Command) -> anyhow::Result<()> {
        std::fs::create_dir_all(self.folder.path().join(name))?;
        // In a group of its own, a kept daemon is out of reach of this terminal's Ctrl-C.
        command.stdout(Stdio::null()).stderr(File::create(self.log(name))?).process_group(0);
        self.daemons
            .push((name.into(), command.spawn().with_context(|| format!("cannot start {name}"))?));
        Ok(())
    }

    async fn wait_for(
        &mut self,
        what: &str,
        is_ready: impl AsyncFn() -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        while !is_ready().await? {
            let mut daemons = self.daemons.iter_mut();
            if let Some(name) =
                daemons.find_map(|(name, child)| child.try_wait().ok()?.map(|_| name.clone()))
            {
                bail!("{name} stopped:\n{}", std::fs::read_to_string(self.log(&name))?.trim_end());
            }
            ensure!(began.elapsed() < START_TIMEOUT, "{what} did not start within a minute");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    fn profile(&self) -> PathBuf {
        self.folder.path().join("master/admin.toml")
    }

    fn log(&self, name: &str) -> PathBuf {
        self.folder.path().join(name).join("log")
    }
}

impl Drop for DemoFleet {
    fn drop(&mut self) {
        for (_, child) in self.daemons.iter_mut().rev() {
            _ = child.kill().and_then(|()| child.wait());
        }
        // A supervisor renames its socket as it leaves, which can upset one try at the removal.
        if !self.daemons.is_empty() {
            _ = std::fs::remove_dir_all(self.folder.path());
        }
    }
}

fn hash(path: &Path) -> anyhow::Result<blake3::Hash> {
    let hash =
        File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
    hash.with_context(|| format!("cannot read {}", path.display()))
}
