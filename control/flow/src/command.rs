//! Turns a step's words, with their values, into the request for its job.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::FromArgMatches;
use clap::error::{ContextKind, ErrorKind};
use covey_args::{
    CopyArgs, DeployArgs, ExcludeFiles, ExecArgs, JobFlags, OutputFlags, PingArgs, PullArgs,
    PushArgs, PutArgs, SelectionFlags, SyncWaitArgs, TagArgs,
};
use covey_chunking::{Filter, FilterError, FilterRules};
use covey_hosts::{HostSet, Selection};
use covey_spec::{
    ARTIFACT_SCHEME, ArtifactReference, JobKind, JobOptions, JobRequest, PathTemplate,
    STANDARD_STREAM, SecretsSummary, split_host,
};

use crate::ast::Flow;
use crate::condition::regex_cause;
use crate::diagnostic::{Diagnostic, Fault, fault};
use crate::fill::{self, Lookup};
use crate::options::{Command, EachArgs, GivenOption, Verb};
use crate::words::Word;

/// The options whose value is a host set.
pub(crate) const SET_OPTIONS: [&str; 3] = ["sets", "groups", "exclude"];
/// The options that may take a value which is known only while the flow runs.
pub(crate) const LATE_OPTIONS: [&str; 12] = [
    "params",
    "sets",
    "groups",
    "exclude",
    "filters",
    "cwd",
    "basis",
    "link_dest",
    "matches",
    "exclude_files",
    "include",
    "env",
];

/// What a step asks for.
#[derive(Default)]
pub struct StepRequest {
    pub request: JobRequest,
    /// With an action, the step starts no job, and `request` means nothing.
    pub action: Option<StepAction>,
    pub client: ClientNeeds,
}

/// What the master does by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepAction {
    Tag {
        reference: String,
        tag: String,
        from: Option<String>,
    },
    WaitForSync {
        name: String,
        version: Option<String>,
        limit_ms: Option<u64>,
    },
    /// `file` is a key of the flow's `workloads`.
    Deploy {
        file: String,
        params: BTreeMap<String, String>,
        allow_dangerous: bool,
        restart: bool,
    },
}

/// What a step needs of the client.
#[derive(Default)]
pub struct ClientNeeds {
    /// The script, the host files and the files of patterns are read before the flow starts, and are submitted with it.
    pub script: Option<PathBuf>,
    pub hostfiles: Vec<PathBuf>,
    pub exclude_files: Vec<String>,
    pub workload: Option<String>,
    pub flags: JobFlags,
    pub output: OutputFlags,
}

/// A step's words as clap has read them.
struct ParsedArgs {
    action: Option<StepAction>,
    request: JobRequest,
    selection: SelectionFlags,
    client: ClientNeeds,
}

impl Command {
    /// Makes the step's request. The flow's own request has the defaults and the files.
    pub(crate) fn to_request(
        &self,
        flow: &Flow,
        lookup: Lookup,
    ) -> Result<StepRequest, Diagnostic> {
        let ParsedArgs { mut request, action, selection, client } =
            self.parse_args(&flow.source().exclude_files, lookup)?;
        let defaults = match self.kind {
            Some(_) => flow.request.options.clone(),
            // An `each` has a pace of its own, and starts no job.
            None => JobOptions {
                skip_offline: flow.request.options.skip_offline,
                ..JobOptions::default()
            },
        };
        request.options = client.flags.options_over(defaults);
        if self.verb.has_hosts() {
            request.selection = self.selection(&selection, flow)?;
        }
        request.sealed = self.sealed(&client.flags, flow)?;
        if let Some(script) = request.as_exec_mut().and_then(|exec| exec.script.as_mut())
            && let Some(path) = &client.script
            && let Some(id) = flow.source().scripts.get(&*path.to_string_lossy())
        {
            script.id.clone_from(id);
        }
        self.check_request(&request)?;
        Ok(StepRequest { request, action, client })
    }

    /// The words of the command line that the step stands for, with their values filled in.
    fn fill_words(&self, lookup: Lookup) -> Result<Vec<String>, Diagnostic> {
        let mut words = Vec::new();
        for given in &self.options {
            let value =
                given.value.as_ref().map(|word| fill_option(given.id, word, lookup)).transpose()?;
            words.push(value.map_or(given.flag.clone(), |value| format!("{}={value}", given.flag)));
        }
        words.push("--".into());
        for (index, word) in self.operands.iter().enumerate() {
            words.push(self.fill_operand(index, word, lookup)?);
        }
        Ok(words)
    }

    fn parse_args(
        &self,
        exclude_files: &ExcludeFiles,
        lookup: Lookup,
    ) -> Result<ParsedArgs, Diagnostic> {
        let explain = |error| self.explain(&error);
        let words = self.fill_words(lookup)?;
        let matches = self.definition().clone().try_get_matches_from(words).map_err(explain)?;
        let mut client = ClientNeeds::default();
        let mut action = None;
        let (request, selection, flags) = match self.verb {
            Verb::Put => {
                let args = PutArgs::from_arg_matches(&matches).map_err(explain)?;
                client.exclude_files.extend(args.patterns.files().map(String::from));
                (
                    JobRequest::new(args.request(exclude_files)),
                    SelectionFlags::default(),
                    JobFlags::default(),
                )
            }
            Verb::Tag => {
                let TagArgs { reference, tag, from } =
                    TagArgs::from_arg_matches(&matches).map_err(explain)?;
                ArtifactReference::split(&reference)
                    .and_then(|_| ArtifactReference::check_label(&tag))
                    .map_err(|error| self.refuse(error))?;
                action = Some(StepAction::Tag { reference, tag, from });
                Default::default()
            }
            Verb::SyncWait => {
                let SyncWaitArgs { name, version, limit } =
                    SyncWaitArgs::from_arg_matches(&matches).map_err(explain)?;
                action = Some(StepAction::WaitForSync {
                    name,
                    version,
                    limit_ms: limit.map(|it| it.as_millis() as u64),
                });
                Default::default()
            }
            Verb::Deploy => {
                let DeployArgs { file, params, allow_dangerous, restart } =
                    DeployArgs::from_arg_matches(&matches).map_err(explain)?;
                if self.operands.iter().any(|word| !fill::names(&word.text).is_empty()) {
                    return Err(self.refuse("the file is read before the flow starts, so its name takes no {value}; use --param"));
                }
                client.workload = Some(file.clone());
                action = Some(StepAction::Deploy {
                    file,
                    params: params.into_iter().collect(),
                    allow_dangerous,
                    restart,
                });
                Default::default()
            }
            Verb::Exec => {
                let args = ExecArgs::from_arg_matches(&matches).map_err(explain)?;
                let exec = args.request().map_err(|error| self.refuse(error))?;
                client.script = args.exec.script;
                client.output = args.show.output;
                (JobRequest::new(exec), args.selection, args.job)
            }
            Verb::Push | Verb::Verify => {
                let (push, args) = if self.verb == Verb::Verify {
                    let args = CopyArgs::from_arg_matches(&matches).map_err(explain)?;
                    (args.verify_request(exclude_files), args)
                } else {
                    let args = PushArgs::from_arg_matches(&matches).map_err(explain)?;
                    (args.request(exclude_files), args.copy)
                };
                client.exclude_files.extend(args.transfer.patterns.files().map(String::from));
                (JobRequest::new(push), args.selection, args.job)
            }
            Verb::Pull => {
                let args = PullArgs::from_arg_matches(&matches).map_err(explain)?;
                client.exclude_files.extend(args.transfer.patterns.files().map(String::from));
                (JobRequest::new(args.request(exclude_files)), args.selection, args.job)
            }
            Verb::Ping => {
                let args = PingArgs::from_arg_matches(&matches).map_err(explain)?;
                (JobRequest::default(), args.selection, args.job)
            }
            Verb::Each => {
                let EachArgs { selection, fanout, batch, pause, max_errors, skip_offline } =
                    EachArgs::from_arg_matches(&matches).map_err(explain)?;
                let flags = JobFlags {
                    fanout,
                    batch,
                    pause,
                    max_errors,
                    skip_offline,
                    ..JobFlags::default()
                };
                (JobRequest::default(), selection, flags)
            }
        };
        client.flags = flags;
        client.hostfiles.clone_from(&selection.hostfile);
        Ok(ParsedArgs { request, action, selection, client })
    }

    /// The word that names a push's source or a pull's sink.
    pub(crate) fn endpoint(&self) -> Option<&Word> {
        self.values_of(&["from_exec"]).next().or(self.operands.get(self.endpoint_index()?))
    }

    fn endpoint_index(&self) -> Option<usize> {
        match self.kind? {
            JobKind::Push => Some(usize::from(self.verb == Verb::Put)),
            JobKind::Pull => Some(self.dest_index()),
            _ => None,
        }
    }

    /// The operands before this one are sources.
    fn dest_index(&self) -> usize {
        self.operands.len().max(if self.has("from_exec") { 1 } else { 2 }) - 1
    }

    fn fill_operand(
        &self,
        index: usize,
        word: &Word,
        lookup: Lookup,
    ) -> Result<String, Diagnostic> {
        // A reference is checked whole once it is filled in, so a value can make it nothing else.
        let is_put_source = self.verb == Verb::Put && index == 1;
        let is_artifact = self.kind == Some(JobKind::Push)
            && index == 0
            && word.text.starts_with(ARTIFACT_SCHEME);
        if is_artifact || (!self.verb.has_hosts() && !is_put_source) {
            return fill::text(&word.text, lookup).map_err(|fault| fault.at(word.at));
        }
        if is_put_source && ["oci:", "docker://"].iter().any(|it| word.text.starts_with(it)) {
            return Err(fault(
                "a step cannot read a registry, or take oci:",
                "give the folder of an OCI layout, as `skopeo copy` writes one",
            )
            .at(word.at));
        }
        let Some(endpoint) = self.endpoint_index() else { return Ok(word.text.clone()) };
        let mut filled =
            fill::host_and_path(&word.text, lookup).map_err(|fault| fault.at(word.at))?;
        // A value names a file, even if it is a dash.
        if filled == STANDARD_STREAM && word.text != STANDARD_STREAM {
            filled.insert_str(0, "./");
        }
        let is_source = is_put_source || index < self.dest_index();
        if is_source {
            fill::check_source(&word.text, lookup).map_err(|fault| fault.at(word.at))?;
        }
        let is_endpoint = is_put_source || is_source == (endpoint == 0);
        let (host, path) = split_host(&filled);
        let template = check_path(path).map_err(|fault| fault.at(word.at))?;
        let wrong = match host {
            Some(_) if !is_endpoint => fault(
                "this is a path on each chosen host, and cannot name one",
                "choose hosts with -w, or write ./ before a name with a colon",
            ),
            None if is_endpoint && filled == STANDARD_STREAM => fault(
                "a step has no stdin or stdout for a transfer",
                "stream with --from-exec HOST:COMMAND, or write ./- for a file of that name",
            ),
            None if is_source && is_endpoint && template.varies_by_host() => fault(
                "a source at the client is the same for all hosts",
                "use `each`, and {each} in the path",
            ),
            _ => return Ok(filled),
        };
        Err(wrong.at(word.at))
    }

    fn selection(&self, flags: &SelectionFlags, flow: &Flow) -> Result<Selection, Diagnostic> {
        let mut selection = flags.without_files();
        let has_sets = !selection.hosts.is_empty() || !flags.hostfile.is_empty();
        let listed = flags
            .hostfile
            .iter()
            .filter_map(|path| flow.source().hostfiles.get(&*path.to_string_lossy()));
        selection.hosts.extend(listed.flatten().cloned());
        let wrong = match (selection.all, has_sets) {
            (true, true) => fault("-a chooses all hosts", "it cannot go with -w, -g or --hostfile"),
            (false, false) if selection.filters.is_empty() => fault(
                "no hosts are chosen",
                "give -w SET, -g, -a or --where before any command; in an `each`, -w {each} is its host",
            ),
            _ if selection.pick == Some(0) => fault("--pick 0 chooses no hosts", "give at least 1"),
            _ => return Ok(selection),
        };
        Err(wrong.at(self.at))
    }

    fn sealed(&self, flags: &JobFlags, flow: &Flow) -> Result<Option<SecretsSummary>, Diagnostic> {
        let mut sealed = flow.request.sealed.clone().unwrap_or_default();
        if self.kind != Some(JobKind::Exec) {
            sealed.secrets.clear();
        }
        sealed.password &= !matches!(self.kind, None | Some(JobKind::Ping));
        sealed.password |= flags.ask_password || flags.password_file.is_some();
        for secret in flags.sealed_secrets() {
            let Some((name, _)) = secret.split_once("=@") else {
                let hint = "write --secret NAME for a stored one, or --secret NAME=@FILE";
                return Err(fault("a secret cannot be written in a flow", hint).at(self.at));
            };
            sealed.secrets.insert(name.into());
        }
        sealed.check().map_err(|error| self.refuse(error))?;
        Ok(Some(sealed).filter(|it| *it != SecretsSummary::default()))
    }

    /// Finds the faults that no one word has alone.
    fn check_request(&self, request: &JobRequest) -> Result<(), Diagnostic> {
        if let Some(field) = request.inapplicable_field() {
            return Err(self.refuse(format!("`{}` takes no {field}", self.verb())));
        }
        let command = request.as_exec().and_then(|exec| exec.command.as_ref());
        if command.is_some_and(|text| text.trim().is_empty()) {
            return Err(self.refuse("the command is empty"));
        }
        request.pace().map_err(|error| self.refuse(error))?;
        if let Some(push) = request.as_push() {
            if push.source_user.is_some() && request.client_path().is_some() {
                return Err(self.refuse("--source-user is for a source like HOST:PATH"));
            }
            push.write_options()
                .and_then(|_| push.check_artifact())
                .map_err(|error| self.refuse(error))?;
            if push.is_stream() {
                push.source_path()
                    .and_then(|_| push.check_stream())
                    .map_err(|error| self.refuse(error))?;
            }
        }
        Ok(())
    }

    fn refuse(&self, error: impl ToString) -> Diagnostic {
        self.with_help(error).at(self.at)
    }

    fn with_help(&self, error: impl ToString) -> Fault {
        let hint = match self.verb {
            Verb::Each => "write it like `each -w SET -f 2 { … }`".into(),
            _ => format!("see `covey {} --help`", self.verb()),
        };
        fault(error.to_string(), hint)
    }

    /// Turns clap's error into a diagnostic at the word that it is about.
    fn explain(&self, error: &clap::Error) -> Diagnostic {
        let text = error.to_string();
        let first = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let named = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let flag = named.split(' ').next().unwrap_or_default();
        let named_id = self.find(flag).ok().map(|arg| arg.get_id().as_str());
        let is_named = |it: &&GivenOption| named_id == Some(it.id);
        let position = match (error.kind(), self.options.iter().rfind(is_named)) {
            (ErrorKind::UnknownArgument, _) => {
                self.operands.iter().rfind(|it| it.text == named).map(|it| it.at)
            }
            (ErrorKind::ArgumentConflict, given) => given.map(|it| it.at),
            (_, given) => given.and_then(|it| it.value.as_ref()).map(|it| it.at),
        };
        let message = Vec::from_iter(first.split_whitespace()).join(" ");
        self.with_help(message).at(position.unwrap_or(self.at))
    }
}

/// Fills in the value of the option with this id, under the guard that suits it.
pub(crate) fn fill_option(id: &str, word: &Word, lookup: Lookup) -> Result<String, Diagnostic> {
    let text = word.text.as_str();

    let fill = || match id {
        "sets" | "exclude" | "groups" => {
            let set = fill::set(text, lookup)?;
            let hint = "a set is like web[01-20], @group or @step:LABEL:STATUS";
            set.parse::<HostSet>().map(|_| set).map_err(|error| fault(error.to_string(), hint))
        }
        "cwd" => fill::path(text, lookup).and_then(|path| check_path(&path).map(|_| path)),
        "basis" | "link_dest" => fill::glob(text, lookup)
            .and_then(|_| fill::path(text, lookup))
            .and_then(|path| check_path(&path).map(|_| path)),
        "script" | "hostfile" | "exclude_from" | "outdir" | "password_file" => {
            fill::path(text, lookup).and_then(|_| fill::text(text, lookup))
        }
        // No value is filled into a command's text. The command has the values in its environment.
        "from_exec" => match fill::split_host_as_written(text) {
            (Some(host), command) => Ok(format!("{}:{command}", fill::host(host, lookup)?)),
            (None, _) => Err(fault("this names no host", "write --from-exec 'HOST:COMMAND'")),
        },
        "matches" => {
            let rule = fill::regex(text, lookup)?;
            let rules = FilterRules { matches: vec![rule.clone()], ..FilterRules::default() };
            check_filter(&rules, "--match takes a regex, and not a glob: write .* for *")?;
            Ok(rule)
        }
        "exclude_files" | "include" => {
            let rule = fill::glob(text, lookup)?;
            let rules = FilterRules { exclude: vec![rule.clone()], ..FilterRules::default() };
            check_filter(&rules, "it takes a glob, like '*.tmp'")?;
            Ok(rule)
        }
        "secret" if !text.contains(['=', '{']) => Ok(text.into()),
        "env" | "secret" | "filters" | "params" => {
            let value_at = text
                .find(['=', '<', '>'])
                .ok_or_else(|| fault(format!("`{text}` has no value"), "write it as KEY=VALUE"))?;
            let (key, value) = text.split_at(value_at + 1);
            if !fill::names(key).is_empty() {
                return Err(fault("only the value can hold {name}", "write the key itself"));
            }
            if id == "secret" {
                fill::path(value.trim_start_matches('@'), lookup)?;
                return fill::text(text, lookup);
            }
            Ok(format!("{key}{}", fill::text(value, lookup)?))
        }
        _ => fill::text(text, lookup),
    };
    fill().map_err(|fault| fault.at(word.at))
}

fn check_path(path: &str) -> Result<PathTemplate, Fault> {
    let hint = "a flow adds {each}, its parameters and {LABEL_output}";
    path.parse::<PathTemplate>().map_err(|error| fault(error.to_string(), hint))
}

fn check_filter(rules: &FilterRules, hint: &str) -> Result<(), Fault> {
    let Err(error) = Filter::new(rules) else { return Ok(()) };
    if let FilterError::BadMatch { cause, .. } = &error
        && let Some(cause) = regex_cause(cause)
    {
        return Err(fault(format!("bad regex: {cause}"), hint));
    }
    Err(fault(error.to_string(), hint))
}
