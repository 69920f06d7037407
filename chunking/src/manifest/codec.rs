//! A manifest as bytes: a version, and then each entry as a postcard record.

use std::ops::Range;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{BadManifest, Builder, Item, Kind, Manifest, Meta};

const VERSION: u8 = 1;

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
        let mut bytes = vec![VERSION];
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
            };
            let record = Record { depth, name: self.name(id), meta: entry.meta, item };
            bytes = postcard::to_extend(&record, bytes).expect("writing to memory cannot fail");
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, BadManifest> {
        let newer = BadManifest::Malformed("it is from a newer covey");
        let mut rest = bytes.strip_prefix(&[VERSION]).ok_or(newer)?;
        let mut builder = Builder::default();
        while !rest.is_empty() {
            let (Record { depth, name, meta, item }, after) =
                postcard::take_from_bytes(rest).map_err(|_| BadManifest::Malformed("a record"))?;
            builder.push(depth.into(), name, meta, item)?;
            rest = after;
        }
        builder.finish()
    }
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
    use super::*;

    #[test]
    fn the_bytes_are_pinned_and_read_back() {
        let bytes = sample().encode();
        insta::assert_snapshot!(bytes.escape_ascii());
        assert_eq!(Manifest::decode(&bytes), Ok(sample()));
    }

    #[test]
    fn too_many_extents_are_refused_before_they_are_read() {
        let count = Manifest::MAX_ENTRIES + 1;
        let mut bytes = postcard::to_extend(&(1u8, 0u8, 1u8, count), Vec::new()).unwrap();
        bytes.resize(bytes.len() + 2 * count, 0);
        assert_eq!(postcard::from_bytes::<Item>(&bytes), Err(postcard::Error::SerdeDeCustom));
    }
}
