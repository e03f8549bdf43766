//! The unsafe layer. Every region here outlives the use that a device makes of it.

use std::sync::Arc;

use verbstream_verbs::raw::{self, ReceiveRequest, SendRequest};
use verbstream_verbs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device"]
fn received_bytes_outlive_every_verbs_object() {
    let (mut client, mut server) = connect(raw::QueuePair::new);
    let (source, sink) = (client.region(64), server.region(64));
    let memory = Arc::clone(sink.memory());
    // SAFETY: the source is written before it is posted, and the sink is not read yet.
    unsafe {
        source.memory().as_ptr().add(10).copy_from(b"region".as_ptr(), 6);
        let receives = [0, 6].map(|offset| ReceiveRequest::new(offset as u64, &sink, offset, 6));
        assert_eq!(server.qp.receives.post(receives).unwrap(), 2);
        let sends = [SendRequest::new(1, &source, 10, 6), SendRequest::inline(2, b"inline")];
        assert_eq!(client.qp.sends.post(sends).unwrap(), 2);
    }
    for id in [0, 6] {
        let completion = server.next_completion();
        assert_eq!((completion.id(), completion.byte_len(), completion.immediate()), (id, 6, None));
        assert_eq!(completion.qp_num(), server.qp.control.number());
    }
    drop((client, server, source, sink));
    // SAFETY: no device has the memory any more.
    assert_eq!(unsafe { std::slice::from_raw_parts(memory.as_ptr(), 12) }, b"regioninline");
}

#[test]
#[ignore = "needs an RDMA device"]
fn unsignalled_keepalives_fill_the_queue_and_the_last_frees_it() {
    let (mut client, server) = connect(raw::QueuePair::new);
    let mut keepalives = (0..).map(SendRequest::empty_write);
    for round in 1..=3 {
        // SAFETY: the requests name no memory.
        let mut post = || unsafe { client.qp.sends.post(&mut keepalives) }.unwrap();
        assert_eq!((post(), post()), (DEPTH as usize, 0));
        let completion = client.next_completion();
        assert_eq!(completion.id(), u64::from(round * DEPTH - 1));
        assert_eq!(completion.opcode(), Some(Opcode::Write));
        assert_eq!(client.qp.sends.complete(&completion), DEPTH as usize);
    }
    assert_eq!(server.cq.poll(&mut [WorkCompletion::default()]).unwrap(), 0);
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_invalid_request_ends_its_chain_and_leaves_the_queue_usable() {
    let (mut client, _server) = connect(raw::QueuePair::new);
    let region = client.region(64);
    let too_long = vec![0; client.qp.control.capacity().inline_size as usize + 1];
    for invalid in [
        SendRequest::new(0, &region, 60, 5),
        SendRequest::new(0, &region, usize::MAX, 2),
        SendRequest::inline(0, &too_long),
    ] {
        let valid = SendRequest::empty_write(1).signalled(true);
        // SAFETY: the one request that is posted names no memory.
        let failure = unsafe { client.qp.sends.post([valid, invalid, valid]) }.unwrap_err();
        assert_eq!((failure.posted, failure.error.kind()), (1, ErrorKind::InvalidInput));
        assert_eq!(client.qp.sends.outstanding(), 1);
        let completion = client.next_completion();
        assert_eq!(client.qp.sends.complete(&completion), 1);
    }
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_post_that_the_driver_cannot_account_for_fails_the_queue_pair() {
    // On a queue pair that is not connected, Soft-RoCE queues the request and its doorbell fails.
    let mut end = End::new(Endpoint::unconnected(), raw::QueuePair::new);
    // SAFETY: the request names no memory.
    let mut post = || unsafe { end.qp.sends.post([SendRequest::empty_write(1)]) }.unwrap_err();
    assert_eq!(post().posted, 1);
    let refused = post();
    assert_eq!((refused.posted, refused.error.kind()), (0, ErrorKind::QueuePairFailed));
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_inline_size_beyond_the_devices_is_lowered_to_one_that_works() {
    let (mut client, mut server) = connect(|id, domain, sends, receives, capacity| {
        raw::QueuePair::new(id, domain, sends, receives, capacity.inline_size(4096))
    });
    let granted = client.qp.control.capacity().inline_size as usize;
    assert!((if is_iwarp() { 64 } else { 256 }..4096).contains(&granted), "{granted}");
    let sink = server.region(granted);
    // SAFETY: the sink is never read.
    unsafe {
        server.qp.receives.post([ReceiveRequest::new(0, &sink, 0, granted)]).unwrap();
        client.qp.sends.post([SendRequest::inline(0, &vec![7; granted])]).unwrap();
    }
    assert_eq!(server.next_completion().byte_len(), granted);
}
