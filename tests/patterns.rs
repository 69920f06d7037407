//! Patterns choose the same files as they do in rsync.
