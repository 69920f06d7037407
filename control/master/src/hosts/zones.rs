//! The declared topology.

use std::sync::Arc;

use covey_tree::topology::Topology;

use crate::api::ParsedTopology;
use crate::context::{Context, Event};
use crate::store::{ReadTables, Store, StoreError, TOPOLOGY, TopologyRecord};

pub(crate) struct Zones {
    topology: Arc<Topology>,
    record: TopologyRecord,
}

impl Zones {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let record = store.get(TOPOLOGY, ())?.unwrap_or_default();
        let topology = record.text.parse::<Topology>();
        let topology =
            topology.map_err(|error| StoreError::Malformed(format!("the topology: {error}")))?;
        Ok(Self { topology: topology.into(), record })
    }

    pub(crate) fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Zero until a topology is first applied.
    pub(crate) fn version(&self) -> u64 {
        self.record.version
    }

    pub(crate) fn text(&self) -> &str {
        &self.record.text
    }

    /// A new text that means the same keeps the version.
    pub(crate) fn replace(&mut self, cx: &mut Context, text: String, parsed: &ParsedTopology) {
        let version = self.record.version + u64::from(!parsed.changes.is_empty());
        self.topology = parsed.topology.clone();
        self.record = TopologyRecord { version, text };
        cx.stage(TOPOLOGY.put((), &self.record));
        cx.emit(Event::ZonesChanged);
        cx.emit_after_commit(Event::TopologyStored);
    }
}
