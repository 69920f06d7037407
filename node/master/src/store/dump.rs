//! The whole state as one stream: a backup, or a snapshot on its way to another master.
//!
//! It is a line with the store's format; each row's key and value, after their lengths in four big-endian
//! bytes each; an empty row; and the BLAKE3 of all that. It owes nothing to RocksDB's own formats.

use std::io::{self, BufRead, BufWriter, Read, Write};

use anyhow::{Context, ensure};
use rocksdb::{IteratorMode, ReadOptions, WriteBatch};

use super::{Database, FORMAT};

const HEADING: &str = "covey backup ";
const BATCH_BYTES: usize = 4 << 20;
const BLOCK_BYTES: usize = 256 << 10;

/// A reader or a writer that hashes the bytes that pass through it.
struct Hashed<T> {
    inner: T,
    hasher: blake3::Hasher,
}

impl<T> Hashed<T> {
    fn new(inner: T) -> Self {
        Self { inner, hasher: blake3::Hasher::new() }
    }
}

impl Database {
    /// Writes the state as of one moment, whatever is committed meanwhile.
    pub(crate) fn dump(&self, to: impl Write) -> anyhow::Result<()> {
        let mut to = BufWriter::with_capacity(BLOCK_BYTES, Hashed::new(to));
        writeln!(to, "{HEADING}{FORMAT}")?;
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        for row in
            self.db.iterator_opt(IteratorMode::Start, options).chain([Ok(Default::default())])
        {
            let (key, value) = row.inspect_err(|error| self.note_fault(error))?;
            for part in [key, value] {
                to.write_all(&(part.len() as u32).to_be_bytes())?;
                to.write_all(&part)?;
            }
        }
        let Hashed { inner: mut to, hasher } = to.into_inner().map_err(|it| it.into_error())?;
        Ok(to.write_all(hasher.finalize().as_bytes())?)
    }

    /// Reads a dump into an empty database, which is of no use if this fails.
    pub(crate) fn load(&self, from: impl Read) -> anyhow::Result<()> {
        let mut from = io::BufReader::with_capacity(BLOCK_BYTES, from);
        let mut line = Vec::new();
        (&mut from).take(64).read_until(b'\n', &mut line)?;
        let format = str::from_utf8(&line)
            .ok()
            .and_then(|it| it.strip_prefix(HEADING)?.trim_end().parse::<u32>().ok());
        let format = format.context("it is not a backup")?;
        ensure!(format == FORMAT, "it has format {format}, from a newer covey");
        let mut from = Hashed::new(from);
        let mut batch = WriteBatch::default();
        from.hasher.update(&line);
        loop {
            let key = read_part(&mut from)?;
            let value = read_part(&mut from)?;
            if key.is_empty() {
                break;
            }
            batch.put(key, value);
            if batch.size_in_bytes() > BATCH_BYTES {
                self.write(std::mem::take(&mut batch))?;
            }
        }
        let Hashed { inner: from, hasher } = from;
        let mut hash = Vec::new();
        from.take(blake3::OUT_LEN as u64 + 1).read_to_end(&mut hash)?;
        ensure!(hasher.finalize().as_bytes()[..] == hash, "it is damaged");
        self.write(batch)?;
        self.flush()
    }
}

fn read_part(from: &mut impl Read) -> anyhow::Result<Vec<u8>> {
    let mut take = |length: u64| {
        let mut bytes = Vec::with_capacity(length.min(1 << 16) as usize);
        from.take(length).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == length, "it is cut short, or damaged");
        Ok(bytes)
    };
    let length = take(4)?.iter().fold(0, |length, &byte| length << 8 | u64::from(byte));
    take(length)
}

impl<T: Write> Write for Hashed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: Read> Read for Hashed<T> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }
}

/// Dumps on a thread, as fast as the stream is read. A dump that fails only ends early.
pub(crate) fn stream_dump(state: Database) -> tokio::sync::mpsc::Receiver<Vec<u8>> {
    struct Blocks(tokio::sync::mpsc::Sender<Vec<u8>>);

    impl Write for Blocks {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let block = &bytes[..bytes.len().min(BLOCK_BYTES)];
            self.0.blocking_send(block.to_vec()).map(|()| block.len()).map_err(io::Error::other)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let (sender, blocks) = tokio::sync::mpsc::channel(4);
    tokio::task::spawn_blocking(move || state.dump(Blocks(sender)));
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{ReadTables, Table, batch};

    const NUMBERS: Table<u32, u32> = Table::new(b'n');

    #[test]
    fn a_dump_is_of_one_moment() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] =
            ["from", "to"].map(|name| Database::open_or_create(&folder.path().join(name)).unwrap());
        let fill =
            |value| from.write(batch((0..200_000).map(|key| NUMBERS.put(key, &value)))).unwrap();
        fill(1);
        // The dump has more blocks than can wait to be read.
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut blocks = runtime.block_on(async { stream_dump(from.clone()) });
        let first = blocks.blocking_recv();
        fill(2);
        let dump =
            Vec::from_iter(first.into_iter().chain(std::iter::from_fn(|| blocks.blocking_recv())));
        to.load(&dump.concat()[..]).unwrap();
        assert_eq!(to.all(NUMBERS).map(Result::unwrap).sum::<u32>(), 200_000);
    }

    #[test]
    fn only_a_whole_dump_of_this_format_loads() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] =
            ["from", "to"].map(|name| Database::open_or_create(&folder.path().join(name)).unwrap());
        from.write(batch([NUMBERS.put(1, &10), NUMBERS.put(2, &20)])).unwrap();
        let mut dump = Vec::new();
        from.dump(&mut dump).unwrap();
        for at in 0..dump.len() {
            let mut damaged = dump.clone();
            damaged[at] ^= 1;
            assert!(to.load(&damaged[..]).is_err() && to.load(&dump[..at]).is_err(), "{at}");
        }
        assert_eq!(
            to.load(&b"covey backup 2\n"[..]).unwrap_err().to_string(),
            "it has format 2, from a newer covey"
        );
        to.load(&dump[..]).unwrap();
        assert_eq!(Vec::from_iter(to.all(NUMBERS).map(Result::unwrap)), [10, 20]);
    }
}
