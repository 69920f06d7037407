//! A job that has been admitted, and waits for the check of its user's password.

use covey_wire::ToEndpoint;

use super::{MAX_HELD_MESSAGES, PushEffect, Role};
use crate::Effect;
use crate::admission::Admitted;
use crate::context::Context;

pub(super) struct AwaitingPassword {
    admitted: Admitted,
    /// What the master has sent since the grant, taking the job to have started.
    held: Vec<HeldMessage>,
}

pub(super) enum HeldMessage {
    Push(PushEffect),
    Rate(Option<u64>),
    Endpoint(ToEndpoint),
}

/// Whether the job must wait for a check. If not, a check would pass whatever it was given.
pub(super) fn is_needed(cx: &Context, role: Role, admitted: &Admitted) -> bool {
    // An upgrade acts as no user, and so has no password.
    if role == Role::Target && admitted.spec.operation.is_for_upgrade() {
        return false;
    }
    let is_other_user = user_of(role, admitted).is_some();
    cx.config.policy.needs_password() || (cx.config.logon_needs_password && is_other_user)
}

fn user_of(role: Role, admitted: &Admitted) -> Option<&String> {
    match role {
        Role::Target => admitted.spec.run_as.as_ref(),
        Role::Endpoint => admitted.spec.operation.endpoint()?.user.as_ref(),
    }
}

impl AwaitingPassword {
    pub(super) fn ask(cx: &mut Context, role: Role, admitted: Admitted) -> Self {
        cx.emit(Effect::CheckPassword {
            job: admitted.spec.id,
            role,
            user: user_of(role, &admitted).cloned(),
            password: admitted.secrets.password.clone(),
        });
        Self { admitted, held: Vec::new() }
    }

    pub(super) fn hold(&mut self, message: HeldMessage) {
        if self.held.len() < MAX_HELD_MESSAGES {
            self.held.push(message);
        }
    }

    pub(super) fn into_parts(self) -> (Admitted, Vec<HeldMessage>) {
        (self.admitted, self.held)
    }
}

#[cfg(test)]
mod tests {
    use covey_types::HostId;
    use covey_wire::Down;

    use crate::testing::*;
    use crate::{Input, Role};

    fn checked(role: Role, result: Result<(), &str>) -> Input {
        Input::PasswordChecked { job: JOB, role, result: result.map_err(String::from) }
    }

    #[test]
    fn a_push_starts_after_its_password_and_then_hears_what_came_meanwhile() {
        let mut host = Host::with_policy("auth = 'pam'");
        host.start(&spec(JOB, push(None)));
        host.start(&spec(JOB, push(None)));
        host.receive(Down::BanPeer { job: JOB, host: HostId(9) });
        host.flush_journal();
        assert_eq!(host.take(), ["CheckPassword"]);
        host.input(checked(Role::Target, Ok(())));
        host.flush_journal();
        assert_eq!(host.take(), ["push Start", "push BanPeer"]);
    }

    #[test]
    fn a_job_that_is_cancelled_during_the_check_never_starts() {
        let mut host = Host::with_policy("auth = 'pam'");
        host.start(&spec(JOB, exec()));
        host.receive(Down::Cancel { job: JOB, discard: false });
        host.input(checked(Role::Target, Ok(())));
        host.flush_journal();
        assert_eq!(host.take(), ["CheckPassword", "result 1 cancelled Cancelled"]);
    }

    #[test]
    fn a_wrong_password_is_tried_once_in_each_role() {
        let mut host = Host::with_policy("auth = 'pam'");
        let job = spec(JOB, push(Some(HOST)));
        host.start(&job);
        host.start_endpoint(&job);
        host.take();
        host.input(checked(Role::Target, Err("wrong")));
        host.input(checked(Role::Endpoint, Err("wrong")));
        host.flush_journal();
        assert_eq!(host.take(), ["endpoint 1 denied", "result 1 denied PasswordRefused"]);
        host.start(&job);
        host.start_endpoint(&job);
        assert_eq!(host.take(), ["alarm 1", "endpoint 1 failed"]);
    }
}
