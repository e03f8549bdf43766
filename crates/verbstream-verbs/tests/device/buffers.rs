//! The safe layer: who owns a buffer, and when.

use std::collections::VecDeque;
use std::sync::Arc;

use verbstream_verbs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device"]
fn chains_of_messages_arrive_whole_and_their_buffers_come_back() {
    // Empty, inline and not, and more than one packet.
    const LENGTHS: [usize; 5] = [0, 1, 32, 600, 5000];
    let (mut client, mut server) = connect(QueuePair::new);
    let (mut outgoing, mut incoming) = (client.buffers(5, 5000), server.buffers(5, 5000));
    for round in 0..10 {
        assert_eq!(server.qp.post_receives(&mut incoming).unwrap(), 5);
        for (buffer, len) in outgoing.iter_mut().zip(LENGTHS) {
            buffer.set_len(len).unwrap();
            buffer.fill(round);
        }
        assert_eq!(client.qp.post_sends(&mut outgoing, Signal::Last).unwrap(), 5);
        assert!(outgoing.is_empty());

        for len in LENGTHS {
            let completion = server.next_completion();
            assert_eq!(completion.opcode(), Some(Opcode::Receive));
            incoming.extend(server.qp.complete(&completion));
            assert_eq!(incoming.back().unwrap()[..], vec![round; len]);
        }
        let completion = client.next_completion();
        outgoing.extend(client.qp.complete(&completion));
        assert_eq!(outgoing.len(), 5);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn buffers_beyond_the_depth_stay_with_the_caller() {
    let (mut client, mut server) = connect(QueuePair::new);
    let (mut outgoing, mut incoming) = (client.buffers(10, 64), server.buffers(10, 64));
    for expected in [DEPTH as usize, 0] {
        assert_eq!(server.qp.post_receives(&mut incoming).unwrap(), expected);
        assert_eq!(client.qp.post_sends(&mut outgoing, Signal::Each).unwrap(), expected);
        assert_eq!((outgoing.len(), incoming.len()), (2, 2));
    }
    let completion = client.next_completion();
    assert_eq!(client.qp.complete(&completion).len(), 1);
    assert_eq!(client.qp.post_sends(&mut outgoing, Signal::Each).unwrap(), 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_its_own_completion_frees_a_buffer() {
    let (mut client, mut server) = connect(QueuePair::new);
    client.qp.post_receives(&mut client.buffers(2, 64)).unwrap();
    server.qp.post_receives(&mut server.buffers(2, 64)).unwrap();
    client.qp.post_sends(&mut client.buffers(1, 64), Signal::Each).unwrap();
    let completion = server.next_completion();

    assert_eq!(client.qp.complete(&WorkCompletion::default()).len(), 0);
    assert_eq!(client.qp.complete(&completion).len(), 0, "another queue pair's");
    assert_eq!(server.qp.complete(&completion).len(), 1);
    assert_eq!(server.qp.complete(&completion).len(), 0, "a repeated one");
    assert_eq!(server.qp.destroy().unwrap().len(), 1);
    assert_eq!(client.qp.destroy().unwrap().len(), 3);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failure_gives_buffers_back_and_ends_posting() {
    let (mut client, mut server) = connect(QueuePair::new);
    server.qp.post_receives(&mut server.buffers(1, 16)).unwrap();
    client.qp.post_sends(&mut client.buffers(1, 1024), Signal::Each).unwrap();

    // On iWARP the send succeeds, since TCP has taken it.
    for end in [&mut server, &mut client].into_iter().take(if is_iwarp() { 1 } else { 2 }) {
        let completion = end.next_completion();
        assert!(!completion.status().is_success());
        assert!(completion.status().to_string().contains("IBV_WC_"), "{completion:?}");
        let mut buffers: VecDeque<_> = end.qp.complete(&completion).collect();
        let error = end.qp.post_receives(&mut buffers).unwrap_err();
        assert_eq!((error.kind(), buffers.len()), (ErrorKind::QueuePairFailed, 1));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_buffer_of_another_domain_ends_the_chain_and_is_kept() {
    let (mut client, server) = connect(QueuePair::new);
    let mut buffers = client.buffers(2, 64);
    buffers.extend(server.buffers(1, 128));
    let error = client.qp.post_receives(&mut buffers).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(buffers.iter().map(Buffer::capacity).collect::<Vec<_>>(), [128]);
    assert_eq!(client.qp.destroy().unwrap().len(), 2);
}

#[test]
#[ignore = "needs an RDMA device"]
fn buffers_are_disjoint_and_come_only_from_unshared_memory() {
    let domain = ProtectionDomain::new(&Device::open(&device_name(0)).unwrap()).unwrap();
    let memory = Arc::new(Memory::new(100).unwrap());
    assert!(domain.register(Arc::clone(&memory)).unwrap().into_buffers(3).is_err());

    let mut buffers = domain.register(memory).unwrap().into_buffers(3).unwrap();
    (0..).zip(&mut buffers).for_each(|(value, buffer)| buffer.fill(value));
    (0..).zip(&buffers).for_each(|(value, buffer)| assert_eq!(buffer[..], [value; 33]));
    assert!(buffers[0].set_len(34).is_err());
}
