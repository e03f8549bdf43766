//! A connection that has gone idle gives its pages back.

use std::collections::HashSet;
use std::fs;
use std::sync::Mutex;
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

/// Each test measures the whole process.
static ALONE: Mutex<()> = Mutex::new(());

#[test]
fn an_idle_ring_and_pool_are_freed_but_for_what_is_unread_or_kept() {
    let _alone = ALONE.lock();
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
                // Each is too long for the hot area.
                for _ in 0..128 {
                    let asleep = Parked::new(rx.recv()).await;
                    tx.send(&[0; 17 * KIB]).await.unwrap();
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

        let messages = [0, 1].map(|n| patterned(n, 2 * MIB));
        tx.send_batch(&messages).await.unwrap();
        let kept = rx.recv().await.unwrap().unwrap();
        expect_numbers(&mut rx, 1..2).await;
        rx.waiting().unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        // Both ends' mappings count it.
        assert!(
            *kept == *messages[0] && (4096..4096 + 128).contains(&resident()),
            "{} KiB",
            resident()
        );
        drop(kept);
        tokio::time::sleep(Duration::from_secs(4)).await;
        assert!(resident() < 128, "{} KiB", resident());
    });
}

#[test]
fn a_connection_that_keeps_up_stays_in_a_few_pages() {
    let _alone = ALONE.lock();
    run(Flavor::CurrentThread, async {
        for burst in [1, 64] {
            let before = HashSet::<_>::from_iter(mappings().into_iter().map(|(name, _)| name));
            let (client, mut server) = Transport::Shm.pair().await;
            for _ in 0..40_000 / burst {
                client.tx.send_batch(std::iter::repeat_n([7; 64], burst)).await.unwrap();
                assert_eq!(server.rx.next_batch(64).await.unwrap().unwrap().len(), burst);
            }
            let each_end = mappings()
                .into_iter()
                .filter(|(name, _)| !before.contains(name))
                .map(|(_, kib)| kib)
                .max();
            // The commit words take 128 KiB of that.
            assert!(each_end.unwrap() < 256, "{each_end:?} KiB");
        }
    });
}

fn anonymous_kib() -> usize {
    status_bytes("RssAnon:") / KIB
}

#[test]
fn tcp_ends_that_were_busy_keep_little_once_idle_and_work_again() {
    const CONNECTIONS: usize = 64;
    let _alone = ALONE.lock();
    run(Flavor::CurrentThread, async {
        let (before, mut ends) = (anonymous_kib(), Vec::new());
        let for_each_end = || anonymous_kib().saturating_sub(before) / (2 * CONNECTIONS);
        for _ in 0..CONNECTIONS {
            // Its ticks are 200 s apart, so only the test moves a link from busy to idle.
            let config = Config::new().link_timeout(Duration::from_secs(1000));
            ends.push(Transport::Tcp.one_way_with(config).await);
        }
        for _ in 0..2 {
            for (tx, rx) in &mut ends {
                let messages = overfill().take(96);
                tokio::join!(tx.send_batch(messages), expect_numbers(rx, 0..96)).0.unwrap();
                tx.flush().await.unwrap();
                rx.waiting().unwrap();
            }
            assert!(for_each_end() > 128, "{} KiB", for_each_end());
            tokio::time::pause();
            tokio::time::sleep(Duration::from_secs(500)).await;
            tokio::time::resume();
            assert!(for_each_end() < 64, "{} KiB", for_each_end());
        }
    });
}
