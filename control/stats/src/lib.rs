//! Rolls results and load up by period, reports on those, and spots the trends that raise alerts.

mod latency;
mod period;
mod report;
mod trouble;

pub use latency::Latencies;
pub use period::{JobTally, Period, Resolution, Tally, Utilization};
pub use report::{FailingHost, Figures, Headroom, Named, Stats, Trend};
pub use trouble::{Bursts, FailureRate};
