//! End-to-end tests of real `covey` processes, on loopback.

mod access;
mod api;
mod audit;
mod borders;
mod bridges;
mod demo;
mod durability;
mod enrolment;
mod exec;
mod faults;
mod guards;
mod host_sets;
mod hostile;
mod jobs;
mod output;
mod pulls;
mod push;
mod rollouts;
mod savings;
mod support;
mod trees;
mod zones;
