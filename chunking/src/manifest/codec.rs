//! A manifest as bytes: a version, any extensions, and then each entry as a postcard record.

use std::ops::Range;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::records::{append, records, take};
use super::{Archive, BadManifest, Builder, Item, Kind, Manifest, Meta};

/// A manifest with no extension has this version, which every receiver reads.
const PLAIN: u8 = 1;
/// After this version come the count of extensions, in one byte, and then those.
const EXTENDED: u8 = 2;
const RIGHTS: &str = "rights";
const NAMES: &str = "names";
/// The extension that marks a manifest of several sources. Its body is empty.
const SEVERAL_SOURCES: &str = "several_sources";
const FROM_NEWER: BadManifest = BadManifest::Malformed("it is from a newer covey");

#[derive(Serialize, Deserialize)]
struct Extension<'a> {
    name: &'a str,
    /// A receiver that does not know the extension must refuse the manifest.
    is_required: bool,
    #[serde(with = "serde_bytes")]
    body: &'a [u8],
}

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    depth: u16,
    #[serde(with = "serde_bytes")]
    name: &'a [u8],
    meta: Meta,
    #[serde(borrow)]
    item: Item<'a>,
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = encode_head(self);
        let mut ends = Vec::new();
        for id in self.ids() {
            let entry = self.entry(id);
            while ends.pop_if(|end| *end <= id).is_some() {}
            let depth = ends.len() as u16;
            let item = match entry.kind {
                Kind::Folder { end } => {
                    ends.push(end);
                    Item::Folder
                }
                Kind::File { size_bytes } => {
                    Item::File { size_bytes, extents: self.extents(id).map(Vec::from) }
                }
                Kind::Symlink { .. } => Item::Symlink(self.target(id)),
                Kind::HardLink { to } => Item::HardLink(to),
                Kind::Skipped(why) => Item::Skipped(why),
                Kind::Special(special) => Item::Special(special),
            };
            append(&mut bytes, &Record { depth, name: self.name(id), meta: entry.meta, item });
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, BadManifest> {
        let (mut builder, archive) = match bytes.split_off_first() {
            Some(&PLAIN) => Default::default(),
            Some(&EXTENDED) => decode_extensions(&mut bytes)?,
            _ => return Err(FROM_NEWER),
        };
        for record in records(bytes) {
            let Record { depth, name, meta, item } = record?;
            builder.push(depth.into(), name, meta, item)?;
        }
        builder.finish_with(archive)
    }
}

/// The version, and any extensions.
fn encode_head(manifest: &Manifest) -> Vec<u8> {
    let mut extensions = Vec::new();
    if let Some(archive) = manifest.archive() {
        extensions.extend([(RIGHTS, archive.encode_rights()), (NAMES, archive.encode_names())]);
    }
    if manifest.has_several_sources() {
        extensions.push((SEVERAL_SOURCES, Vec::new()));
    }
    if extensions.is_empty() {
        return vec![PLAIN];
    }
    let mut bytes = vec![EXTENDED, extensions.len() as u8];
    for (name, body) in &extensions {
        append(&mut bytes, &Extension { name, is_required: true, body });
    }
    bytes
}

fn decode_extensions(bytes: &mut &[u8]) -> Result<(Builder, Option<Archive>), BadManifest> {
    let mut builder = Builder::default();
    let mut archive = None::<Archive>;
    for _ in 0..take::<u8>(bytes)? {
        match take(bytes)? {
            Extension { name: RIGHTS, body, .. } => {
                archive.get_or_insert_default().decode_rights(body)?
            }
            Extension { name: NAMES, body, .. } => {
                archive.get_or_insert_default().decode_names(body)?
            }
            Extension { name: SEVERAL_SOURCES, .. } => builder = Builder::for_several_sources(),
            Extension { is_required: true, .. } => return Err(FROM_NEWER),
            Extension { .. } => {}
        }
    }
    Ok((builder, archive))
}

/// An extent takes up to eight times more memory than its record, so their number is checked first.
pub(super) fn bounded_extents<'a, D: Deserializer<'a>>(
    from: D,
) -> Result<Option<Vec<Range<u64>>>, D::Error> {
    Ok(Option::<Extents>::deserialize(from)?.map(|extents| extents.0))
}

struct Extents(Vec<Range<u64>>);

impl<'a> Deserialize<'a> for Extents {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Extents {
    type Value = Self;

    fn expecting(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(to, "at most {} extents", Manifest::MAX_ENTRIES)
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let count = items.size_hint().unwrap_or(usize::MAX);
        if count > Manifest::MAX_ENTRIES {
            return Err(A::Error::invalid_length(count, &self));
        }
        while let Some(extent) = items.next_element()? {
            self.0.push(extent);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::sample;
    use super::super::{Account, ArchiveBuilder, Rights, Special};
    use super::*;

    #[test]
    fn the_bytes_are_pinned_and_read_back() {
        let bytes = sample().encode();
        insta::assert_snapshot!(bytes.escape_ascii());
        assert_eq!(Manifest::decode(&bytes), Ok(sample()));
    }

    fn archived(rights: &[Rights]) -> Result<Manifest, BadManifest> {
        let mut builder = Builder::default();
        builder.push(0, b"", Meta::default(), Item::Folder)?;
        builder.push(
            1,
            b"a",
            Meta::default(),
            Item::Special(Special::Block { major: 8, minor: 1 }),
        )?;
        builder.push(1, b"b", Meta::default(), Item::HardLink(1))?;
        let mut archive = ArchiveBuilder::default();
        rights.iter().try_for_each(|it| archive.push(it.clone()))?;
        let mut archive = archive.finish();
        archive.add_name(Account::User(105), "postgres")?;
        builder.finish_with(Some(archive))
    }

    fn rights(uid: u32, key: &[u8]) -> Rights {
        Rights::new(uid, 7, &[(key.into(), b"v".into())].into())
    }

    #[test]
    fn an_archives_bytes_are_pinned_and_read_back() {
        let manifest = archived(&[105, 0, 105].map(|uid| rights(uid, b"user.k"))).unwrap();
        let bytes = manifest.encode();
        insta::assert_snapshot!(bytes.escape_ascii());
        assert_eq!(manifest.archive().unwrap().distinct().len(), 2);
        assert_eq!(Manifest::decode(&bytes), Ok(manifest));
    }

    #[test]
    fn an_archive_has_sound_rights_for_each_entry() {
        let good = rights(1, b"user.k");
        assert!(archived(&[good.clone(), good.clone()]).is_err());
        for bad in [rights(u32::MAX, b"user.k"), rights(1, b""), rights(1, b"user.\0")] {
            assert!(archived(&[good.clone(), good.clone(), bad]).is_err());
        }
    }

    #[test]
    fn an_unknown_extension_is_passed_over_unless_it_is_required() {
        for (is_required, expected) in [(false, Ok(sample())), (true, Err(FROM_NEWER))] {
            let mut bytes = vec![EXTENDED, 1];
            append(&mut bytes, &Extension { name: "flags", is_required, body: b"abc" });
            bytes.extend(&sample().encode()[1..]);
            assert_eq!(Manifest::decode(&bytes), expected);
        }
    }

    #[test]
    fn too_many_extents_are_refused_before_they_are_read() {
        let count = Manifest::MAX_ENTRIES + 1;
        let mut bytes = postcard::to_extend(&(1u8, 0u8, 1u8, count), Vec::new()).unwrap();
        bytes.resize(bytes.len() + 2 * count, 0);
        assert_eq!(postcard::from_bytes::<Item>(&bytes), Err(postcard::Error::SerdeDeCustom));
    }
}
