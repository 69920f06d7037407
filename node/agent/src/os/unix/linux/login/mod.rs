//! What the host's own settings give a login by ssh: variables, resource limits and a umask.
//!
//! Opening a PAM session would cost more than a short command does, and needs root. So the files of
//! `pam_env`, `pam_limits` and `pam_umask` are read here, as sshd's PAM stack names them.

mod files;
mod limits;
mod stack;
mod variables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, rlim_t, setrlimit};
use nix::unistd::{Gid, Group};
use rustix::fs::Mode;

use self::files::Files;
use self::limits::{Granted, LimitRules};
use self::stack::Module;
use self::variables::Assignment;
use crate::os::unix::Account;

/// Where systemd's hosts and then older Red Hat ones keep the locale, which a login's shell reads.
const LOCALE_FILES: [&str; 2] = ["/etc/locale.conf", "/etc/sysconfig/i18n"];

/// Keeps the settings that it has read for as long as their files stay the same.
#[derive(Default)]
pub(crate) struct Logins(Option<(Files, Settings)>);

impl Logins {
    pub(crate) fn login_of(&mut self, account: &Account) -> Login {
        self.0.take_if(|(files, _)| files.may_have_changed());
        let (_, settings) = self.0.get_or_insert_with(|| {
            let mut files = Files::default();
            let settings = Settings::read(&mut files);
            (files, settings)
        });
        settings.login_of(account)
    }
}

#[derive(Default)]
struct Settings {
    assignments: Vec<Assignment>,
    limits: Vec<LimitRules>,
    umask: Option<Umask>,
    /// Debian's `pam_limits` applies no line for a group or for `*` to root.
    spares_root: bool,
}

#[derive(Clone, Copy)]
struct Umask {
    mask: u32,
    /// A user with a group of their own name gives that group the owner's rights.
    trusts_own_group: bool,
}

impl Settings {
    fn read(files: &mut Files) -> Self {
        let spares_root = files.read("/etc/debian_version").is_some();
        let mut settings = Self { spares_root, ..Self::default() };
        if let Some(text) = LOCALE_FILES.iter().find_map(|path| files.read(path)) {
            settings.assignments = variables::parse_locale(&text);
        }
        for module in stack::of_sshd(&mut |path| files.read(path)) {
            match module.name.as_str() {
                "pam_env.so" => settings.read_variables(&module, files),
                "pam_limits.so" => settings.limits.push(read_limits(&module, files)),
                "pam_umask.so" => settings.umask = read_umask(&module, files).or(settings.umask),
                _ => {}
            }
        }
        settings
    }

    fn read_variables(&mut self, module: &Module, files: &mut Files) {
        let rules = files.read(module.option("conffile").unwrap_or("/etc/security/pam_env.conf"));
        self.assignments.extend(variables::parse_rules(&rules.unwrap_or_default()));
        if module.option("readenv") != Some("0") {
            let pairs = files.read(module.option("envfile").unwrap_or("/etc/environment"));
            self.assignments.extend(variables::parse_pairs(&pairs.unwrap_or_default()));
        }
    }

    fn login_of(&self, account: &Account) -> Login {
        let items = variables::Items {
            user: account.name.as_bytes(),
            home: account.home.as_os_str().as_bytes(),
            shell: account.shell.as_os_str().as_bytes(),
        };
        let variables = variables::evaluate(&self.assignments, &items);
        let user = Member { account, is_spared: self.spares_root && account.uid.is_root() };
        let mut granted = Granted::default();
        for rules in &self.limits {
            granted.extend(rules.grant(&user));
        }
        Login {
            variables: variables.into_iter().map(|(k, v)| (k, OsString::from_vec(v))).collect(),
            limits: granted.limits.iter().flat_map(|(&it, &pair)| Limit::new(it, pair)).collect(),
            priority: granted.priority,
            no_new_privileges: granted.no_new_privileges == Some(true),
            umask: self.umask.map(|umask| umask.of(account)),
        }
    }
}

fn read_limits(module: &Module, files: &mut Files) -> LimitRules {
    let paths = match module.option("conf") {
        Some(path) => vec![path.into()],
        None => {
            let more = files.list(Path::new("/etc/security/limits.d"), "conf");
            [vec!["/etc/security/limits.conf".into()], more].concat()
        }
    };
    let texts = Vec::from_iter(paths.iter().filter_map(|path| files.read(path)));
    LimitRules::parse(&String::from_utf8_lossy(&texts.join(&b'\n')))
}

fn read_umask(module: &Module, files: &mut Files) -> Option<Umask> {
    let octal = |text: &str| u32::from_str_radix(text, 8).ok();
    let mask = module.option("umask").and_then(octal).or_else(|| {
        let text = files.read("/etc/login.defs")?;
        String::from_utf8_lossy(&text).lines().find_map(|line| {
            let mut words = line.split_whitespace();
            words.next().filter(|&key| key == "UMASK").and(words.next()).and_then(octal)
        })
    })?;
    Some(Umask { mask: mask & 0o777, trusts_own_group: module.has_flag("usergroups") })
}

impl Umask {
    fn of(self, account: &Account) -> Mode {
        let has_own_group = || {
            Group::from_gid(account.gid).ok().flatten().is_some_and(|it| it.name == account.name)
        };
        if self.trusts_own_group && !account.uid.is_root() && has_own_group() {
            return Mode::from_raw_mode(self.mask & 0o707 | self.mask >> 3 & 0o070);
        }
        Mode::from_raw_mode(self.mask)
    }
}

struct Member<'a> {
    account: &'a Account,
    is_spared: bool,
}

impl limits::User for Member<'_> {
    fn name(&self) -> &str {
        &self.account.name
    }

    fn uid(&self) -> u32 {
        self.account.uid.as_raw()
    }

    fn gid(&self) -> u32 {
        self.account.gid.as_raw()
    }

    fn is_in_gid(&self, gid: u32) -> bool {
        self.account.is_in(Gid::from_raw(gid))
    }

    fn is_in_group(&self, name: &str) -> bool {
        Group::from_name(name).ok().flatten().is_some_and(|group| self.account.is_in(group.gid))
    }

    fn needs_own_line(&self) -> bool {
        self.is_spared
    }
}

/// One user's login settings.
pub(crate) struct Login {
    pub(crate) variables: BTreeMap<String, OsString>,
    limits: Vec<Limit>,
    priority: Option<i32>,
    no_new_privileges: bool,
    umask: Option<Mode>,
}

impl Login {
    /// Runs in a task's process before it gives up root, and allocates nothing.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        for limit in &self.limits {
            limit.set()?;
        }
        if let Some(priority) = self.priority {
            // Only root may go ahead of others, and a task that cannot still runs.
            _ = rustix::process::setpriority_process(None, priority);
        }
        if self.no_new_privileges {
            nix::sys::prctl::set_no_new_privs()?;
        }
        if let Some(mask) = self.umask {
            rustix::process::umask(mask);
        }
        Ok(())
    }
}

struct Limit {
    resource: Resource,
    soft: rlim_t,
    hard: rlim_t,
    /// The supervisor's hard limit, which only a process with CAP_SYS_RESOURCE can exceed.
    inherited_hard: rlim_t,
}

impl Limit {
    /// A limit that the settings leave open stays as the supervisor has it.
    fn new(resource: Resource, wanted: limits::Pair) -> Option<Self> {
        let (inherited_soft, inherited_hard) = getrlimit(resource).ok()?;
        let most = match resource {
            Resource::RLIMIT_NOFILE => most_open_files(),
            _ => RLIM_INFINITY,
        };
        let fit = |value: u64| rlim_t::try_from(value).unwrap_or(RLIM_INFINITY).min(most);
        let hard = wanted.hard.map_or(inherited_hard, fit);
        let soft = wanted.soft.map_or(inherited_soft, fit).min(hard);
        Some(Self { resource, soft, hard, inherited_hard })
    }

    fn set(&self) -> nix::Result<()> {
        setrlimit(self.resource, self.soft, self.hard).or_else(|_| {
            let hard = self.hard.min(self.inherited_hard);
            setrlimit(self.resource, self.soft.min(hard), hard)
        })
    }
}

/// The kernel refuses a higher limit on open files, even to root.
fn most_open_files() -> rlim_t {
    const KERNEL_DEFAULT: rlim_t = 1 << 20;
    let text = std::fs::read_to_string("/proc/sys/fs/nr_open").unwrap_or_default();
    text.trim().parse().unwrap_or(KERNEL_DEFAULT)
}
