//! The flags that describe a job.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use covey_spec::{Amount, CpuPriority, Pause};
use covey_types::{parse_duration, parse_mode, parse_rate, parse_size};

use crate::PatternFlags;

#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[command(next_help_heading = "Choosing hosts")]
pub struct SelectionFlags {
    /// These hosts: web[01-20], web*, 10.1.0.0/16, @group, @KEY:VALUE, joined by , ! & ^
    #[arg(short = 'w', value_name = "SET")]
    pub sets: Vec<String>,
    /// All hosts
    #[arg(short = 'a', long)]
    pub all: bool,
    /// The hosts of a group
    #[arg(short = 'g', long = "group", value_name = "GROUP")]
    pub groups: Vec<String>,
    /// The hosts of a list or an Ansible inventory. FILE:GROUP is one group, and - is stdin
    #[arg(long, alias = "machinefile", value_name = "FILE")]
    pub hostfile: Vec<PathBuf>,
    /// Only hosts with this label or fact; also KEY!=VALUE, and < <= > >= for numbers
    #[arg(long = "where", value_name = "KEY=VALUE")]
    pub filters: Vec<String>,
    /// Not these hosts
    #[arg(short = 'x', value_name = "SET")]
    pub exclude: Vec<String>,
    /// Only this many of the selected hosts, chosen at random
    #[arg(long, value_name = "N")]
    pub pick: Option<usize>,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Job options")]
pub struct JobFlags {
    /// Run as this OS user [default: the first that your rights name; for an admin, the agent's own]
    #[arg(short = 'l', long = "user", value_name = "USER")]
    pub run_as: Option<String>,
    /// How long to wait for an offline host [default: 15s]
    #[arg(short = 't', alias = "connect_timeout", value_name = "TIME", value_parser = parse_duration)]
    pub wait: Option<Duration>,
    /// How long a host that has started may be out of contact before its result is `lost` [default: 1m; transfers 10m; streams and --live 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub lost_after: Option<Duration>,
    /// Stop the task on a host once it has run this long
    #[arg(short = 'u', alias = "command_timeout", value_name = "TIME", value_parser = parse_duration)]
    pub limit: Option<Duration>,
    /// At most this many hosts at once [default: all]
    #[arg(short = 'f', long, value_name = "N")]
    pub fanout: Option<u32>,
    /// Sizes of successive waves, like 1,10%,100%. The last repeats
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    pub batch: Vec<Amount>,
    /// Wait between waves: for a time, or for `covey job continue`
    #[arg(long, value_name = "TIME|confirm")]
    pub pause: Option<Pause>,
    /// Stop starting hosts once more than this many are not ok [default: 0 with --batch, else no limit]
    #[arg(long, value_name = "N|N%")]
    pub max_errors: Option<Amount>,
    /// Leave offline hosts out, and say which
    #[arg(long)]
    pub skip_offline: bool,
    /// Ask for the OS user's password, for hosts whose policy needs it
    #[arg(long, conflicts_with = "password_file")]
    pub ask_password: bool,
    /// Read that password from a file
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Set a command's variable from your stored secret of that name, or from a file. The value is encrypted for each host, and is masked in output
    #[arg(long, value_name = "NAME[=@FILE]")]
    pub secret: Vec<String>,
    /// A repeat with the same key attaches to the first job
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Print the job's id and leave it running
    #[arg(long)]
    pub detach: bool,
    /// Make the master's checks, and change nothing. In a push, each host says what it would change
    #[arg(long)]
    pub dry_run: bool,
    /// Do not show progress, or the hosts that are ok
    #[arg(long)]
    pub quiet: bool,
    /// Print events as JSON, one a line
    #[arg(long)]
    pub json: bool,
    /// Do not ask before changing more than 100 hosts
    #[arg(long)]
    pub yes: bool,
}

impl JobFlags {
    /// The words of `--secret` that name stored secrets.
    pub fn stored_secrets(&self) -> impl Iterator<Item = &String> {
        self.secret.iter().filter(|word| !word.contains('='))
    }

    /// The other words of `--secret`, which should be like `NAME=@FILE`.
    pub fn sealed_secrets(&self) -> impl Iterator<Item = &String> {
        self.secret.iter().filter(|word| word.contains('='))
    }
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Running")]
pub struct ExecFlags {
    /// The command. Its words are joined with spaces for the host's shell. Put Covey's options before it
    #[arg(value_name = "COMMAND", trailing_var_arg = true, required_unless_present = "script")]
    #[arg(help_heading = "Arguments")]
    pub words: Vec<String>,
    /// Send this local program to the hosts and run it, with COMMAND as its arguments
    #[arg(long, value_name = "FILE", conflicts_with = "argv")]
    pub script: Option<PathBuf>,
    /// Run COMMAND directly, with no shell
    #[arg(long)]
    pub argv: bool,
    /// Start in this folder [default: the agent's --workdir, else the user's home]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set a variable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    pub env: Vec<(String, String)>,
    /// The exit codes that count as ok [default: 0]
    #[arg(long, value_name = "CODES", value_delimiter = ',')]
    pub ok_codes: Vec<u8>,
    /// Do not send piped stdin to the hosts
    #[arg(short = 'n', long = "nostdin")]
    pub no_stdin: bool,
    /// At most this many CPUs' worth of time, like 0.5
    #[arg(long, value_name = "N")]
    pub cpus: Option<f64>,
    /// At most this much memory, like 512MB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// `batch` takes only the processor time that the host's services leave [default: production]
    #[arg(long, value_name = "CLASS", hide_possible_values = true)]
    pub priority: Option<CpuPriority>,
    /// Run it even if a rule for dangerous commands blocks it. This needs the right `dangerous`
    #[arg(long)]
    pub allow_dangerous: bool,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Transferring")]
pub struct TransferFlags {
    /// Only files whose whole name matches, or whole relative path if it holds a /
    #[arg(long = "match", value_name = "REGEX")]
    pub matches: Vec<String>,
    #[command(flatten)]
    pub patterns: PatternFlags,
    /// Also keep owners, groups, set-id bits, ACLs, extended attributes, devices and FIFOs
    #[arg(long)]
    pub archive: bool,
    /// With --archive, keep the numbers of owners and groups, and not their names
    #[arg(long, requires = "archive")]
    pub numeric_ids: bool,
    /// At most this much for each host and direction, like 50MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub limit_rate: Option<u64>,
    /// Read every byte at both ends, even of files that have not changed since Covey last read them
    #[arg(long)]
    pub rehash: bool,
}

/// What a push's hosts should have, which `verify` compares them with.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Transferring")]
pub struct CopyFlags {
    /// Remove the files in DEST that the source lacks, except excluded ones. `verify` reports them instead
    #[arg(long)]
    pub delete: bool,
    /// Give everything in DEST this owner. `verify` checks the owner instead
    #[arg(long, value_name = "USER:GROUP")]
    pub owner: Option<String>,
    /// Give files this octal mode; folders also get x wherever it has r. `verify` checks the mode instead
    #[arg(long, value_parser = parse_mode)]
    pub mode: Option<u16>,
    /// With --dry-run or `verify`, show how text files differ. It needs the right to pull them
    #[arg(long)]
    pub diff: bool,
    /// The OS user that reads a HOST:PATH source, or runs --from-exec [default: that of -l]
    #[arg(long, value_name = "USER")]
    pub source_user: Option<String>,
    /// SOURCE is a file or folder that you have uploaded to the master by its API
    #[arg(long)]
    pub on_master: bool,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Transferring")]
pub struct PushFlags {
    /// Replace the whole folder in one step, with a new one that holds exactly the source
    #[arg(long)]
    pub atomic: bool,
    /// On each host, reuse bytes from the newest file or folder that matches, and send only the difference
    #[arg(long, value_name = "GLOB")]
    pub basis: Option<String>,
    /// On each host, hard-link unchanged files from the newest folder that matches
    #[arg(long, value_name = "GLOB", conflicts_with = "basis")]
    pub link_dest: Option<String>,
    /// Files may change or vanish while they are read, as in a database's base backup
    #[arg(long)]
    pub live: bool,
    /// Overwrite each existing file in place, once its new content is verified. A bind-mounted file needs this
    #[arg(long)]
    pub inplace: bool,
    /// Send this command's stdout in place of a SOURCE. DEST is written only if the command exits with 0
    #[arg(long, value_name = "HOST:COMMAND")]
    pub from_exec: Option<String>,
    /// Set a variable for that command
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair, requires = "from_exec")]
    pub env: Vec<(String, String)>,
    /// Run that command even if a rule for dangerous commands blocks it. This needs the right `dangerous`
    #[arg(long, requires = "from_exec")]
    pub allow_dangerous: bool,
}

/// How a command's job is shown.
#[derive(Args, Clone, Debug, Default)]
pub struct ShowFlags {
    #[command(flatten)]
    pub output: OutputFlags,
    /// Exit with the largest of the hosts' exit codes, and 255 for a host without one
    #[arg(short = 'S', long = "maxrc", help_heading = "Showing output")]
    pub largest_code: bool,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Showing output")]
pub struct OutputFlags {
    /// At the end, print each different stdout once, under the hosts that gave it
    #[arg(short = 'b', long = "dshbak")]
    pub gather: bool,
    /// Like -b, with each host's stderr after its stdout
    #[arg(short = 'B')]
    pub gather_stderr: bool,
    /// At the end, print the lines host by host. With -b or -B, print each line once, after its hosts
    #[arg(short = 'L')]
    pub by_line: bool,
    /// At the end, print how each stdout differs from the most common one
    #[arg(id = "diff_outputs", long = "diff", conflicts_with = "by_line")]
    pub diff: bool,
    /// Do not start lines with the host's name
    #[arg(short = 'N')]
    pub no_labels: bool,
    /// Also save each host's stdout as DIR/HOST, and its stderr as DIR/HOST.stderr
    #[arg(long, value_name = "DIR")]
    pub outdir: Option<PathBuf>,
}

pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
