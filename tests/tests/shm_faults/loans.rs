//! A peer that lies about loans, as their sender or as their receiver.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::SealFlags;
use verbstream::ErrorKind;
use verbstream_proto::{Control, Features, LOAN_TAG, LoanFrame, LoanStatus};
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    a_false_range_is_an_error_after_the_sound_loans,
    a_pool_that_could_fault_is_refused,
    a_loan_that_is_returned_twice_is_lent_once,
);

const POOL: usize = MIB;
const STATUSES: u64 = 2048;

async fn start(shape: Shape) -> Host {
    Host::start(shape, narrow().loan_pool(POOL).max_message_size(POOL / 2)).await
}

fn pass_pool(rogue: &Rogue, len: usize, seals: SealFlags) {
    let pool = memory(len as u64, seals);
    pool.write_all_at(&numbered(7), 0).unwrap();
    shm_socket::send_hello(&rogue.socket, &Control::default().encode(), &[pool.as_fd()]);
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
        let mut rogue = Rogue::offering(&host.addr, Features::loans(POOL)).await;
        let _tx = host.admit().await;
        pass_pool(&rogue, POOL, SealFlags::SHRINK);
        name(&mut rogue, 0, 8 * KIB);
        name(&mut rogue, first, len);
        let mut seen = Vec::new();
        let error = host.outcome(|message| seen.push(number(message))).await.unwrap_err();
        assert_error(&error, ErrorKind::Protocol, &[mention]);
        assert_eq!(seen, [7], "{mention}");
    }
    host.assert_unharmed().await;
}

async fn a_pool_that_could_fault_is_refused(shape: Shape) {
    let mut host = start(shape).await;
    for (pool, mention) in [
        (Some((POOL, SealFlags::empty())), "unsealed"),
        (Some((POOL / 2, SealFlags::SHRINK)), "wrong size"),
        (None, "without a pool"),
    ] {
        let mut rogue = Rogue::offering(&host.addr, Features::loans(POOL)).await;
        let _tx = host.admit().await;
        pool.inspect(|&(len, seals)| pass_pool(&rogue, len, seals));
        name(&mut rogue, 0, 8);
        let error = host.outcome(|_| panic!("it was delivered")).await.unwrap_err();
        assert_error(&error, ErrorKind::Protocol, &[mention]);
    }
    host.assert_unharmed().await;
}

async fn a_loan_that_is_returned_twice_is_lent_once(shape: Shape) {
    let mut host = start(shape).await;
    let rogue = Rogue::offering(&host.addr, Features::loans(POOL)).await;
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
