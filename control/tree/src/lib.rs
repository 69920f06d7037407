//! The tree of relays: its declared topology, and how messages travel through it.

mod aggregator;
mod batching;
mod clone_detector;
mod relay_choice;
mod routing_table;
pub mod topology;

pub use aggregator::{RelayAggregator, TrafficClass};
pub use batching::Batching;
pub use clone_detector::{CloneDetector, CloneVerdict};
pub use relay_choice::{RelayProbe, choose};
pub use routing_table::{Inbound, RoutingAction, RoutingTable};
