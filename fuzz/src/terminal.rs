//! The stream between a terminal and its client.

use covey_types::cbor::encode;
use covey_wire::{TerminalChannel, TerminalMessage};

pub fn terminal(bytes: &[u8]) -> bool {
    let messages = crate::frames::<TerminalMessage>(bytes);
    let mut channel = TerminalChannel::default();
    channel.handle_link();
    for (message, _) in &messages {
        channel.send(b"output");
        if channel.handle_message(message.clone()).is_err() {
            channel.handle_link();
        }
        channel.consume(channel.received().len() / 2);
        while let Some(sent) = channel.poll_message() {
            assert!(encode(&sent).len() <= TerminalMessage::MAX_BYTES);
        }
    }
    !messages.is_empty()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    use TerminalMessage::{Bytes, Consumed, Exit, HangUp, Resume};
    let exit = Exit(covey_report::Outcome::ok().into());
    [Resume(0), Bytes("keys".into()), Consumed(6), Resume(8), exit, HangUp]
        .map(|it| encode(&it).to_vec())
        .into()
}
