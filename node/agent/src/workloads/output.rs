//! The output of a task or of its check, with the task's secrets masked.

use std::future::{pending, poll_fn};

use covey_output::SecretMask;

use crate::os::Output;

/// How much of the end of the output goes into the cause of a failure.
const TAIL_BYTES: usize = 160;

pub(super) struct MaskedOutput {
    /// `None` once it has ended.
    pipe: Option<Output>,
    mask: Option<SecretMask>,
    tail: Vec<u8>,
}

impl MaskedOutput {
    pub(super) fn new(pipe: Output, mask: Option<SecretMask>) -> Self {
        Self { pipe: Some(pipe), mask, tail: Vec::new() }
    }

    pub(super) fn tail(&self) -> &[u8] {
        &self.tail
    }

    /// Waits for more, and for ever once the pipe has ended. Cancel-safe.
    pub(super) async fn next(&mut self) -> Vec<u8> {
        let Some(pipe) = &mut self.pipe else { return pending().await };
        let mut bytes = Vec::new();
        let is_open = poll_fn(|task| pipe.poll_read(task, &mut bytes)).await;
        self.pipe.take_if(|_| !is_open);
        self.pass(bytes)
    }

    /// Takes what is left, once its writers have gone.
    pub(super) async fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(mut pipe) = self.pipe.take() {
            pipe.read_rest(&mut bytes).await;
        }
        self.pass(bytes)
    }

    fn pass(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        if let Some(mask) = &mut self.mask {
            bytes = mask.apply(&bytes, self.pipe.is_none());
        }
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        bytes
    }
}
