//! Pushes and pulls.

mod archive;
mod bridges;
mod commit;
mod comparisons;
mod faults;
mod folders;
mod hash_index;
mod in_use;
mod patterns;
mod permissions;
mod pull;
mod push;
mod savings;
mod several;
mod snapshots;
mod steering;
mod streams;
