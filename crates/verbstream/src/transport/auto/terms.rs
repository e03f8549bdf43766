//! What the client and the listener must agree on.

use verbstream_proto::{Hello, Token};

use crate::config::Config;

/// The target of the events that say which transport was chosen, and why no better one.
pub(super) const LOG: &str = "verbstream::auto";

/// A hello that offers to move.
pub(super) fn hello(config: &Config) -> Hello {
    Hello { moves: true, ..config.hello() }
}

/// The `shm://` name of a listener. The client builds it too, so no offer can send it to another.
pub(super) fn shm_name(id: &Token) -> String {
    id.iter().fold("auto-".to_owned(), |name, byte| format!("{name}{byte:02x}"))
}

/// How long the better transports may take together, so that TCP is chosen within 2 s.
pub(super) const MOVE_LIMIT: std::time::Duration = std::time::Duration::from_millis(1800);
