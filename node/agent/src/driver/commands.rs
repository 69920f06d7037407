//! Commands: passes messages between the core and each command's supervisor.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::Context;
use covey_access::Policy;
use covey_agent_core::{CommandEffect, CommandEvent, Input, Prepared, Remains};
use covey_base::disk;
use covey_output::SecretMask;
use covey_report::{Outcome, Reason};
use covey_spec::{Exec, Push};
use covey_types::JobId;

use super::EventSender;
use crate::spool::{self, Sweeper};
use crate::supervisor::pool::{Supervisor, SupervisorPool};
use crate::supervisor::protocol::{Assignment, FromSupervisor, StoredResult, ToSupervisor};
use crate::terminal::TerminalHandle;
use crate::workloads::Workloads;
use crate::{Config, os};

pub(super) struct Commands {
    pool: SupervisorPool,
    supervisors: BTreeMap<JobId, Supervisor>,
    /// The job of each supervisor in `supervisors`.
    jobs: BTreeMap<u64, JobId>,
    terminals: BTreeMap<JobId, TerminalHandle>,
    events: EventSender,
    sweeper: Sweeper,
    data: PathBuf,
    workdir: Option<PathBuf>,
    policy: Policy,
    segment_bytes: u64,
}

impl Commands {
    pub(super) fn open(config: &Config, events: EventSender) -> anyhow::Result<Self> {
        disk::create_private_folder(&config.data.join(spool::FOLDER))?;
        Ok(Self {
            pool: SupervisorPool::open(&config.data, events.clone())?,
            terminals: BTreeMap::new(),
            events,
            supervisors: BTreeMap::new(),
            jobs: BTreeMap::new(),
            sweeper: Sweeper::new(config.data.clone(), config.spool),
            data: config.data.clone(),
            workdir: config.workdir.clone(),
            policy: config.policy.clone(),
            segment_bytes: config.spool.segment_bytes(),
        })
    }

    /// Call it once the core has adopted the supervisors that the journal names.
    pub(super) fn finish_recovery(&mut self) {
        let in_use = Vec::from_iter(self.supervisors.values().map(Supervisor::run));
        self.pool.remove_stray_files(&in_use);
        self.pool.warm_up();
    }

    pub(super) fn carry_out(
        &mut self,
        workloads: &Workloads,
        job: JobId,
        effect: CommandEffect,
    ) -> Option<CommandEvent> {
        match effect {
            CommandEffect::ReserveSupervisor => {
                let reserved =
                    self.pool.take().map_err(|error| format!("{error:#}")).map(|supervisor| {
                        tracing::info!(%job, "running a command");
                        let run = supervisor.run();
                        self.assign(job, supervisor);
                        run
                    });
                return Some(CommandEvent::Reserved(reserved));
            }
            CommandEffect::AdoptSupervisor(run) => self.assign(job, self.pool.adopt(run)),
            CommandEffect::Run(prepared) => {
                let mut assignment = self.assignment(*prepared);
                let prepared = join_task(workloads, &mut assignment).and_then(|()| {
                    self.open_terminal(&mut assignment).context("cannot open a terminal")
                });
                if let Err(error) = prepared {
                    let outcome = Outcome::failed(error).with_code(Reason::CannotStart).into();
                    return Some(CommandEvent::Ended { outcome, is_reusable: false });
                }
                self.send(job, ToSupervisor::Run(assignment))
            }
            CommandEffect::Cancel => {
                self.send(job, ToSupervisor::Cancel);
                self.terminals.get(&job)?.cancel();
            }
            CommandEffect::Input(chunk) => self.send(job, ToSupervisor::Input(chunk)),
            CommandEffect::Reading(request) => self.send(job, ToSupervisor::Reading(request)),
            CommandEffect::Delivered(offsets) => {
                self.send(job, ToSupervisor::Delivered { offsets })
            }
            CommandEffect::ReleaseSupervisor { is_reusable } => {
                self.terminals.remove(&job);
                let supervisor = self.supervisors.remove(&job)?;
                self.jobs.remove(&supervisor.run().supervisor);
                if is_reusable {
                    self.pool.recycle(supervisor);
                } else {
                    self.pool.dismiss(supervisor);
                }
            }
        }
        None
    }

    pub(super) fn terminal(&self, job: JobId) -> Option<&TerminalHandle> {
        self.terminals.get(&job)
    }

    /// Gives the command its terminal, if it is to have one.
    fn open_terminal(&mut self, assignment: &mut Assignment) -> std::io::Result<()> {
        let Assignment { job, ref exec, .. } = *assignment;
        let Some(terminal) = exec.terminal else { return Ok(()) };
        let term = exec.env.get("TERM").map(String::as_str);
        let spool = spool::job_folder(&self.data, job);
        let (handle, name) = TerminalHandle::open(
            job,
            terminal,
            term,
            SecretMask::new(assignment.masked.iter().map(|it| it.0.as_str())),
            &spool,
            self.events.clone(),
        )?;
        self.terminals.insert(job, handle);
        assignment.terminal = Some(name);
        Ok(())
    }

    /// Starts a push's producer. Returns the two ends of the pipe that is its stdout.
    pub(super) fn start_producer(
        &mut self,
        prepared: Prepared<Push>,
    ) -> anyhow::Result<(File, File)> {
        let Prepared { spec, operation: push, secrets, epoch } = prepared;
        let exec = *push.producer.context("the push has no command")?;
        let job = spec.id;
        let supervisor = self.pool.take()?;
        let (pipe, ends) = match self.pool.make_stream_pipe(&supervisor) {
            Ok(made) => made,
            Err(error) => {
                self.pool.dismiss(supervisor);
                return Err(error).context("cannot take a command's stdout as a stream");
            }
        };
        tracing::info!(%job, "running a command for its stdout");
        self.assign(job, supervisor);
        let mut assignment = self.assignment(Prepared { spec, operation: exec, secrets, epoch });
        assignment.run_as = push.from.user;
        assignment.stream_pipe = Some(pipe);
        self.send(job, ToSupervisor::Run(assignment));
        Ok(ends)
    }

    /// Translates a supervisor's report for the core. `None` stands for the supervisor's exit.
    pub(super) fn handle_report(
        &mut self,
        supervisor: u64,
        report: Option<FromSupervisor>,
    ) -> Option<Input> {
        let job = *self.jobs.get(&supervisor)?;
        let event = match report {
            Some(FromSupervisor::Output(chunk)) => CommandEvent::Output(chunk),
            Some(FromSupervisor::NeedsInput(request)) => CommandEvent::NeedsInput(request),
            Some(FromSupervisor::Stalled) => CommandEvent::Stalled,
            Some(FromSupervisor::Ended { outcome, reusable }) => {
                self.note_spooled(outcome.output_bytes());
                if let Some(terminal) = self.terminals.get(&job) {
                    terminal.handle_ended(outcome, reusable);
                    return None;
                }
                CommandEvent::Ended { outcome, is_reusable: reusable }
            }
            Some(FromSupervisor::Unknown) => return None,
            None => CommandEvent::SupervisorGone(self.remains_of(job)),
        };
        Some(Input::Command { job, event })
    }

    /// Removes old spools, if that is due.
    pub(super) fn sweep_spools(&mut self) {
        self.sweeper.sweep_if_due(self.supervisors.keys().copied());
    }

    fn note_spooled(&mut self, output_bytes: [u64; 2]) {
        self.sweeper.note_written(output_bytes.iter().sum());
        self.sweep_spools();
    }

    fn remains_of(&mut self, job: JobId) -> Remains {
        let run = self.supervisors[&job].run();
        if let Some(StoredResult { outcome, tails }) = self.pool.stored_result(run) {
            self.note_spooled(outcome.output_bytes());
            return Remains::Result { outcome, tails };
        }
        if self.pool.was_unused(run) {
            return Remains::Unused;
        }
        let output_bytes = spool::sizes(&spool::job_folder(&self.data, job));
        self.note_spooled(output_bytes);
        Remains::Nothing { output_bytes }
    }

    fn assign(&mut self, job: JobId, supervisor: Supervisor) {
        self.jobs.insert(supervisor.run().supervisor, job);
        self.supervisors.insert(job, supervisor);
    }

    fn send(&self, job: JobId, message: ToSupervisor) {
        if let Some(supervisor) = self.supervisors.get(&job) {
            supervisor.send(message);
        }
    }

    fn assignment(&self, prepared: Prepared<Exec>) -> Box<Assignment> {
        let Prepared { spec, operation: exec, secrets, .. } = prepared;
        Box::new(Assignment {
            job: spec.id,
            exec,
            masked: secrets.values().cloned().collect(),
            password: os::logon_password(&secrets),
            secrets: secrets.secrets,
            run_as: spec.run_as.clone(),
            workdir: self.workdir.clone(),
            policy: self.policy.clone(),
            limit_ms: spec.limit_ms,
            lost_after_ms: spec.lost_after_ms,
            segment_bytes: self.segment_bytes,
            stream_pipe: None,
            terminal: None,
            beside: None,
        })
    }
}

/// Gives a command that is to run beside a workload's task the setting of that task.
fn join_task(workloads: &Workloads, assignment: &mut Assignment) -> anyhow::Result<()> {
    let Some(task) = assignment.exec.beside else { return Ok(()) };
    let setting = workloads.setting_of(task).context("the instance's task is not running")?;
    assignment.masked.extend(setting.secrets.values().cloned());
    assignment.beside = Some(setting);
    Ok(())
}
