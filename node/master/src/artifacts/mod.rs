//! What the master's daemon does with artifacts, beyond what any store does.
//!
//! | Module | Does |
//! |---|---|
//! | `links` | Brings payload links, and the leader's orders, to this master's store |
//! | `image` | Checks an artifact that is a container image, and lists its blobs |
//! | `publish` | Takes a new artifact from this master's store to the keepers |
//! | `export` | Gives an artifact's content as one file, or as a tar |
//! | `uploads` | Keeps the API's uploads as artifacts |

mod export;
mod image;
mod links;
mod publish;
mod uploads;

pub(crate) use self::export::{export, fetch};
pub(crate) use self::links::{accept_links, exchange, serve_leader};
pub(crate) use self::publish::{Offered, Publisher};
pub(crate) use self::uploads::Uploads;
