//! Remote memory over shared memory: offers of memory files, and chunks, on the control socket.

use super::control::ControlSocket;
use crate::Error;
use crate::remote::Channel;

/// A socket holds less than this many reads of what a sound peer has written.
const MAX_READS: usize = 1024;

impl Channel for ControlSocket {
    fn flush(&self) {
        if self.write_unsent().is_err() || self.has_unsent() {
            self.lifecycle.wake();
        }
    }

    fn fault(&self) -> Option<Error> {
        self.lifecycle.fault()
    }

    fn is_peer_running(&self) -> bool {
        self.socket
            .peer_cred()
            .ok()
            .and_then(|cred| cred.pid())
            .is_some_and(super::process::is_running)
    }

    fn catch_up(&self) {
        let last = (0..MAX_READS).map(|_| self.read_once()).find(|read| !matches!(read, Ok(true)));
        if let Some(Err(error)) = last.filter(|_| !self.is_finished()) {
            self.lifecycle.fail(error);
        }
        self.wake_receiver_if_rung();
        self.lifecycle.wake();
    }
}
