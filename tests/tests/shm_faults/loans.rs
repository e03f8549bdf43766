//! A peer that lies about loans, as their sender or as their receiver.

use std::os::unix::fs::FileExt;

use verbstream::ErrorKind;
use verbstream_proto::{LOAN_TAG, LoanFrame, LoanStatus};
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    a_false_range_is_an_error_after_the_sound_loans,
    a_loan_with_no_pool_is_an_error,
    no_peer_can_shrink_the_pools,
    a_loan_that_is_returned_twice_is_lent_once,
);

const POOL: usize = MIB;
const STATUSES: u64 = 512;
const FIRST_POOL: u64 = MEMORY_LEN.next_multiple_of(64 << 10);

async fn start(shape: Shape) -> Host {
    Host::start(shape, narrow().loan_pool(POOL).max_message_size(POOL / 2)).await
}

fn name(rogue: &mut Rogue, first: usize, len: usize) {
    rogue.commit(1, LOAN_TAG, &LoanFrame { first, len, ..LoanFrame::default() }.encode());
}

async fn a_false_range_is_an_error_after_the_sound_loans(shape: Shape) {
    let mut host = start(shape).await;
    for (first, len, mention) in [
        (255, 4097, "outside its pool"),
        (u32::MAX as usize, 8, "outside its pool"),
        (9, 0, "outside its pool"),
        (1, 8, "still being read"),
        (9, POOL / 2 + 1, "above the size"),
    ] {
        let mut rogue = Rogue::offering(&host.addr, POOL).await;
        let _tx = host.admit().await;
        rogue.ask_for_loan_window(POOL).await;
        rogue.outbound.write_all_at(&numbered(7), FIRST_POOL).unwrap();
        name(&mut rogue, 0, 8 * KIB);
        name(&mut rogue, first, len);
        let mut seen = Vec::new();
        let error = host.outcome(|message| seen.push(number(message))).await.unwrap_err();
        assert_error(&error, ErrorKind::Protocol, &[mention]);
        assert_eq!(seen, [7], "{mention}");
    }
    host.assert_unharmed().await;
}

async fn a_loan_with_no_pool_is_an_error(shape: Shape) {
    let mut host = start(shape).await;
    let mut rogue = Rogue::connect(&host.addr).await;
    let _tx = host.admit().await;
    name(&mut rogue, 0, 8);
    let error = host.outcome(|_| panic!("it was delivered")).await.unwrap_err();
    assert_error(&error, ErrorKind::Protocol, &["without a pool"]);
    host.assert_unharmed().await;
}

async fn no_peer_can_shrink_the_pools(shape: Shape) {
    let host = start(shape).await;
    let rogue = Rogue::offering(&host.addr, POOL).await;
    assert_eq!(rogue.outbound.metadata().unwrap().len(), FIRST_POOL + 2 * POOL as u64);
    assert!(rogue.outbound.set_len(FIRST_POOL).is_err());
}

async fn a_loan_that_is_returned_twice_is_lent_once(shape: Shape) {
    let mut host = start(shape).await;
    let rogue = Rogue::offering(&host.addr, POOL).await;
    let tx = host.admit().await;
    let return_all =
        || rogue.inbound.write_all_at(&[LoanStatus::Returned as u8; 2048], STATUSES).unwrap();
    let sent = tx.loan(POOL / 2).await.unwrap();
    let place = sent.as_ptr().addr();
    tx.send_loan(sent).await.unwrap();
    return_all();
    let first = tx.loan(POOL / 2).await.unwrap();
    return_all();
    let second = tx.loan(POOL / 2).await.unwrap();
    assert_eq!([first, second].map(|loan| loan.as_ptr().addr()), [place, place + POOL / 2]);
}

/// The permissions of the mapping that `bytes` lie in, as the kernel shows them.
fn permissions(bytes: &[u8]) -> String {
    let holds = |range: &str| {
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&bytes.as_ptr().addr())
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut lines = maps.lines().map(|line| line.split_once(' ').unwrap());
    lines.find(|(range, _)| holds(range)).unwrap().1[..4].to_owned()
}

#[test]
fn each_end_maps_the_pool_of_the_other_read_only() {
    run(Flavor::CurrentThread, async {
        let (mut near, mut far) = Transport::Shm.pair_with(narrow().loan_pool(POOL)).await;
        for (tx, rx) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
            let loan = tx.loan(POOL / 4).await.unwrap();
            assert_eq!(permissions(&loan), "rw-s");
            tx.send_loan(loan).await.unwrap();
            assert_eq!(permissions(&rx.recv().await.unwrap().unwrap()), "r--s");
        }
    });
}

#[test]
fn a_loan_outside_its_window_is_an_error() {
    run(Flavor::CurrentThread, async {
        let mut host = start(Shape::Queue).await;
        let (mut rogue, _tx) = (Rogue::offering(&host.addr, POOL).await, host.admit().await);
        rogue.ask_for_loan_window(8 * KIB).await;
        name(&mut rogue, 0, 12 * KIB);
        let error = host.outcome(|_| panic!("it was delivered")).await.unwrap_err();
        assert_error(&error, ErrorKind::Protocol, &["loan window"]);
        host.assert_unharmed().await;
    });
}
