//! What loans open to the peer.

use std::time::Duration;

use tokio::join;
use verbstream::{RecvQueue, SendQueue};
use verbstream_tests::*;

use crate::ends::*;
use crate::profiles::small;
use crate::shim;

faults!(without_sound_windows_loans_are_copied_and_no_pool_is_open: CurrentThread [connection, queue]);
faults!(roce;
    with_sound_windows_loans_are_fetched_and_no_pool_is_open: MultiThread [connection, queue],
    windows_that_cannot_be_bound_can_be_turned_off: CurrentThread [connection],
    a_windows_key_may_wrap: CurrentThread [connection],
    a_refused_sender_unlocks_its_pool: CurrentThread [queue],
);

const POOL: usize = MIB;
/// More than there are windows for.
const COUNT: u64 = 48;

/// Lends in both directions at once. Gives how many loans each end copied.
async fn exchange_loans(kind: Kind) -> [u64; 2] {
    // Under a profile, nothing guards against what Soft-RoCE does when it resends packets.
    let config = small().loan_pool(POOL).max_peers(2).link_timeout(Duration::from_secs(60));
    let Flow { mut near, mut far, .. } = kind.open(&config).await;
    let lend = async |tx: &SendQueue, rx: &mut RecvQueue| {
        let sending = async {
            for n in 0..COUNT {
                let len = if n % 16 == 15 { 300 * KIB } else { 17 * KIB };
                let mut loan = tx.loan(len).await.unwrap();
                loan.copy_from_slice(&patterned(n, len));
                tx.send_loan(loan).await.unwrap();
            }
            tx.flush().await.unwrap();
        };
        join!(sending, async {
            expect_numbers(rx, 0..COUNT).await;
            rx.waiting().unwrap();
        });
        tx.stats().copied_loans
    };
    join!(lend(&near.tx, &mut far.rx), lend(&far.tx, &mut near.rx)).into()
}

async fn without_sound_windows_loans_are_copied_and_no_pool_is_open(kind: Kind) {
    assert_eq!(exchange_loans(kind).await, [COUNT, COUNT]);
    let [readable, writable] = shim::longest_open();
    assert!(readable <= 4 * KIB && writable <= 1, "{readable} and {writable} bytes");
}

async fn with_sound_windows_loans_are_fetched_and_no_pool_is_open(kind: Kind) {
    shim::impose("mlx5");
    assert_eq!(exchange_loans(kind).await, [0, 0]);
    assert_eq!(shim::longest_open(), [0, 0]);
}

async fn windows_that_cannot_be_bound_can_be_turned_off(kind: Kind) {
    shim::impose("mana_windows");
    let Flow { near, mut far, .. } =
        kind.open(&small().loan_pool(POOL).memory_windows(false)).await;
    let mut loan = near.tx.loan(100 * KIB).await.unwrap();
    loan.copy_from_slice(&patterned(0, 100 * KIB));
    join!(near.tx.send_loan(loan), expect_numbers(&mut far.rx, 0..1)).0.unwrap();
    assert_eq!(near.tx.stats().copied_loans, 1);
}

/// A key has 256 values, and loans that go one at a time share one or two windows.
async fn a_windows_key_may_wrap(kind: Kind) {
    shim::impose("mlx5");
    let config = small().loan_pool(POOL).link_timeout(Duration::from_secs(60));
    let Flow { near, mut far, .. } = kind.open(&config).await;
    for n in 0..600 {
        let mut loan = near.tx.loan(17 * KIB).await.unwrap();
        loan.copy_from_slice(&patterned(n, 17 * KIB));
        join!(near.tx.send_loan(loan), expect_numbers(&mut far.rx, n..n + 1)).0.unwrap();
    }
    assert_eq!((near.tx.stats().copied_loans, shim::longest_open()), (0, [0, 0]));
}

/// The queue's budget has room for one pool, and its own has taken that.
async fn a_refused_sender_unlocks_its_pool(kind: Kind) {
    shim::impose("mlx5");
    let config = small().loan_pool(POOL).spill_limit(POOL).max_peers(2);
    let Flow { near, mut far, .. } = kind.open(&config).await;
    let _own = far.tx.loan(100 * KIB).await.unwrap();
    let (before, message) = (locked_bytes(), patterned(0, 300 * KIB));
    join!(near.tx.send(&message), expect_numbers(&mut far.rx, 0..1)).0.unwrap();
    assert_eq!(far.rx.stats().copied, 1);
    unlocked_to(before + POOL / 2).await;
}
