//! The swarm's logic: who sends which piece to whom, and when.
//!
//! Payload runs one way on each link, from an *uploader* to a *downloader*, so that a request never
//! waits behind a piece. Each host has a few uploaders and about as many downloaders, and tries to
//! keep every one of those links busy. A *bridge* stands in for the source in another zone.
//! `docs/design-transfers.md` gives the reasons.

mod bridge;
mod download;
mod hashbook;
mod parallel_links;
mod picker;
mod piece_set;
mod protocol;
mod rings;
mod seed;
mod service_time;
mod subscription;
mod tracker;
mod upload;
mod window;

use std::time::Duration;

pub use bridge::{Bridge, Held, Span};
pub use download::{Download, DownloadAction, UploaderKind};
pub use hashbook::{HashBook, Signatures, Signed};
pub use parallel_links::ParallelLinks;
pub use piece_set::PieceSet;
use protocol::MAX_BRIDGE_WINDOW;
pub use protocol::{
    Content, EncryptedAnswer, Form, MAX_MESSAGE_BYTES, MAX_WINDOW, ProvedPage, Request,
    ToDownloader, ToUploader, Violation,
};
pub use seed::Seed;
pub use subscription::Subscription;
pub use tracker::{Introduction, Member, Rack, Tracker};
pub use upload::{Batch, DownloaderKind, Serve, Upload};
pub use window::Window;

/// Time since any fixed moment of the caller's choosing.
pub type Time = Duration;

/// The caller's name for one link. It is never reused within a swarm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u32);
