//! Pushes and pulls.

mod archive;
mod bridges;
mod commit;
mod faults;
mod folders;
mod hash_index;
mod patterns;
mod permissions;
mod pull;
mod push;
mod savings;
mod several;
mod snapshots;
