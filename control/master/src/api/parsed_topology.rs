//! A topology file that has been parsed and compared, away from the leader's loop.

use std::sync::Arc;

use covey_tree::topology::Topology;

use crate::error::ApiError;

const MAX_FILE_BYTES: usize = 16 << 20;

/// Parsing a large topology takes seconds, and so does freeing one. A driver therefore builds this value
/// on another thread, keeps a clone while the core uses it, and drops that clone on another thread too.
#[derive(Clone, Debug)]
pub struct ParsedTopology {
    text_hash: blake3::Hash,
    pub(crate) topology: Arc<Topology>,
    /// The topology that `changes` are relative to.
    base: Arc<Topology>,
    pub(crate) changes: Vec<String>,
}

impl ParsedTopology {
    /// `base` is the answer to [`crate::request::CurrentTopology`].
    pub fn new(text: &str, base: Arc<Topology>) -> Result<Self, ApiError> {
        if text.len() > MAX_FILE_BYTES {
            return Err(ApiError::invalid("a topology can have at most 16 MiB"));
        }
        if text.trim().is_empty() && *base != Topology::default() {
            return Err(ApiError::invalid(
                "the file is empty; to remove every zone, apply one that has only [zone.root]",
            ));
        }
        let topology = text.parse::<Topology>().map_err(ApiError::invalid)?;
        let changes = topology.changes_from(&base);
        Ok(Self {
            text_hash: blake3::hash(text.as_bytes()),
            topology: topology.into(),
            base,
            changes,
        })
    }

    /// Whether this is `text`, compared with the topology that is still in force.
    pub(crate) fn fits(&self, text: &str, current: &Arc<Topology>) -> bool {
        Arc::ptr_eq(&self.base, current) && self.text_hash == blake3::hash(text.as_bytes())
    }
}
