//! How other tasks ask the fleet for things.

use tokio::sync::{mpsc, oneshot};

use super::{Call, Fleet};
use crate::Failure;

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
