//! Many ranges in one call.

use verbstream::ErrorKind;
use verbstream::remote::{Access, Span};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    scattered_spans_are_read_and_written,
    one_bad_span_keeps_all_from_moving,
    a_long_call_gives_other_tasks_their_turns
);

const LEN: usize = 700 * KIB;

/// Empty, tiny, adjoining and long ones. Neither side's overlap.
fn scattered() -> Vec<(usize, usize, usize)> {
    let small = (0..2100).map(|n| (n * 997 % 2100 * 100, n * 64, n % 61));
    let adjoining = (0..20).map(|n| (220_000 + n * 1000, 140_000 + n * 1000, 1000));
    small.chain(adjoining).chain([(LEN - 300_001, 200_000, 300_001)]).collect()
}

async fn scattered_spans_are_read_and_written(way: Way) {
    let (client, mut server) = way.pair().await;
    let exposure = server.expose(LEN, Access::READ | Access::WRITE).await;
    let spans = Vec::from_iter(
        scattered().into_iter().map(|(remote, local, len)| Span::new(remote as u64, local, len)),
    );
    let (mut theirs, mut ours) = (patterned(0, LEN), patterned(1, LEN));
    let mut buffer = client
        .memory
        .read_spans(exposure.descriptor(), &spans, client.buffer(&ours).await)
        .await
        .unwrap();
    scattered().into_iter().for_each(|(remote, local, len)| {
        ours[local..][..len].copy_from_slice(&theirs[remote..][..len])
    });
    assert!(*buffer == *ours);

    let ours = patterned(2, LEN);
    buffer.copy_from_slice(&ours);
    let buffer = client.memory.write_spans(exposure.descriptor(), &spans, buffer).await.unwrap();
    queue(&client.tx, 0..1).await;
    expect_numbers(&mut server.rx, 0..1).await;
    scattered().into_iter().for_each(|(remote, local, len)| {
        theirs[remote..][..len].copy_from_slice(&ours[local..][..len])
    });
    assert!(contents(&exposure) == theirs);
    assert!(*client.memory.read_spans(exposure.descriptor(), &[], buffer).await.unwrap() == *ours);
}

async fn one_bad_span_keeps_all_from_moving(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(64, Access::WRITE).await;
    for (bad, kind) in [
        (Span::new(57, 0, 8), ErrorKind::RemoteAccess),
        (Span::new(u64::MAX, 0, 2), ErrorKind::RemoteAccess),
        (Span::new(1, 0, usize::MAX), ErrorKind::RemoteAccess),
        (Span::new(0, 1, 8), ErrorKind::InvalidInput),
        (Span::new(0, usize::MAX, 2), ErrorKind::InvalidInput),
    ] {
        let spans = [vec![Span::new(0, 0, 8); 5000], vec![bad]].concat();
        let error = client
            .memory
            .write_spans(exposure.descriptor(), &spans, client.buffer(&[1; 8]).await)
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.is_fatal(), contents(&exposure)),
            (kind, false, patterned(0, 64)),
            "{error}"
        );
    }
    client.memory.write(exposure.descriptor(), 0, client.buffer(&[1; 8]).await).await.unwrap();
}

/// The owner calls nothing meanwhile, and messages pass the transfer.
async fn a_long_call_gives_other_tasks_their_turns(way: Way) {
    let (mut client, server) = way.pair().await;
    let (exposure, buffer) =
        (server.expose(MIB, Access::READ).await, client.buffer(&vec![0; MIB]).await);
    let spans = vec![Span::new(0, 0, MIB); if way.transport == Transport::Rdma { 24 } else { 200 }];
    let read = client.memory.read_spans(exposure.descriptor(), &spans, buffer);
    let mut read = Box::pin(read);
    assert!(futures::poll!(&mut read).is_pending());
    let talk = async {
        queue(&server.tx, 0..1).await;
        expect_numbers(&mut client.rx, 0..1).await;
    };
    tokio::select! {
        biased;
        () = talk => {}
        _ = &mut read => panic!("the message waited for the whole transfer"),
    }
    assert!(*read.await.unwrap() == *patterned(0, MIB));
}
