//! How other tasks ask the fleet for things.

use covey_job::JobId;
use tokio::sync::{mpsc, oneshot};

use super::{Call, Fleet};

/// Why a request was not carried out.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    /// No one that the fleet knows has asked.
    #[error("{0}")]
    Stranger(String),
    /// A refusal that must look like another failure, with its true reason for the audit log.
    #[error("{0}")]
    Veiled(Box<Failure>, String),
    #[error("{0}")]
    OverQuota(String),
    #[error("{0}")]
    TooFast(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("the change waits for a second person: covey job approve {0}")]
    Pending(JobId),
    #[error("{0}")]
    Busy(String),
    #[error(
        "the master is stopping, or has lost the lead; if this was a change, look whether it was made"
    )]
    Stopping,
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl Failure {
    /// Says where in a request it is.
    pub(crate) fn at(mut self, place: &str) -> Self {
        match &mut self {
            Self::Invalid(text) | Self::Forbidden(text) | Self::OverQuota(text) => {
                text.insert_str(0, &format!("{place}: "))
            }
            Self::Veiled(shown, _) => {
                **shown = std::mem::replace(&mut **shown, Self::Stopping).at(place)
            }
            _ => {}
        }
        self
    }

    pub(crate) fn veiling(self, reason: impl Into<String>) -> Self {
        Self::Veiled(self.into(), reason.into())
    }
}

#[derive(Clone)]
pub(crate) struct Mailbox(mpsc::Sender<Call>);

impl Mailbox {
    /// A write that cannot be refused.
    pub(crate) async fn change(
        &self,
        call: impl FnOnce(&mut Fleet) + Send + 'static,
    ) -> Result<(), Failure> {
        self.write(|fleet| {
            call(fleet);
            Ok(())
        })
        .await
    }

    pub(crate) fn new() -> (Self, mpsc::Receiver<Call>) {
        let (sender, calls) = mpsc::channel(1024);
        (Self(sender), calls)
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Fleet) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.call(Box::new(|fleet| _ = reply.send(read(fleet))), answer).await
    }

    /// Does not wait for the fleet to act.
    pub(crate) async fn tell(
        &self,
        call: impl FnOnce(&mut Fleet) + Send + 'static,
    ) -> Result<(), Failure> {
        self.0.send(Box::new(call)).await.map_err(|_| Failure::Stopping)
    }

    /// Answers only once all that has been decided so far is durable.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut Fleet) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        let call = |fleet: &mut Fleet| {
            let result = write(fleet);
            fleet.after_commit(|_| _ = reply.send(result));
        };
        self.call(Box::new(call), answer).await
    }

    async fn call<T>(
        &self,
        call: Call,
        answer: oneshot::Receiver<Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.0.send(call).await.map_err(|_| Failure::Stopping)?;
        answer.await.map_err(|_| Failure::Stopping)?
    }
}
