//! End-to-end tests of real `covey` processes, on loopback.

mod api;
mod artifacts;
mod cluster;
mod docs;
mod flows;
mod jobs;
mod security;
mod support;
mod transfers;
mod workloads;
