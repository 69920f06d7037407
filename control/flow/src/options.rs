//! Sorts a step's words into options and operands, by the CLI's own definitions. This comes before any
//! value is filled in, so no value can become a flag.

use std::collections::VecDeque;
use std::sync::LazyLock;

use clap::{Arg, Args};
use covey_args::{
    CopyArgs, DeployArgs, ExecArgs, PingArgs, PullArgs, PushArgs, PutArgs, SelectionFlags,
    SyncWaitArgs, TagArgs,
};
use covey_spec::{Amount, JobKind, Pause};

use crate::diagnostic::{Diagnostic, Diagnostics, Fault, Position, fault, suggest};
use crate::words::Word;

/// The options that apply to a whole run, and so to no single step.
const RUN_ONLY_OPTIONS: [&str; 4] = ["detach", "json", "idempotency_key", "largest_code"];

#[derive(Args)]
pub(crate) struct EachArgs {
    #[command(flatten)]
    pub(crate) selection: SelectionFlags,
    #[arg(short = 'f', long, value_name = "N")]
    pub(crate) fanout: Option<u32>,
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    pub(crate) batch: Vec<Amount>,
    #[arg(long, value_name = "TIME|confirm")]
    pub(crate) pause: Option<Pause>,
    #[arg(long, value_name = "N|N%")]
    pub(crate) max_errors: Option<Amount>,
    #[arg(long)]
    pub(crate) skip_offline: bool,
}

/// What a step does, as its first words say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Exec,
    Push,
    Pull,
    Ping,
    Each,
    Verify,
    Put,
    Tag,
    SyncWait,
    Deploy,
}

impl Verb {
    /// The kind of the job that the step starts, if it starts one.
    fn kind(self) -> Option<JobKind> {
        match self {
            Self::Exec => Some(JobKind::Exec),
            Self::Push | Self::Verify | Self::Put => Some(JobKind::Push),
            Self::Pull => Some(JobKind::Pull),
            Self::Ping => Some(JobKind::Ping),
            Self::Each | Self::Tag | Self::SyncWait | Self::Deploy => None,
        }
    }

    pub(crate) fn has_hosts(self) -> bool {
        !matches!(self, Self::Put | Self::Tag | Self::SyncWait | Self::Deploy)
    }
}

#[derive(Clone)]
pub(crate) struct Command {
    pub(crate) verb: Verb,
    /// `None` for a step that starts no job.
    pub(crate) kind: Option<JobKind>,
    pub(crate) at: Position,
    pub(crate) options: Vec<GivenOption>,
    pub(crate) operands: Vec<Word>,
    /// One of the step's words was wrong and has been dropped, so the rest may not make a valid command.
    pub(crate) is_faulty: bool,
}

#[derive(Clone)]
pub(crate) struct GivenOption {
    /// The option's id in clap, which is the name of its field.
    pub(crate) id: &'static str,
    pub(crate) flag: String,
    pub(crate) at: Position,
    pub(crate) value: Option<Word>,
}

impl Command {
    pub(crate) fn new(verb: Verb, at: Position) -> Self {
        Self {
            verb,
            kind: verb.kind(),
            at,
            options: Vec::new(),
            operands: Vec::new(),
            is_faulty: false,
        }
    }

    /// Takes the words that follow the verb.
    pub(crate) fn scan(mut self, mut words: VecDeque<Word>, diagnostics: &mut Diagnostics) -> Self {
        while let Some(word) = words.pop_front() {
            if word.text == "--" {
                break;
            } else if word.text.starts_with('-') && word.text != "-" {
                if let Err(diagnostic) = self.add_options(&word, &mut words) {
                    diagnostics.add(diagnostic);
                    self.is_faulty = true;
                }
            } else {
                self.operands.push(word);
                if self.kind == Some(JobKind::Exec) {
                    break;
                }
            }
        }
        self.operands.extend(words);
        self
    }

    pub(crate) fn verb(&self) -> &'static str {
        self.definition().get_name()
    }

    pub(crate) fn definition(&self) -> &'static clap::Command {
        fn define<A: Args>(name: &'static str) -> clap::Command {
            let mut command = A::augment_args(clap::Command::new(name))
                .no_binary_name(true)
                .disable_help_flag(true);
            command.build();
            command
        }
        // They are in the order of `Verb`.
        static ALL: LazyLock<[clap::Command; 10]> = LazyLock::new(|| {
            [
                define::<ExecArgs>("exec"),
                define::<PushArgs>("push"),
                define::<PullArgs>("pull"),
                define::<PingArgs>("ping"),
                define::<EachArgs>("each"),
                define::<CopyArgs>("verify"),
                define::<PutArgs>("artifact put"),
                define::<TagArgs>("artifact tag"),
                define::<SyncWaitArgs>("sync wait"),
                define::<DeployArgs>("deploy"),
            ]
        });
        &ALL[self.verb as usize]
    }

    pub(crate) fn has(&self, id: &str) -> bool {
        self.options.iter().any(|it| it.id == id)
    }

    /// The words that a host's shell or program gets: a command's, or that of a push's `--from-exec`.
    pub(crate) fn shell_words(&self) -> Vec<&Word> {
        match self.kind {
            Some(JobKind::Exec) => self.operands.iter().collect(),
            _ => self.values_of(&["from_exec"]).collect(),
        }
    }

    /// The values of the command's options, and then its operands.
    pub(crate) fn words(&self) -> impl Iterator<Item = &Word> {
        self.options.iter().flat_map(|it| &it.value).chain(&self.operands)
    }

    pub(crate) fn values_of<'a>(&'a self, ids: &'a [&str]) -> impl Iterator<Item = &'a Word> {
        self.options.iter().filter(|it| ids.contains(&it.id)).flat_map(|it| &it.value)
    }

    /// Reads one long option, or any number of short ones. A value may be the first word of `rest`.
    fn add_options(&mut self, word: &Word, rest: &mut VecDeque<Word>) -> Result<(), Diagnostic> {
        let text = word.text.as_str();
        let tail = |from: usize| word.part(from..text.len());
        if text.starts_with("--") {
            let (flag, value) = match text.split_once('=') {
                Some((flag, _)) => (flag, Some(tail(flag.len() + 1))),
                None => (text, None),
            };
            let arg = self.find(flag).map_err(|fault| fault.at(word.at))?;
            return self.add(arg, flag, word.at, value, rest);
        }
        for (offset, letter) in text.char_indices().skip(1) {
            let flag = format!("-{letter}");
            let arg = self.find(&flag).map_err(|fault| fault.at(word.at))?;
            if arg.get_action().takes_values() {
                let next = offset + letter.len_utf8();
                let value_start = next + usize::from(text[next..].starts_with('='));
                let value = (next < text.len()).then(|| tail(value_start));
                return self.add(arg, &flag, word.at, value, rest);
            }
            self.add(arg, &flag, word.at, None, rest)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        arg: &'static Arg,
        flag: &str,
        at: Position,
        value: Option<Word>,
        rest: &mut VecDeque<Word>,
    ) -> Result<(), Diagnostic> {
        let id = arg.get_id().as_str();
        let takes_value = arg.get_action().takes_values();
        let value =
            value.or_else(|| rest.pop_front_if(|it| takes_value && !it.text.starts_with('-')));
        let wrong = match (takes_value, &value) {
            _ if RUN_ONLY_OPTIONS.contains(&id) || (id == "dry_run" && self.verb() != "push") => {
                fault(
                    format!("a step cannot have {flag}"),
                    "give it to `covey run`, for the whole flow",
                )
            }
            (true, None) => fault(format!("{flag} needs a value"), format!("write {arg}")),
            (false, Some(_)) => {
                fault(format!("{flag} takes no value"), format!("write {flag} alone"))
            }
            _ => {
                self.options.push(GivenOption { id, flag: flag.into(), at, value });
                return Ok(());
            }
        };
        Err(wrong.at(at))
    }

    pub(crate) fn find(&self, flag: &str) -> Result<&'static Arg, Fault> {
        let spellings = |arg: &Arg| {
            let long = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
            Vec::from_iter(long.map(|long| format!("--{long}")))
                .into_iter()
                .chain(arg.get_short().map(|short| format!("-{short}")))
        };
        let all = || self.definition().get_arguments();
        all().find(|arg| spellings(arg).any(|it| it == flag)).ok_or_else(|| {
            let otherwise = match self.verb {
                Verb::Each => "it takes a choice of hosts, -f, --batch, --pause, --max-errors and --skip-offline".into(),
                _ => format!("`covey {} --help` lists them", self.verb()),
            };
            fault(
                format!("`{}` has no option {flag}", self.verb()),
                suggest(flag, all().flat_map(spellings), &otherwise),
            )
        })
    }
}
