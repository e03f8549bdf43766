//! A shared-memory sender that has gone idle gives its pages back.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use verbstream::Config;
use verbstream_tests::*;

/// The process's mappings of shared memory, each with its resident KiB.
fn mappings() -> Vec<(String, usize)> {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut found, mut name) = (Vec::new(), None);
    for line in maps.lines() {
        if line.contains("/memfd:") {
            name = Some(line.to_owned());
        } else if let Some(size) = line.strip_prefix("Rss:") {
            let size = size.trim_end_matches("kB").trim().parse().unwrap();
            found.extend(name.take().map(|name| (name, size)));
        }
    }
    found
}

#[test]
fn an_idle_ring_is_freed_but_for_what_is_unread_and_works_again() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let before = HashSet::<_>::from_iter(mappings().into_iter().map(|(name, _)| name));
        let (tx, mut rx) = Transport::Shm.one_way_with(Config::new()).await;
        let resident = || -> usize {
            mappings().iter().filter(|(name, _)| !before.contains(name)).map(|(_, kib)| kib).sum()
        };
        tokio::time::pause();
        for is_paced in [true, false, false] {
            if is_paced {
                for message in overfill() {
                    let asleep = Parked::new(rx.recv()).await;
                    tx.send(&message).await.unwrap();
                    asleep.woken().await.unwrap();
                }
            } else {
                tokio::join!(tx.send_batch(overfill()), expect_numbers(&mut rx, 0..512)).0.unwrap();
            }
            rx.waiting().unwrap();
            queue(&tx, 0..3).await;
            assert!(resident() > 1024, "{} KiB", resident());
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert!(resident() < 128, "{} KiB", resident());
            expect_numbers(&mut rx, 0..3).await;
        }
    });
}
