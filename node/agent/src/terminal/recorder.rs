//! Writes a terminal's recording to the spool, as its job's stdout.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use covey_output::{MAX_RECORDING_BYTES, Recording, SecretMask};
use covey_spec::WindowSize;

const WRITE_EVERY_BYTES: usize = 256 << 10;

pub(super) struct Recorder {
    recording: Recording,
    /// Present in a shell that has a task's secrets.
    mask: Option<SecretMask>,
    began: Instant,
    /// An error ends the recording and not the shell, which may be there to mend a full disk.
    file: io::Result<File>,
    size_bytes: u64,
}

impl Recorder {
    pub(super) fn new(
        spool: &Path,
        size: WindowSize,
        term: Option<&str>,
        mask: Option<SecretMask>,
    ) -> Self {
        let recording = Recording::new(covey_base::wall_time(), size, term);
        Self {
            recording,
            mask,
            began: Instant::now(),
            file: crate::spool::create_stdout(spool),
            size_bytes: 0,
        }
    }

    pub(super) fn handle_output(&mut self, bytes: &[u8]) {
        let masked = self.mask.as_mut().map(|it| it.apply(bytes, false));
        self.recording.handle_output(self.began.elapsed(), masked.as_deref().unwrap_or(bytes));
        if self.recording.waiting_bytes() >= WRITE_EVERY_BYTES {
            self.flush();
        }
    }

    pub(super) fn handle_resize(&mut self, size: WindowSize) {
        self.recording.handle_resize(self.began.elapsed(), size);
    }

    /// Like [`Self::flush`], with whatever was held back as the possible start of a secret.
    pub(super) fn finish(&mut self) -> u64 {
        if let Some(rest) =
            self.mask.take().map(|mut it| it.apply(&[], true)).filter(|it| !it.is_empty())
        {
            self.handle_output(&rest);
        }
        self.flush()
    }

    /// Returns the size of the recording on disk.
    pub(super) fn flush(&mut self) -> u64 {
        let lines = self.recording.take_lines();
        match self.file.as_mut().map(|file| file.write_all(&lines)) {
            Ok(Ok(())) => self.size_bytes += lines.len() as u64,
            Ok(Err(error)) => self.file = Err(error),
            Err(_) => {}
        }
        self.size_bytes
    }

    /// Why the recording is not whole, if it is not.
    pub(super) fn notice(&self) -> Option<String> {
        match &self.file {
            Err(error) => Some(format!("the recording has been cut short: {error}")),
            Ok(_) => self.recording.is_full().then(|| {
                format!("the recording has been cut short at {} MiB", MAX_RECORDING_BYTES >> 20)
            }),
        }
    }
}
