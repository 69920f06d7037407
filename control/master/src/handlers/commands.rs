//! Takes each command to its handler.

use super::workloads;
use super::{
    approvals, artifacts, certificates, changes, drains, history, job_control, membership, secrets,
    security, syncs, uploads, users,
};
use crate::api::request::Command;
use crate::api::{AuditAction, Reply};
use crate::context::Context;
use crate::error::ApiError;
use crate::store::WEBHOOK_QUEUE;
use crate::subsystems::Subsystems;

#[expect(clippy::unit_arg, reason = "a command without an answer reads like the others")]
pub(super) fn carry_out(
    state: &mut Subsystems,
    cx: &mut Context,
    command: Command,
) -> Result<Reply, ApiError> {
    Ok(match command {
        Command::Submit(it) => Reply::Submit(job_control::submit(state, cx, it)?),
        Command::ControlJob(it) => Reply::ControlJob(job_control::control(state, cx, it)?),
        Command::CancelHosts(it) => Reply::CancelHosts(job_control::cancel_hosts(state, cx, it)?),
        Command::SetRate(it) => Reply::SetRate(job_control::set_rate(state, cx, it)?),
        Command::ExchangeSeals(it) => {
            Reply::ExchangeSeals(job_control::exchange_seals(state, cx, it)?)
        }
        Command::EndpointMessage(it) => {
            Reply::EndpointMessage(job_control::endpoint_message(state, cx, it)?)
        }
        Command::AppendInput(it) => Reply::AppendInput(job_control::append_input(state, cx, it)?),
        Command::CutInput(it) => Reply::CutInput(job_control::cut_input(state, cx, it)?),
        Command::StoreScript(it) => Reply::StoreScript(state.scripts.store_part(cx, it)?),

        Command::Propose(it) => Reply::Propose(changes::propose(state, cx, it)?),
        Command::Approve(it) => Reply::Approve(approvals::approve(state, cx, it)?),
        Command::Reject(it) => Reply::Reject(approvals::reject(state, cx, &it.caller, it.id)?),

        Command::AddSchedule(it) => {
            let (schedules, mut env) = state.schedules(cx);
            Reply::AddSchedule(schedules.add(&mut env, &it.caller, it.request)?)
        }
        Command::RemoveSchedule(it) => {
            let (schedules, mut env) = state.schedules(cx);
            Reply::RemoveSchedule(schedules.remove(&mut env, &it.caller, &it.name)?)
        }
        Command::PauseSchedule(it) => {
            let (schedules, mut env) = state.schedules(cx);
            Reply::PauseSchedule(schedules.set_paused(
                &mut env,
                &it.caller,
                &it.name,
                it.is_paused,
            )?)
        }
        Command::RunSchedule(it) => {
            let (schedules, mut env) = state.schedules(cx);
            Reply::RunSchedule(schedules.run_now(&mut env, &it.caller, &it.name)?)
        }

        Command::BeginPut(it) => Reply::BeginPut(artifacts::begin_put(state, cx, it)?),
        Command::OfferPut(it) => Reply::OfferPut(artifacts::offer_put(state, cx, it)?),
        Command::FinishPut(it) => {
            Reply::FinishPut(artifacts::finish_put(state, cx, &it.caller, it.id)?)
        }
        Command::AbandonPut(it) => Reply::AbandonPut(artifacts::abandon_put(state, cx, it.id)),
        Command::TagArtifact(it) => Reply::TagArtifact(artifacts::tag(state, cx, it)?),
        Command::ShareArtifact(it) => Reply::ShareArtifact(artifacts::share(state, cx, it)?),
        Command::RemoveArtifact(it) => Reply::RemoveArtifact(artifacts::remove(state, cx, it)?),
        Command::SetKeepers(it) => Reply::SetKeepers(artifacts::set_keepers(state, cx, it)?),
        Command::AddSync(it) => Reply::AddSync(syncs::add(state, cx, &it.caller, it.request)?),
        Command::RemoveSync(it) => {
            Reply::RemoveSync(syncs::remove(state, cx, &it.caller, &it.name)?)
        }
        Command::PauseSync(it) => {
            Reply::PauseSync(syncs::set_paused(state, cx, &it.caller, &it.name, it.is_paused)?)
        }

        Command::Deploy(it) => {
            Reply::Deploy(workloads::deploy(state, cx, &it.caller, &it.request)?)
        }
        Command::ControlWorkload(it) => Reply::ControlWorkload(workloads::control(state, cx, it)?),
        Command::PromoteWorkload(it) => {
            Reply::PromoteWorkload(workloads::promote(state, cx, &it.caller, &it.name, it.pause)?)
        }
        Command::RemoveWorkload(it) => {
            Reply::RemoveWorkload(workloads::remove(state, cx, &it.caller, &it.name)?)
        }

        Command::SetSecret(it) => Reply::SetSecret(secrets::set(state, cx, it)?),
        Command::RemoveSecret(it) => {
            Reply::RemoveSecret(secrets::remove(state, cx, &it.caller, &it.name)?)
        }

        Command::AddUser(it) => Reply::AddUser(users::add_user(state, cx, it)?),
        Command::RevokeUser(it) => {
            Reply::RevokeUser(users::revoke_user(state, cx, &it.caller, &it.name)?)
        }
        Command::ResetAdmin(it) => {
            Reply::ResetAdmin(users::reset_admin(state, cx, it.key_pem, it.public_key))
        }
        Command::CreateBearer(it) => Reply::CreateBearer(users::create_bearer(state, cx, it)?),
        Command::CreateLogin(it) => {
            Reply::CreateLogin(users::create_login(state, cx, &it.caller, it.token)?)
        }
        Command::OpenSession(it) => Reply::OpenSession(users::open_session(state, cx, it)?),
        Command::CloseSession(it) => {
            Reply::CloseSession(users::close_session(state, cx, it.session)?)
        }

        Command::CreateJoinToken(it) => {
            Reply::CreateJoinToken(membership::create_join_token(state, cx, it)?)
        }
        Command::Enrol(it) => Reply::Enrol(membership::enrol(state, cx, it.claim, it.key)?),
        Command::RevokeHosts(it) => {
            Reply::RevokeHosts(membership::revoke_hosts(state, cx, &it.caller, it.request)?)
        }

        Command::DrainHosts(it) => Reply::DrainHosts(drains::drain(&mut state.hosts, cx, it)?),
        Command::UndrainHosts(it) => {
            Reply::UndrainHosts(drains::undrain(&mut state.hosts, cx, it)?)
        }

        Command::RotateCa(it) => Reply::RotateCa(certificates::rotate_ca(state, cx, it)?),
        Command::RetireCa(it) => Reply::RetireCa(certificates::retire_ca(state, cx, it)?),
        Command::RemoveMaster(it) => {
            let leaving = state.cluster.remove_master(cx, &it.name, &it.masters)?;
            cx.audit(
                it.caller.name(),
                AuditAction::Change,
                None,
                &format!("removed the master {}", leaving.name),
            );
            Reply::RemoveMaster(leaving)
        }
        Command::ForgetMaster(it) => {
            Reply::ForgetMaster(state.cluster.forget_master(cx, it.number))
        }
        Command::MoveMaster(it) => {
            Reply::MoveMaster(state.cluster.move_master(cx, it.number, it.contact))
        }
        Command::AuthorizeBackup(it) => {
            state.access.check_disclosure(&it.caller)?;
            Reply::AuthorizeBackup(cx.audit(
                it.caller.name(),
                AuditAction::Change,
                None,
                "took a backup",
            ))
        }

        Command::RecordUpload(it) => Reply::RecordUpload(uploads::record_upload(state, cx, it)?),
        Command::AdoptUpload(it) => {
            Reply::AdoptUpload(uploads::adopt_upload(cx, it.user, &it.path)?)
        }
        Command::ForgetUploads(it) => {
            Reply::ForgetUploads(uploads::forget_uploads(state, cx, &it.uploads))
        }

        Command::AuditLogin(it) => Reply::AuditLogin(security::audit_login(cx, it)),
        Command::AuditRefusal(it) => Reply::AuditRefusal(security::audit_refusal(state, cx, it)),
        Command::AskForJournal(it) => {
            Reply::AskForJournal(security::ask_for_journal(state, cx, it.host, it.id, it.after))
        }
        Command::RecordMismatches(it) => Reply::RecordMismatches(security::record_mismatches(
            state,
            cx,
            it.host,
            &it.mismatches,
        )?),
        Command::RecordUnchecked(it) => {
            Reply::RecordUnchecked(security::record_unchecked(state, cx, it.host, &it.error))
        }

        Command::ForgetHistory(it) => Reply::ForgetHistory(history::forget(state, cx, it.step)?),
        Command::SaveRollup(it) => Reply::SaveRollup(history::save_rollup(cx, it)),
        Command::DequeueWebhook(it) => Reply::DequeueWebhook(cx.stage(WEBHOOK_QUEUE.delete(it.id))),
        Command::Barrier(_) => Reply::Barrier(()),
        Command::TestStore(_) => Reply::TestStore(cx.test_store()),
    })
}
