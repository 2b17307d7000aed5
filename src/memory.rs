//! Makes glibc give freed memory back to the system. With another C library these functions do nothing.

/// By default glibc keeps freed blocks of up to 32 MiB for each thread, so every passing copy of a large file would stay.
///
/// glibc also keeps free memory at the end of each of its heaps. A daemon's short-lived threads take turns on many
/// heaps, which would all fill up over time, so a daemon keeps less there than a command.
#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
pub fn configure(is_daemon: bool) {
    #[cfg(target_env = "gnu")]
    {
        const LARGE: libc::c_int = 4 << 20;
        let kept_per_heap = if is_daemon { 128 << 10 } else { LARGE };
        for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, LARGE), (libc::M_TRIM_THRESHOLD, kept_per_heap)] {
            // SAFETY: mallopt takes two numbers, and `main` calls this before another thread runs.
            unsafe { libc::mallopt(setting, bytes) };
        }
    }
}

/// Releases the free pages in the middle of the heaps, which glibc never does by itself.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: malloc_trim takes a number, and locks each heap while it works on it.
        unsafe { libc::malloc_trim(0) };
    }
}
