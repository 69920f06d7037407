//! Rolls results and load up by period, reports on those, and spots the trends that raise alerts.

mod anomaly;
mod capacity;
mod latency;
mod period;
mod report;

pub use anomaly::{FailureRate, RefusalBursts};
pub use capacity::{Amounts, Capacity};
pub use latency::Latencies;
pub use period::{FailureCounts, JobTally, Period, Resolution, Tally, Utilization};
pub use report::{FailingHost, Figures, Headroom, Named, Stats, Trend};
