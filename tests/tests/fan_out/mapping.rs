//! What a subscriber over shared memory can reach.
#![allow(unsafe_code)]

use rustix::mm::{MprotectFlags, mprotect};
use verbstream_tests::*;

use crate::support::*;

#[test]
fn subscribers_read_the_publishers_own_pages_and_cannot_write_them() {
    run(Flavor::CurrentThread, async {
        let feed = Feed::start(Transport::Shm, usual()).await;
        let mut subscribers = [feed.subscribe().await.1, feed.subscribe().await.1];
        feed.tx.send(b"small").await.unwrap();
        let mut loan = feed.tx.loan(4 * MIB).await.unwrap();
        loan.fill(7);
        feed.tx.send_loan(loan).await.unwrap();
        for rx in &mut subscribers {
            for message in &rx.next_batch_exact(2).await.unwrap().unwrap() {
                let page = message
                    .as_ptr()
                    .map_addr(|address| address & !(rustix::param::page_size() - 1));
                // SAFETY: it would only add a right.
                let made_writable = unsafe {
                    mprotect(page.cast_mut().cast(), 1, MprotectFlags::READ | MprotectFlags::WRITE)
                };
                assert_eq!(made_writable, Err(rustix::io::Errno::ACCESS));
            }
            assert_eq!(rx.stats().copied, 0);
        }
        assert_eq!(feed.tx.stats().copied_loans, 0);
    });
}

#[test]
fn a_subscriber_that_is_not_trusted_is_sent_copies() {
    run(Flavor::MultiThread, async {
        let feed = Feed::start(Transport::Shm, narrow().copy_payloads(true)).await;
        let (id, mut rx) = feed.subscribe().await;
        tokio::join!(feed.flood(0..FLOOD), expect_numbers(&mut rx, 0..FLOOD));
        feed.tx.flush().await.unwrap();
        let sent = feed.peers.stats(id).unwrap().sent;
        assert_eq!((sent.messages, sent.bytes), (FLOOD, FLOOD * FLOOD_LEN as u64));
    });
}
