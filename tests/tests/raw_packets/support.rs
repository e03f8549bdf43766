//! A queue on the test device, and numbered packets for it.

use std::ops::Range;
use std::process::Command;

use verbstream::{Config, RecvQueue, UdpPath};

use crate::card::{Arrival, Card};
use crate::frames::Packet;
use crate::rig::{INTERFACE, succeed};

pub(crate) const LOCAL: &str = "192.0.2.1:7000";
pub(crate) const ADDRESS: &str = "udp://192.0.2.1:7000";

pub(crate) fn verbs() -> Config {
    Config::new().udp_path(UdpPath::Verbs).interface(INTERFACE)
}

pub(crate) async fn bind(slots: usize) -> RecvQueue {
    verbs().slots(slots).bind(ADDRESS).await.unwrap()
}

pub(crate) fn numbered(number: u32) -> Vec<u8> {
    Packet::new(LOCAL, number.to_be_bytes()).frame()
}

pub(crate) fn number(payload: impl AsRef<[u8]>) -> u32 {
    u32::from_be_bytes(payload.as_ref().try_into().unwrap())
}

/// Each must find a slot.
#[track_caller]
pub(crate) fn send(card: Card, numbers: Range<u32>) {
    for number in numbers {
        assert_eq!(card.inject(&numbered(number)), Arrival::Received, "packet {number}");
    }
}

/// Receives exactly those packets, and gives their slots back.
pub(crate) async fn expect(rx: &mut RecvQueue, numbers: Range<u32>) {
    let batch = rx.next_batch_exact(numbers.len()).await.unwrap().unwrap();
    assert_eq!(batch.iter().map(number).collect::<Vec<_>>(), Vec::from_iter(numbers));
    batch.release();
}

/// Runs `ip` in the test's own network, and gives what it printed.
pub(crate) fn ip(arguments: &str) -> String {
    succeed(Command::new("ip").args(arguments.split(' ')))
}
