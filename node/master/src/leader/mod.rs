//! Drives `covey-master-core` while this master leads.
//!
//! One loop ([`Driver`]) owns the core. Other tasks reach it through a [`Leader`], with typed requests.

mod driver;
mod handle;
mod links;
mod load;
mod message;
mod readers;
mod signer;
mod subscribers;

pub(crate) use self::driver::Driver;
pub(crate) use self::handle::Leader;
pub(crate) use self::load::{GatherRequest, Loaded, WorkQueues, load};
pub(crate) use self::readers::Attachment;
pub(crate) use self::subscribers::{FetchAnswers, JobSubscription, TimedAnswer};
