//! Promise 3: no wake-up is lost, in any `Wait` mode, and other tasks get their turn.

use std::time::Duration;

use tokio::task::yield_now;
use verbstream::Wait;
use verbstream_tests::*;

const MODES: [Wait; 3] = [Wait::Sleep, Wait::Adaptive, Wait::Busy];

conformance!(
    a_waiting_receiver_is_woken_in_every_mode,
    a_waiting_sender_is_woken_in_every_mode,
    no_wake_up_is_lost_in_a_ping_pong_in_any_mode,
    sleep_never_spins_and_busy_never_sleeps,
    an_idle_receiver_does_not_poll,
    spinning_stops_when_it_keeps_finding_nothing,
    ready_calls_give_other_tasks_their_turn,
);

async fn a_waiting_receiver_is_woken_in_every_mode(transport: Transport) {
    for wait in MODES {
        let (tx, mut rx) = transport.one_way_with(narrow().wait(wait)).await;
        for n in 0..3 {
            let next = Parked::new(expect_numbers(&mut rx, n..n + 1)).await;
            tx.send(&numbered(n)).await.unwrap();
            next.woken().await;
        }
        let end = Parked::new(expect_end(&mut rx)).await;
        tx.finish();
        end.woken().await;
    }
}

async fn a_waiting_sender_is_woken_in_every_mode(transport: Transport) {
    for wait in MODES {
        let (tx, mut rx) = transport.one_way_with(narrow().wait(wait)).await;
        let send = Parked::new(tx.send_batch(overfill())).await;
        let all = overfill().len() as u64;
        let receiver = tokio::spawn(async move { expect_numbers(&mut rx, 0..all).await });
        send.woken().await.unwrap();
        receiver.await.unwrap();
    }
}

async fn no_wake_up_is_lost_in_a_ping_pong_in_any_mode(transport: Transport) {
    let rounds = if transport == Transport::Shm { 5_000 } else { 100 };
    for wait in MODES {
        let (mut client, mut server) = transport.pair_with(narrow().wait(wait)).await;
        let echo = tokio::spawn(async move {
            while let Some(message) = server.rx.recv().await.unwrap() {
                server.tx.send(&message).await.unwrap();
            }
        });
        for n in 0..rounds {
            client.tx.send(&numbered(n)).await.unwrap();
            expect_numbers(&mut client.rx, n..n + 1).await;
        }
        client.tx.shutdown().await.unwrap();
        echo.await.unwrap();
    }
}

async fn sleep_never_spins_and_busy_never_sleeps(transport: Transport) {
    // `Adaptive` comes first, while no other task has used a queue on this thread.
    for (wait, expected) in
        [(Wait::Adaptive, (true, true)), (Wait::Sleep, (false, true)), (Wait::Busy, (true, false))]
    {
        let (_tx, mut rx) = transport.one_way_with(narrow().wait(wait)).await;
        Parked::new(rx.next_batch(1)).await;
        let stats = rx.stats();
        assert_eq!((stats.spins > 0, stats.sleeps > 0), expected, "{wait:?}: {stats:?}");
    }
}

async fn an_idle_receiver_does_not_poll(transport: Transport) {
    /// A timer with a shorter period shows in every such span.
    const SPAN: Duration = Duration::from_millis(500);
    let stays_idle = async |wait| {
        // So that no keepalive is due during the test.
        let config = usual().wait(wait).link_timeout(Duration::from_secs(600));
        let (_client, mut server) = transport.pair_with(config).await;
        let watcher = server.rx.watcher();
        let receiver = tokio::spawn(async move { server.rx.recv().await });
        while watcher.stats().sleeps == 0 {
            yield_now().await;
        }
        // The end of the handshake may fall in the first spans.
        for spans in 1.. {
            let before = watcher.stats();
            tokio::time::sleep(SPAN).await;
            let after = watcher.stats();
            if after == before {
                break;
            }
            assert!(spans < 5, "{wait:?}: {before:?} became {after:?}");
        }
        assert!(!receiver.is_finished());
    };
    tokio::join!(stays_idle(Wait::Sleep), stays_idle(Wait::Adaptive));
}

async fn spinning_stops_when_it_keeps_finding_nothing(transport: Transport) {
    let (_tx, mut rx) = transport.one_way().await;
    for _ in 0..200 {
        assert!(poll_once(rx.next_batch(1)).await.is_none());
        yield_now().await;
    }
    assert!(rx.stats().spins < 20, "{:?}", rx.stats());
}

async fn ready_calls_give_other_tasks_their_turn(transport: Transport) {
    /// Whether `work` returned `Pending` on its way.
    async fn gives_way(work: impl Future<Output = ()>) -> bool {
        let mut work = Box::pin(work);
        let gave_way = poll_once(&mut work).await.is_none();
        if gave_way {
            work.await;
        }
        gave_way
    }

    let (tx, mut rx) = transport.one_way().await;
    // These fit the window unless they leave in small packets, and then `wait_for` makes room.
    let sends = async {
        for n in 0..9_000 {
            tx.send(&numbered(n)).await.unwrap();
        }
    };
    let (gave_way, waiting) = tokio::join!(biased; gives_way(sends), rx.wait_for(9_000));
    assert!(gave_way && waiting.unwrap() == 9_000);
    let receives = async {
        for _ in 0..9_000 {
            rx.next_batch(1).await.unwrap();
        }
    };
    assert!(gives_way(receives).await);
}
