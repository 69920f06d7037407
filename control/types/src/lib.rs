//! The small types that every other crate shares: ids, times, units and encryption.

pub mod cbor;
mod cipher;
mod host_map;
mod ids;
mod rate_limiter;
mod schema;
mod time;
mod timer_queue;
mod units;

pub use cipher::{CipherKey, Salt, Tag};
pub use host_map::HostMap;
pub use ids::{HostId, JobId, JobReference, Key};
pub use rate_limiter::RateLimiter;
pub use time::{MonoTime, Now, Timestamp};
pub use timer_queue::TimerQueue;
pub use units::{
    UnitError, format_duration, format_size, parse_duration, parse_mode, parse_rate, parse_size,
};
