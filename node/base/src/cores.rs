//! How many threads can run at once.

/// The cores that this process may use. Counting them reads the cgroup's files.
pub fn core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
