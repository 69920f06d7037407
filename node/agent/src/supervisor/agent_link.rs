//! A supervisor's link to its agent, which may die and come back.

use std::time::Duration;

use super::protocol::{Channel, FromSupervisor, ToSupervisor};
use crate::os::Listener;

pub(super) struct AgentLink {
    listener: Listener,
    channel: Option<Channel>,
}

pub(super) enum AgentEvent {
    /// It may be a new agent, which knows only that the task is running.
    Connected,
    Message(ToSupervisor),
    Gone,
}

impl AgentLink {
    pub(super) fn new(listener: Listener) -> Self {
        Self { listener, channel: None }
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> AgentEvent {
        loop {
            if let Some(channel) = &mut self.channel {
                let order = channel.receive().await;
                self.channel.take_if(|_| order.is_none());
                return order.map_or(AgentEvent::Gone, AgentEvent::Message);
            }
            match self.listener.accept().await {
                Ok(socket) => {
                    self.channel = Some(Channel::new(socket));
                    return AgentEvent::Connected;
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Does nothing while there is no agent.
    pub(super) fn send(&mut self, report: &FromSupervisor) {
        self.channel.iter_mut().for_each(|channel| channel.send(report));
    }

    pub(super) fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_backed_up)
    }
}
