//! Makes an artifact of a payload: stores it, signs its hashes for good, and works out the hash of its content.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, bail, ensure};
use covey_base::frame;
use covey_chunking::{
    EntryId, FileTree, FilterRules, Kind, Manifest, Payload, PieceHash, PieceIndex, Skip,
};
use covey_pki::SecretKey;
use covey_spec::{ArtifactContent, ArtifactId, ReadOptions, WriteOptions};
use covey_swarm::HashBook;
use covey_types::{CipherKey, JobId};

use super::fetch::opener;
use super::lease::Lease;
use super::reader::ArtifactReader;
use super::store::ArtifactStore;
use super::writer::Writer;
use crate::rate_limit::JobRate;
use crate::receive::Target;
use crate::trailer::Trailer;
use crate::{ReceiveJob, Receiver, ReceiverEvent, Source};

/// What the leader has drawn for an artifact that is about to be put.
#[derive(Clone, Copy)]
pub struct NewArtifact {
    pub id: ArtifactId,
    pub family: u64,
    pub payload_key: CipherKey,
}

/// An artifact that is whole in this store's cache.
pub struct Sealed {
    pub content: ArtifactContent,
    pub blake3: [u8; 32],
    pub size_bytes: u64,
    /// Absent for a folder.
    pub file_mode: Option<u16>,
    pub lease: Lease,
}

/// A push whose payload goes into the store. Dropping it ends the transfer.
pub struct Put {
    pub receiver: Receiver,
    job: JobId,
    new: NewArtifact,
    lease: Lease,
    folder: Arc<OnceLock<PathBuf>>,
}

impl Put {
    pub fn start(
        store: &ArtifactStore,
        job: ReceiveJob,
        new: NewArtifact,
        report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let (lease, folder) =
            (store.pin(new.id, Arc::default()), Arc::<OnceLock<PathBuf>>::default());
        let opener = opener(store, new.id, new.family, lease.arrivals.clone(), folder.clone());
        let (own_store, own_folder) = (store.clone(), folder.clone());
        let report = move |event| {
            // What has arrived serves the next attempt.
            if matches!(&event, ReceiverEvent::Finished { outcome, .. } if outcome.status != covey_report::Status::Ok)
            {
                own_folder
                    .get()
                    .into_iter()
                    .for_each(|folder| own_store.lock().catalog.add(folder.clone()));
            }
            report(event);
        };
        let (id, rate) = (job.id, JobRate::new(job.bytes_per_second));
        store.make_room(&mut store.lock(), job.descriptor.data_bytes);
        let receiver = Receiver::spawn_into(store.0.identity.clone(), job, opener, rate, report)?;
        store.lock().puts.insert(id, receiver.offerer());
        Ok(Self { receiver, job: id, new, lease, folder })
    }

    /// Call it once the receiver has finished `ok`. It reads the whole artifact.
    pub fn seal(&self) -> anyhow::Result<Sealed> {
        let lease = self.lease.store.pin(self.new.id, self.lease.arrivals.clone());
        seal(lease, self.new, self.folder.get().context("nothing has arrived")?.clone())
    }
}

impl Drop for Put {
    fn drop(&mut self) {
        self.lease.store.lock().puts.remove(&self.job);
    }
}

/// Makes an artifact of a file or a folder on this machine.
pub fn put_local(store: &ArtifactStore, path: &Path, new: NewArtifact) -> anyhow::Result<Sealed> {
    let options = ReadOptions { contents_only: true, ..ReadOptions::default() };
    let source = Source::for_push(
        &[path.into()],
        &FilterRules::default(),
        options,
        &WriteOptions::default(),
    )?;
    let (payload, listing) = Payload::of(source.manifest().clone())?;
    let read = |piece, bytes: &mut [u8]| source.read(piece, bytes, &|_, _| ()).map(drop);
    let book = hash_and_sign(&payload, read)?;
    let lease = store.pin(new.id, Arc::default());
    store.make_room(&mut store.lock(), payload.descriptor().data_bytes);
    let site = store.prepare_site(new.id, new.family)?;
    let folder = site.folder.clone();
    let write_all = || {
        let writer = Writer::open(site, payload, listing, book.clone(), lease.arrivals.clone())?;
        let mut bytes = Vec::new();
        for piece in writer.content.payload.data_pieces() {
            if !writer.reuse(piece, &mut bytes, &|| false)? {
                read(piece, &mut bytes)?;
                writer.write(&writer.verify(
                    piece,
                    &bytes,
                    &book.hash(piece).context("a piece has no hash")?,
                )?)?;
            }
        }
        anyhow::Ok(())
    };
    write_all().inspect_err(|_| store.lock().catalog.add(folder.clone()))?;
    seal(lease, new, folder)
}

/// A book for a payload that never leaves this process as it is signed here.
pub(super) fn hash_and_sign(
    payload: &Payload,
    mut read: impl FnMut(PieceIndex, &mut [u8]) -> anyhow::Result<()>,
) -> anyhow::Result<Arc<HashBook>> {
    let mut bytes = Vec::new();
    let hash = |piece| {
        bytes.resize(payload.length(piece), 0);
        read(piece, &mut bytes).map(|()| payload.hash(piece, &bytes))
    };
    let hashes =
        (0..payload.descriptor().piece_count).map(hash).collect::<anyhow::Result<Vec<_>>>()?;
    let blake3 = FileTree::of(payload).and_then(|tree| {
        let holes = Vec::from_iter(tree.holes().into_iter().map(FileTree::hash_hole));
        tree.fold(|piece| hashes.get(piece as usize).copied(), &holes)
    });
    let trailer =
        frame::encode(&Trailer { blake3: blake3.map(|hash| hash.0.into()), ..Trailer::default() });
    let book = book_for(payload, JobId(0), &SecretKey::generate());
    sign_all(&book, &hashes, &trailer).map(|()| book.into())
}

fn book_for(payload: &Payload, id: ArtifactId, key: &SecretKey) -> HashBook {
    let shape = payload.descriptor();
    HashBook::for_source(
        shape.known_piece_count(),
        shape.listing.piece_bytes(),
        &id.0.to_be_bytes(),
        key.signer(),
    )
}

fn sign_all(book: &HashBook, hashes: &[PieceHash], trailer: &[u8]) -> anyhow::Result<()> {
    for (page, pieces) in
        (0..).map(|page| (page, book.pieces_of(page))).take_while(|(_, pieces)| !pieces.is_empty())
    {
        book.sign_page(page, &hashes[pieces.start as usize..pieces.end as usize]);
    }
    book.sign_trailer(trailer).context("a page is unsigned")
}

fn seal(
    lease: Lease,
    NewArtifact { id, family, payload_key }: NewArtifact,
    folder: PathBuf,
) -> anyhow::Result<Sealed> {
    let finish = || {
        let arrived = lease.arrivals.content().context("nothing has arrived")?;
        let manifest = arrived.payload.manifest();
        check(manifest)?;
        let blake3 = content_hash(&mut lease.reader()?)?;
        let key = SecretKey::generate();
        let book = book_for(&arrived.payload, id, &key).with_payload_key(Some(payload_key));
        let shape = arrived.payload.descriptor().clone();
        let hashes: Option<Vec<_>> =
            (0..shape.piece_count).map(|piece| arrived.book.hash(piece)).collect();
        let (hashes, trailer) =
            hashes.zip(arrived.book.trailer_body()).context("some of its hashes are missing")?;
        sign_all(&book, &hashes, trailer)?;
        let content =
            ArtifactContent { id, family, shape, signer: key.public().0.into(), payload_key };
        arrived.save(&folder, content.clone(), &book).context("cannot store the artifact")?;
        let size_bytes = manifest.ids().map(|id| manifest.size(id)).sum();
        anyhow::Ok((
            content,
            blake3,
            size_bytes,
            manifest.is_one_file().then(|| manifest.entry(0).meta.mode),
        ))
    };
    let finished = finish();
    lease.store.lock().catalog.add(folder);
    let (content, blake3, size_bytes, file_mode) = finished?;
    lease.arrivals.end(covey_report::Outcome::ok());
    Ok(Sealed { content, blake3, size_bytes, file_mode, lease })
}

fn check(manifest: &Manifest) -> anyhow::Result<()> {
    ensure!(
        manifest.archive().is_none() && !manifest.has_several_sources(),
        "an artifact is one file or folder, without owners"
    );
    ensure!(
        manifest.is_one_file() || manifest.name(0).is_empty(),
        "the source has sent a folder, and not its contents"
    );
    if let Some(id) =
        manifest.ids().find(|&id| manifest.entry(id).kind == Kind::Skipped(Skip::Unreadable))
    {
        bail!("the source cannot read {}", String::from_utf8_lossy(&manifest.path(id)));
    }
    Ok(())
}

/// A file's own BLAKE3. For a folder, that of each entry's path, kind, mode and content. Times do not count, and neither do hard links.
fn content_hash(reader: &mut ArtifactReader) -> anyhow::Result<[u8; 32]> {
    let manifest = reader.manifest().clone();
    let mut hash_file = |entry| {
        anyhow::Ok(*blake3::Hasher::new().update_reader(reader.file(entry))?.finalize().as_bytes())
    };
    if manifest.is_one_file() {
        return hash_file(0);
    }
    let mut files = BTreeMap::<EntryId, [u8; 32]>::new();
    let mut hasher = blake3::Hasher::new_derive_key("covey artifact folder 1");
    for id in manifest.ids().skip(1) {
        let (kind, mode_of, content) = match manifest.entry(id).kind {
            Kind::Folder { .. } => (b'd', id, [0; 32]),
            Kind::File { .. } => (b'f', id, *files.entry(id).or_insert(hash_file(id)?)),
            Kind::HardLink { to } => {
                (b'f', to, *files.get(&to).context("a hard link leads to no file")?)
            }
            Kind::Symlink { .. } => (b'l', id, blake3::hash(manifest.target(id)).into()),
            Kind::Skipped(_) | Kind::Special(_) => continue,
        };
        let mode = if kind == b'l' { 0 } else { manifest.entry(mode_of).meta.mode };
        hasher
            .update(&manifest.path(id))
            .update(&[0, kind])
            .update(&mode.to_be_bytes())
            .update(&content);
    }
    Ok(hasher.finalize().into())
}
