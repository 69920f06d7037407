//! End-to-end tests of real `covey` processes, on loopback.

mod api;
mod demo;
mod enrolment;
mod faults;
mod host_sets;
mod jobs;
mod push;
mod support;
