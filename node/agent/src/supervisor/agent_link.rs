//! A supervisor's link to its agent, which may die and come back.

use std::time::Duration;

use super::protocol::{Channel, FromSupervisor, ToSupervisor};
use crate::os::Listener;

pub(super) struct AgentLink {
    listener: Listener,
    channel: Option<Channel>,
}

pub(super) enum AgentEvent {
    /// An agent has connected. It may be a new one, which knows only that the task is running.
    Connected,
    Message(ToSupervisor),
    Gone,
}

impl AgentLink {
    pub(super) fn new(listener: Listener) -> Self {
        Self { listener, channel: None }
    }

    /// Waits for an agent, or for its next message. Cancel-safe.
    pub(super) async fn next(&mut self) -> AgentEvent {
        loop {
            if let Some(channel) = &mut self.channel {
                if let Some(message) = channel.receive().await {
                    return AgentEvent::Message(message);
                }
                self.channel = None;
                return AgentEvent::Gone;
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

    /// The report is dropped while there is no agent.
    pub(super) fn send(&mut self, report: &FromSupervisor) {
        if let Some(channel) = &mut self.channel {
            channel.send(report);
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_backed_up)
    }
}
