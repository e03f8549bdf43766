//! What Soft-iWARP would do to memory, if requests reached it as they were made.

#![allow(unsafe_code)]

#[expect(dead_code, reason = "the other suite uses the rest")]
#[path = "device/support.rs"]
mod support;

use std::process::Command;
use std::sync::Arc;

use support::*;
use verbstream_verbs::raw::{self, SendRequest};
use verbstream_verbs::*;

const LEN: usize = 4096;

/// Holds back what the client sends, for longer than it takes to post and reuse a few buffers.
struct Delay;

impl Delay {
    fn start() -> Self {
        assert!(tc("replace dev lab1 root netem delay 500ms"));
        Self
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        tc("del dev lab1 root");
    }
}

fn tc(arguments: &str) -> bool {
    Command::new("tc").arg("qdisc").args(arguments.split(' ')).status().unwrap().success()
}

/// # Safety
///
/// No request is using the region.
unsafe fn fill(region: &MemoryRegion, byte: u8) {
    // SAFETY: the caller's promise.
    unsafe { region.memory().as_ptr().write_bytes(byte, region.memory().len()) };
}

/// # Safety
///
/// No request is writing to the region.
unsafe fn holds_only(region: &MemoryRegion, byte: u8) -> bool {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(region.memory().as_ptr(), region.memory().len()) }
        .iter()
        .all(|&each| each == byte)
}

fn exposed(end: &End<raw::QueuePair>) -> MemoryRegion {
    let memory = Arc::new(Memory::new(LEN).unwrap());
    end.domain.register_remote(memory, RemoteAccess::READ | RemoteAccess::WRITE).unwrap()
}

fn complete_all(end: &mut End<raw::QueuePair>) {
    while end.qp.sends.outstanding() > 0 {
        let completion = end.next_completion();
        assert!(completion.status().is_success(), "{completion:?}");
        end.qp.sends.complete(&completion);
    }
}

#[test]
#[ignore = "needs an iWARP device"]
fn buffers_that_came_back_are_not_sent_later() {
    let (mut client, mut server) = connect(QueuePair::new);
    server.qp.post_receives(&mut server.buffers(4, LEN)).unwrap();
    let mut buffers = client.buffers(4, LEN);
    for buffer in &mut buffers {
        buffer.set_len(LEN).unwrap();
        buffer.fill(1);
    }
    let _delay = Delay::start();
    client.qp.post_sends(&mut buffers, Signal::Last).unwrap();
    while buffers.len() < 4 {
        buffers.extend(client.qp.complete(&client.next_completion()));
        buffers.iter_mut().for_each(|buffer| buffer.fill(2));
    }
    for _ in 0..4 {
        let buffer = server.qp.complete(&server.next_completion()).next().unwrap();
        assert!(*buffer == [1; LEN], "a message has bytes that were written after its completion");
    }
}

#[test]
#[ignore = "needs an iWARP device"]
fn an_unsignalled_write_is_over_once_a_later_request_is() {
    let (mut client, server) = connect(raw::QueuePair::new);
    let (source, sink) = (client.region(LEN), exposed(&server));
    let write = SendRequest::new(0, &source, 0, LEN).write_to(sink.remote_address(), None);
    let _delay = Delay::start();
    // SAFETY: each region is used only before its request, or after a later one has completed.
    unsafe {
        fill(&source, 1);
        client.qp.sends.post([write, SendRequest::empty_write(1).signalled(true)]).unwrap();
        complete_all(&mut client);
        fill(&source, 2);
        client.qp.sends.post([SendRequest::empty_read(2)]).unwrap();
        complete_all(&mut client);
        assert!(holds_only(&sink, 1));
    }
}

#[test]
#[ignore = "needs an iWARP device"]
fn an_empty_read_fills_no_earlier_buffer() {
    let (mut client, server) = connect(raw::QueuePair::new);
    let (earlier, named, remote) = (client.region(LEN), client.region(1), exposed(&server));
    let at = remote.remote_address();
    // SAFETY: the regions are used only while nothing is outstanding.
    unsafe {
        // Enough to leave an element in every slot of the send queue.
        for id in 0..4 * u64::from(DEPTH) {
            let write = SendRequest::new(id, &earlier, 0, LEN).write_to(at, None);
            client.qp.sends.post([write.signalled(true)]).unwrap();
            complete_all(&mut client);
        }
        fill(&earlier, 1);
        client.qp.sends.post([SendRequest::read(0, &named, 0, 0, at).signalled(true)]).unwrap();
        complete_all(&mut client);
        assert!(holds_only(&earlier, 1));
    }
}

#[test]
#[ignore = "needs an iWARP device"]
fn a_read_keeps_its_slot_when_a_later_request_completes_first() {
    let (mut client, _server) = connect(raw::QueuePair::new);
    let _delay = Delay::start();
    let requests = [SendRequest::empty_read(0), SendRequest::empty_write(1).signalled(true)];
    // SAFETY: the requests name no memory.
    unsafe { client.qp.sends.post(requests) }.unwrap();
    for id in [1, 0] {
        let completion = client.next_completion();
        assert_eq!((completion.id(), client.qp.sends.complete(&completion)), (id, 1));
    }
}
