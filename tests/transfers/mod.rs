//! Pushes and pulls.

mod bridges;
mod commit;
mod faults;
mod folders;
mod patterns;
mod permissions;
mod pull;
mod push;
mod savings;
