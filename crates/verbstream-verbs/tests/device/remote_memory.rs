//! Reads, writes, atomics and windows. Every region here outlives the use that a device makes of it.

use std::ptr::NonNull;
use std::sync::Arc;

use verbstream_verbs::raw::{self, ReceiveRequest, SendRequest};
use verbstream_verbs::*;

use crate::support::*;

type RawEnd = End<raw::QueuePair>;

fn memory(len: usize) -> Arc<Memory> {
    Arc::new(Memory::new(len).unwrap())
}

fn perform(end: &mut RawEnd, request: SendRequest<'_>) -> WorkCompletion {
    // SAFETY: what the request names is borrowed until it has completed.
    assert_eq!(unsafe { end.qp.sends.post([request.signalled(true)]) }.unwrap(), 1);
    let completion = end.next_completion();
    assert_eq!(end.qp.sends.complete(&completion), 1);
    completion
}

fn first_word(memory: &Memory) -> u64 {
    // SAFETY: it is aligned, and no request is in flight.
    unsafe { memory.as_ptr().cast::<u64>().read_volatile() }
}

fn write_word(end: &mut RawEnd, to: RemoteAddress, word: u64) -> Status {
    perform(end, SendRequest::inline(0, &word.to_ne_bytes()).write_to(to, None)).status()
}

/// A client, and a second end whose queue pair is in `domain`.
fn connect_into(domain: &ProtectionDomain) -> (RawEnd, (raw::QueuePair, Endpoint)) {
    let listener = Endpoint::listening(SERVER);
    let routed = Endpoint::routed(CLIENT, listener.id.local_addr().unwrap());
    let client = End::new(routed, raw::QueuePair::new);
    client.cm.id.connect(&ConnectParams::new()).unwrap();
    let server = listener.next_request().0;
    let cq = CompletionQueue::new(domain.device(), 2 * DEPTH).unwrap();
    let qp = raw::QueuePair::new(&server.id, domain, &cq, &cq, capacity()).unwrap();
    server.id.accept(&ConnectParams::new()).unwrap();
    for end in [&client.cm, &server] {
        assert!(matches!(end.next_event(), CmEvent::Established { .. }));
    }
    (client, (qp, server))
}

#[test]
#[ignore = "needs a RoCE device"]
fn each_operation_reaches_a_region_and_names_itself() {
    let (mut client, mut server) = connect(raw::QueuePair::new);
    let access = RemoteAccess::READ | RemoteAccess::WRITE | RemoteAccess::ATOMIC;
    let target = server.domain.register_remote(memory(8), access).unwrap();
    let (at, local, slot) = (target.remote_address(), client.region(8), server.region(8));

    // SAFETY: the slot is never read.
    unsafe { server.qp.receives.post([ReceiveRequest::new(0, &slot, 0, 8)]) }.unwrap();
    let five = 5_u64.to_ne_bytes();
    let write = perform(&mut client, SendRequest::inline(0, &five).write_to(at, Some(0x0102)));
    assert_eq!(write.opcode(), Some(Opcode::Write));
    let notice = server.next_completion();
    assert_eq!(notice.opcode(), Some(Opcode::ReceiveWriteImmediate));
    assert_eq!(notice.immediate(), Some(0x0102));

    for (request, opcode, old) in [
        (SendRequest::fetch_add(0, &local, 0, at, 2), Opcode::FetchAdd, 5),
        (SendRequest::compare_and_swap(0, &local, 0, at, 7, 9), Opcode::CompareAndSwap, 7),
        (SendRequest::read(0, &local, 0, 8, at), Opcode::Read, 9),
    ] {
        assert_eq!(perform(&mut client, request).opcode(), Some(opcode));
        assert_eq!(first_word(local.memory()), old);
    }
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_window_admits_only_the_peer_that_it_is_bound_to_until_it_is_invalidated() {
    let (mut client, mut server) = connect(raw::QueuePair::new);
    let (mut neighbour, _served) = connect_into(&server.domain);
    let target = memory(8);
    let window = server.domain.window(target.clone(), RemoteAccess::WRITE).unwrap();
    let at = window.remote_address();

    assert_eq!(perform(&mut server, SendRequest::bind(0, &window)).opcode(), Some(Opcode::Bind));
    assert_eq!(write_word(&mut client, at, 1), Status::SUCCESS);
    assert_eq!(write_word(&mut neighbour, at, 2), Status::REMOTE_ACCESS);
    let invalidation = perform(&mut server, SendRequest::invalidate(0, &window));
    assert_eq!(invalidation.opcode(), Some(Opcode::Invalidate));
    assert_eq!(write_word(&mut client, at, 3), Status::REMOTE_ACCESS);
    window.destroy().unwrap();
    assert_eq!(first_word(&target), 1);
}

#[test]
#[ignore = "needs a RoCE device"]
fn the_rest_of_a_windows_page_is_out_of_reach() {
    let (mut client, mut server) = connect(raw::QueuePair::new);
    let window = server.domain.window(memory(8), RemoteAccess::WRITE).unwrap();
    assert!(perform(&mut server, SendRequest::bind(0, &window)).status().is_success());
    let past_the_end = window.remote_address().offset(1);
    assert_eq!(write_word(&mut client, past_the_end, 1), Status::REMOTE_ACCESS);
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_that_peers_can_reach_is_not_carved_into_buffers() {
    let end = End::new(Endpoint::unconnected(), raw::QueuePair::new);
    let region = end.domain.register_remote(memory(8), RemoteAccess::WRITE).unwrap();
    assert_eq!(region.into_buffers(1).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_owner_of_foreign_memory_lives_as_long_as_its_registration() {
    let end = End::new(Endpoint::unconnected(), raw::QueuePair::new);
    let (mut bytes, alive) = (vec![0; 100], Arc::new(()));
    // SAFETY: the vector's bytes do not move with it, and nothing else has them.
    let memory =
        unsafe { Memory::from_raw_parts(NonNull::from(&mut bytes[..]), (bytes, alive.clone())) };
    let region = end.domain.register(Arc::new(memory.unwrap())).unwrap();
    assert_eq!(Arc::strong_count(&alive), 2);
    region.deregister().unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_device_and_a_connection_tell_what_they_can_do() {
    let (client, server) = connect(raw::QueuePair::new);
    let limits = client.domain.device().limits().unwrap();
    assert!(limits.has_windows && limits.has_atomics);
    for end in [&client, &server] {
        assert!(end.qp.control.initiator_depth().unwrap() > 1);
    }
    let (without_reads, _served) = connect_into(&server.domain);
    assert_eq!(without_reads.qp.control.initiator_depth().unwrap(), 0);
}
