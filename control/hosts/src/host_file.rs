//! Reads lists of hosts as people keep them: for pdsh, pssh or Ansible, or in a spreadsheet's column.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;

use crate::{HostSet, SetError};

/// What a column of hosts is called, in lower case and without spaces. The last few are also names of real hosts.
const HEADINGS: [&str; 19] = [
    "host",
    "hosts",
    "hostname",
    "hostnames",
    "name",
    "names",
    "fqdn",
    "ip",
    "ipaddress",
    "address",
    "servername",
    "nodename",
    "computername",
    "server",
    "servers",
    "node",
    "nodes",
    "machine",
    "machines",
];
const FIRST_HEADING_THAT_IS_A_NAME: usize = 13;
/// How many names one of Ansible's ranges may give, where a set's own ranges cannot stand in for it.
const MAX_EXPANDED: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub enum HostFileItem {
    Hosts(ListedHosts),
    /// The path after pdsh's `#include`.
    Include(String),
    /// A first line that names a column, and no host.
    Heading(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListedHosts {
    pub set: String,
    pub login: SshLogin,
}

/// What a list says of how ssh reaches a host. Only `covey bootstrap` has a use for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SshLogin {
    pub user: Option<String>,
    pub port: Option<u16>,
    pub address: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostFileError {
    #[error("line {0}: {1}")]
    Line(usize, LineError),
    #[error("it has no group named {0}")]
    NoGroup(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LineError {
    #[error(transparent)]
    Set(#[from] SetError),
    #[error("{0:?} is not a port")]
    Port(String),
    #[error("[{0}] is not a range like [1:5], [1:9:2] or [a:f], or has too many names")]
    Range(String),
    #[error(
        "#include takes one file, in quotes if its name has spaces; for a comment, put a space after the #"
    )]
    Include,
    #[error("there is no group named {0}")]
    Child(String),
    #[error("it heads several columns; save only the column of hosts")]
    Columns,
    #[error(
        "it is YAML or JSON; list the hosts with `ansible all -i FILE --list-hosts | tail -n +2`"
    )]
    Yaml,
}

#[derive(Clone, Copy, PartialEq)]
enum Section<'a> {
    Hosts(Option<&'a str>),
    Children(&'a str),
    Variables(&'a str),
}

/// With `group`, only the hosts of that group of an Ansible inventory, and of its children.
pub fn parse_host_file(
    text: &str,
    group: Option<&str>,
) -> Result<Vec<HostFileItem>, HostFileError> {
    let mut section = Section::Hosts(None);
    let mut items = Vec::new();
    let mut children = BTreeMap::<&str, Vec<&str>>::new();
    let mut logins = BTreeMap::<&str, SshLogin>::new();
    let mut child_lines = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let at_line = |error| HostFileError::Line(number, error);
        // Files that were joined have a byte order mark at each joint.
        let line = line.trim_matches(is_space);
        if let Some(path) = included(line).map_err(at_line)? {
            let group = if let Section::Hosts(name) = section { name } else { None };
            items.push((group, HostFileItem::Include(path.into())));
        }
        let line = line.split('#').next().unwrap_or_default().trim_matches(is_space);
        if line.is_empty() || line.starts_with(';') || line.starts_with("sep=") {
            continue;
        }
        if let Some(next) = section_of(line) {
            section = next;
            if let Section::Hosts(Some(name)) | Section::Children(name) = next {
                children.entry(name).or_default();
            }
            continue;
        }
        // As in Ansible, a semicolon after a space starts a comment. In a plain list it separates hosts.
        let is_inventory = section != Section::Hosts(None) || line.contains('=');
        let line =
            line.split_once(" ;").filter(|_| is_inventory).map_or(line, |(own, _)| own.trim_end());
        match section {
            Section::Children(parent) => {
                children.entry(parent).or_default().push(line);
                child_lines.push((number, line));
            }
            Section::Variables(name) => {
                let (key, value) = line.split_once('=').unwrap_or_default();
                logins.entry(name).or_default().set(key.trim(), value.trim()).map_err(at_line)?
            }
            Section::Hosts(None) if items.is_empty() && is_heading(line).map_err(at_line)? => {
                items.push((None, HostFileItem::Heading(line.into())))
            }
            Section::Hosts(name) => items.extend(
                hosts_on(line)
                    .map_err(at_line)?
                    .into_iter()
                    .map(|it| (name, HostFileItem::Hosts(it))),
            ),
        }
    }
    if let Some(&(number, child)) =
        child_lines.iter().find(|(_, child)| !children.contains_key(child))
    {
        return Err(HostFileError::Line(number, LineError::Child(child.into())));
    }
    complete_logins(&mut items, &children, &logins);
    if let Some(group) = group.filter(|&group| group != "all") {
        let groups =
            descendants(&children, group).ok_or_else(|| HostFileError::NoGroup(group.into()))?;
        items.retain(|(name, _)| name.is_some_and(|name| groups.contains(name)));
    }
    Ok(items.into_iter().map(|(_, item)| item).collect())
}

/// Gives each mention of a host the variables of all its mentions, and then those of its groups, the nearest first.
fn complete_logins(
    items: &mut [(Option<&str>, HostFileItem)],
    children: &BTreeMap<&str, Vec<&str>>,
    of_groups: &BTreeMap<&str, SshLogin>,
) {
    // A group has fewer descendants than its parent.
    let mut defaults = Vec::from_iter(
        of_groups.iter().filter_map(|(name, login)| Some((descendants(children, name)?, login))),
    );
    defaults.sort_by_key(|(groups, _)| groups.len());
    let mut mentions = BTreeMap::<String, (SshLogin, BTreeSet<&str>)>::new();
    for (group, item) in &*items {
        let HostFileItem::Hosts(hosts) = item else { continue };
        let (login, groups) = mentions.entry(hosts.set.clone()).or_default();
        login.fill_from(&hosts.login);
        groups.extend(group);
    }
    for (_, item) in items {
        let HostFileItem::Hosts(hosts) = item else { continue };
        let (login, groups) = &mentions[&hosts.set];
        let inherited =
            defaults.iter().filter(|(own, _)| !own.is_disjoint(groups)).map(|(_, login)| *login);
        for other in [login].into_iter().chain(inherited).chain(of_groups.get("all")) {
            hosts.login.fill_from(other);
        }
    }
}

impl ListedHosts {
    /// Reads a set, or else `USER@HOST:PORT` with or without its user or its port.
    pub fn parse(word: &str) -> Result<Self, LineError> {
        let mut hosts = Self { set: word.into(), login: SshLogin::default() };
        let is_one_term = split_outside_brackets(word, |c| ",!&^/".contains(c)).count() == 1;
        if is_one_term && !word.starts_with('@') {
            let (user, rest) =
                word.rsplit_once('@').map_or((None, word), |(user, rest)| (Some(user), rest));
            let with_port = rest.rsplit_once(':').filter(|(host, port)| {
                !port.contains(']') && (host.ends_with(']') || !host.contains(':'))
            });
            hosts.set = with_port.map_or(rest, |(host, _)| host).into();
            hosts.login.user = user.map(Into::into);
            hosts.login.port = with_port.map(|(_, port)| parse_port(port)).transpose()?;
        }
        hosts.set.parse::<HostSet>()?;
        Ok(hosts)
    }
}

impl SshLogin {
    /// Takes one of Ansible's variables. Most say nothing of the login.
    fn set(&mut self, key: &str, value: &str) -> Result<(), LineError> {
        let value = value.trim_matches(['"', '\'']);
        match key.strip_prefix("ansible_").map(|name| name.trim_start_matches("ssh_")) {
            // Only Ansible can fill in a template.
            _ if value.contains("{{") => {}
            Some("user") => self.user = Some(value.into()),
            Some("port") => self.port = Some(parse_port(value)?),
            Some("host") => self.address = Some(value.into()),
            _ => {}
        }
        Ok(())
    }

    fn fill_from(&mut self, defaults: &Self) {
        self.user = self.user.take().or_else(|| defaults.user.clone());
        self.port = self.port.or(defaults.port);
        self.address = self.address.take().or_else(|| defaults.address.clone());
    }
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

fn parse_port(text: &str) -> Result<u16, LineError> {
    text.parse().map_err(|_| LineError::Port(text.into()))
}

fn included(line: &str) -> Result<Option<&str>, LineError> {
    let rest =
        line.strip_prefix("#include").filter(|rest| !rest.starts_with(char::is_alphanumeric));
    let Some(path) = rest.and_then(|rest| rest.split('#').next()).map(str::trim) else {
        return Ok(None);
    };
    let quoted = path.strip_prefix(['"', '<']).and_then(|rest| rest.strip_suffix(['"', '>']));
    let plain = (!path.is_empty() && !path.contains(is_space)).then_some(path);
    quoted.or(plain).map(Some).ok_or(LineError::Include)
}

fn section_of(line: &str) -> Option<Section<'_>> {
    let inside = line.split(';').next()?.trim_end().strip_prefix('[')?.strip_suffix(']')?;
    let (name, kind) = inside.split_once(':').unwrap_or((inside, "hosts"));
    let is_name = name.contains(|c: char| c.is_alphabetic()) && !name.contains(['[', ']', ',']);
    match kind {
        "hosts" if is_name => Some(Section::Hosts(Some(name))),
        "children" => Some(Section::Children(name)),
        "vars" => Some(Section::Variables(name)),
        _ => None,
    }
}

fn is_heading(line: &str) -> Result<bool, LineError> {
    if line == "---" || line.starts_with('{') || (line.ends_with(':') && !line.ends_with("::")) {
        return Err(LineError::Yaml);
    }
    let cells = Vec::from_iter(
        line.split([',', ';', '\t'])
            .map(|cell| cell.trim().trim_matches('"'))
            .filter(|cell| !cell.is_empty()),
    );
    let heads_hosts = |cell: &&str| {
        let is_capitalized = cell.starts_with(char::is_uppercase);
        let headings =
            if is_capitalized { &HEADINGS[..] } else { &HEADINGS[..FIRST_HEADING_THAT_IS_A_NAME] };
        headings.contains(&&*cell.to_lowercase().replace([' ', '_'], ""))
    };
    match cells.iter().any(heads_hosts) {
        true if cells.len() > 1 => Err(LineError::Columns),
        is_heading => Ok(is_heading),
    }
}

/// Reads sets that spaces, commas or semicolons separate, and then any variables.
fn hosts_on(line: &str) -> Result<Vec<ListedHosts>, LineError> {
    let mut hosts = Vec::new();
    let mut has_variables = false;
    for word in split_outside_brackets(line, |c| is_space(c) || c == ';') {
        if let Some((key, value)) = word.split_once('=').filter(|_| !hosts.is_empty()) {
            has_variables = true;
            hosts.iter_mut().try_for_each(|it: &mut ListedHosts| it.login.set(key, value))?;
        } else if !has_variables {
            // With other operators, a comma's place among them matters.
            let is_one_set = word.contains(['!', '&', '^']);
            let parts = split_outside_brackets(word, |c| c == ',' && !is_one_set);
            for part in parts
                .map(|part| part.trim_matches([',', '"', '\'']))
                .filter(|part| !part.is_empty())
            {
                for word in without_ansible_ranges(part)? {
                    hosts.push(ListedHosts::parse(&word)?);
                }
            }
        }
    }
    Ok(hosts)
}

fn split_outside_brackets(
    text: &str,
    is_separator: impl Fn(char) -> bool,
) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    text.split(move |c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        !in_brackets && is_separator(c)
    })
}

/// Rewrites `[1:5]` as `[1-5]`. A range of letters gives a word for each.
fn without_ansible_ranges(word: &str) -> Result<Vec<String>, LineError> {
    let mut words = vec![String::new()];
    for piece in word.split_inclusive(']') {
        let (before, inside) =
            piece.strip_suffix(']').and_then(|it| it.rsplit_once('[')).unwrap_or_default();
        if !inside.contains(':') || inside.parse::<Ipv6Addr>().is_ok() {
            words.iter_mut().for_each(|word| *word += piece);
            continue;
        }
        let choices =
            choices_of(inside).filter(|choices| choices.len() * words.len() <= MAX_EXPANDED);
        let choices = choices.ok_or_else(|| LineError::Range(inside.into()))?;
        words = words
            .iter()
            .flat_map(|word| choices.iter().map(move |choice| format!("{word}{before}{choice}")))
            .collect();
    }
    Ok(words)
}

fn choices_of(range: &str) -> Option<Vec<String>> {
    let (first, last, step) = match range.split(':').collect::<Vec<_>>()[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.parse().ok().filter(|&step: &usize| step > 0)?),
        _ => return None,
    };
    match (first.parse::<char>(), last.parse::<char>()) {
        (Ok(first), Ok(last)) if first.is_ascii_alphabetic() && last.is_ascii_alphabetic() => {
            let letters = (first..=last).filter(char::is_ascii_alphabetic).step_by(step);
            (first <= last).then(|| letters.map(String::from).collect())
        }
        _ if step == 1 => Some(vec![format!("[{first}-{last}]")]),
        _ => Some(vec![format!("[{first}-{last}/{step}]")]),
    }
}

/// A group and all below it. `None` if there is no such group.
fn descendants<'a>(
    children: &BTreeMap<&'a str, Vec<&'a str>>,
    group: &str,
) -> Option<BTreeSet<&'a str>> {
    let mut found = BTreeSet::new();
    let mut to_visit = vec![*children.get_key_value(group)?.0];
    while let Some(name) = to_visit.pop() {
        if found.insert(name) {
            to_visit.extend(children.get(name).into_iter().flatten());
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    const INVENTORY: &str = "\
lb1
[web] ; the front
web[01:03] ansible_user=deploy note=\"two words\"
[db]
db-[a:b]:2222
[prod:children]
web
[prod:vars]
ansible_port = 22022
";

    fn check(text: &str, group: Option<&str>) -> String {
        let describe = |item| match item {
            HostFileItem::Hosts(ListedHosts { set, login: SshLogin { user, port, .. } }) => {
                let login = user.into_iter().chain(port.map(|port| port.to_string()));
                Vec::from_iter([set].into_iter().chain(login)).join(" ")
            }
            HostFileItem::Include(path) => format!("<{path}>"),
            HostFileItem::Heading(_) => "heading".into(),
        };
        match parse_host_file(text, group) {
            Ok(items) => Vec::from_iter(items.into_iter().map(describe)).join(" | "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_list_gives_its_hosts_or_names_its_fault() {
        for (text, expected) in [
            (
                "# web\r\n web1, web2,\r\n\r\ndb[1, 3]\tlb1 # spare\r\u{feff}lb2",
                "web1 | web2 | db[1, 3] | lb1 | lb2",
            ),
            (
                "root@web1:22,ann@[fd00::a]:2222\nfd00::b\n[fd00::c]",
                "web1 root 22 | [fd00::a] ann 2222 | fd00::b | [fd00::c]",
            ),
            ("@role:web\nweb*,db1!@rack:7", "@role:web | web*,db1!@rack:7"),
            ("sep=;\n\"Host name\";\n\"web1\";\n;\nweb2;", "heading | web1 | web2"),
            ("server\nweb1", "server | web1"),
            (
                "#include more\n#includes all\n#include\"a b\"\nweb[1:9:2]",
                "<more> | <a b> | web[1-9/2]",
            ),
            ("web1 ; web2 ; web3", "web1 | web2 | web3"),
            (
                "[web]\nweb1\n[prod:children]\nweb ; front\nwbe",
                "line 5: there is no group named wbe",
            ),
            (INVENTORY, "lb1 | web[01-03] deploy 22022 | db-a 2222 | db-b 2222"),
            (
                "Host,Owner\nweb1,ann",
                "line 1: it heads several columns; save only the column of hosts",
            ),
            ("web1\nweb[2", "line 2: bad host set `web[2`: a `[` is never closed"),
            ("web1:ssh", "line 1: \"ssh\" is not a port"),
        ] {
            assert_eq!(check(text, None), expected, "{text}");
        }
        assert!(check("all:\n  hosts:", None).contains("YAML"));
        assert!(check("#include my hosts", None).contains("in quotes"));
    }

    #[test]
    fn a_group_has_its_childrens_hosts() {
        assert_eq!(check(INVENTORY, Some("prod")), "web[01-03] deploy 22022");
        let nested = "web1 ansible_user=ann\n[web]\nweb1\n[eu:children]\nweb\n[prod:children]\neu\n[prod:vars]\nansible_port=2";
        assert_eq!(check(nested, Some("web")), "web1 ann 2");
        assert_eq!(check(INVENTORY, Some("test")), "it has no group named test");
    }
}
