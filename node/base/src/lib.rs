//! What every daemon needs of its machine: clocks, random numbers, small files and framed streams.

mod backoff;
mod clock;
mod cores;
mod descriptors;
pub mod disk;
pub mod frame;
mod os;
mod random;
mod tar_headers;
mod token_bucket;

pub use backoff::Backoff;
pub use clock::{JumpFilter, JumpLimits, filter_clock_jumps, now, steady_time, wall_time};
pub use cores::core_count;
pub use descriptors::{FilePressure, is_out_of_resources};
pub use os::{Space, Usage, disk_space, file_limit, host_name, local_ips, raise_file_limit, usage};
pub use random::{random, random_u64};
pub use tar_headers::TarHeaderLimit;
pub use token_bucket::TokenBucket;
