//! The calls that differ between operating systems. This is Linux's.

/// The store's buffers are made on one thread and freed on another. Left to itself, glibc spreads them
/// over eight arenas a core and keeps what is freed, until it holds three times what is in use.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "no safe wrapper tunes the allocator"))]
pub(crate) fn keep_heap_small() {
    // SAFETY: the call has no precondition, and takes the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
