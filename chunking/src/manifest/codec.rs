//! A manifest as bytes: a version, and then each entry as a postcard record.

use serde::{Deserialize, Serialize};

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
        let (mut bytes, mut ends) = (vec![VERSION], Vec::new());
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
        let (mut rest, mut builder) =
            (bytes.strip_prefix(&[VERSION]).ok_or(newer)?, Builder::default());
        while !rest.is_empty() {
            let (Record { depth, name, meta, item }, after) =
                postcard::take_from_bytes(rest).map_err(|_| BadManifest::Malformed("a record"))?;
            builder.push(depth.into(), name, meta, item)?;
            rest = after;
        }
        builder.finish()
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
}
