//! A supervisor's link to its agent, which may die and come back.

use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Channel, FromSupervisor, ToSupervisor};
use crate::os::Listener;

/// `In` and `Out` are the messages that it receives and sends.
pub(crate) struct AgentLink<In = ToSupervisor, Out = FromSupervisor> {
    messages: PhantomData<fn(Out) -> In>,
    listener: Listener,
    channel: Option<Channel>,
}

pub(crate) enum AgentEvent<In = ToSupervisor> {
    /// An agent has connected. It may be a new one, which knows only that the task is running.
    Connected,
    Message(In),
    Gone,
}

impl<In: DeserializeOwned, Out: Serialize> AgentLink<In, Out> {
    pub(crate) fn new(listener: Listener) -> Self {
        Self { messages: PhantomData, listener, channel: None }
    }

    /// Waits for an agent, or for its next message. Cancel-safe.
    pub(crate) async fn next(&mut self) -> AgentEvent<In> {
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
    pub(crate) fn send(&mut self, report: &Out) {
        if let Some(channel) = &mut self.channel {
            channel.send(report);
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_backed_up)
    }
}
