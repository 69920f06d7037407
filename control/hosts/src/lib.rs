//! Host sets: ClusterShell's notation, with labels, zones, networks and past jobs added.

mod address;
mod filter;
mod fold;
mod host_file;
mod inventory;
mod parse;
mod pattern;
mod resolve;
mod select;

pub use address::{InvalidAddress, MasterContact, PEER_PORT, with_port};
pub use filter::{check_filter, passes_filter};
pub use fold::{fold, natural_key};
pub use host_file::{
    HostFileError, HostFileItem, LineError, ListedHosts, SshLogin, parse_host_file,
};
pub use inventory::{Host, InvalidName, Inventory, ROOT_ZONE, check_name};
pub use parse::{HostSet, SetError};
pub use select::{EarlierWork, FleetView, JobHistory, SelectError, Selection, SelectionAge, pick};
