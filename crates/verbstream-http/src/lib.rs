//! Runs tonic and axum over verbstream, with one changed line at each end.
//!
//! | Feature | Server | Client |
//! |---|---|---|
//! | `tonic` | `tonic_incoming` | `tonic_channel`, or a [`Connector`] with your own `Endpoint` |
//! | `axum` | `axum_listener` | a [`Connector`] in hyper-util's `Client` |
//!
//! Handlers get the client's [`PeerInfo`](verbstream::PeerInfo), and clients connect again after a
//! server restarts.

#[cfg(feature = "axum")]
mod axum;
mod connector;
mod io;
#[cfg(feature = "tonic")]
mod tonic;

#[cfg(feature = "axum")]
pub use self::axum::{AxumListener, axum_listener};
pub use self::connector::Connector;
pub use self::io::Io;
#[cfg(feature = "tonic")]
pub use self::tonic::{TonicIncoming, tonic_channel, tonic_incoming};
