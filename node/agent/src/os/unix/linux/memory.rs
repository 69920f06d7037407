//! Keeps an agent's process small.

/// Lets each transfer use the memory that the last one freed. Each transfer has threads of its own, and glibc
/// would give those up to eight arenas a core, which each keep the most that they ever held.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "no safe wrapper tunes the allocator"))]
pub(crate) fn share_one_heap() {
    // SAFETY: the call has no precondition, and takes the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives back what an idle agent has no use for: freed heap, and its mapping of the code that ran
/// at start-up or in a transfer. Most of that code is the master's, whose C++ initialisers run in
/// every process. The pages stay in the page cache, and are mapped again if they are needed.
#[expect(unsafe_code, reason = "no safe wrapper lists a program's segments")]
pub(crate) fn trim_heap() {
    unsafe extern "C" fn unmap_code(
        program: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: the loader passes a valid description, with `dlpi_phnum` headers. A segment that
        // is not writable equals its file, so dropping its pages cannot change what a read sees.
        // Only whole pages inside the segment are named.
        unsafe {
            let program = &*program;
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            for header in std::slice::from_raw_parts(program.dlpi_phdr, program.dlpi_phnum.into()) {
                let start = (program.dlpi_addr + header.p_vaddr) as usize;
                let first = start.next_multiple_of(page);
                let end = (start + header.p_filesz as usize) / page * page;
                if header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0 && first < end
                {
                    libc::madvise(first as *mut libc::c_void, end - first, libc::MADV_DONTNEED);
                }
            }
        }
        // The program itself comes first, and the libraries are left alone.
        1
    }
    // SAFETY: neither call has a precondition, and the callback keeps no pointer.
    unsafe {
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
        libc::dl_iterate_phdr(Some(unmap_code), std::ptr::null_mut());
    }
}
