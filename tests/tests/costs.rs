//! Promise 6, as counts that hold on any machine: allocations, polls, arms and doorbells.
//!
//! Both ends and their drivers share one thread, so that the allocator sees all of their work and
//! none of another test's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tokio::runtime::Builder;
use verbstream::{Config, RecvQueue, Wait};
use verbstream_tests::*;

const BATCH_SIZES: [usize; 3] = [1, 16, 64];
const MESSAGE: [u8; 64] = [7; 64];
const ROUNDS: u64 = 200;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call goes on to the system's allocator, and counting allocates nothing.
#[expect(unsafe_code)]
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug)]
struct Costs {
    allocations: u64,
    polls: u64,
    arms: u64,
    doorbells: u64,
}

impl Costs {
    fn so_far(sender: &End, receiver: &End) -> Self {
        let stats = receiver.rx.stats();
        let doorbells = sender.tx.stats().doorbells;
        Self { allocations: ALLOCATIONS.get(), polls: stats.polls, arms: stats.arms, doorbells }
    }

    fn since(self, before: Self) -> Self {
        Self {
            allocations: self.allocations - before.allocations,
            polls: self.polls - before.polls,
            arms: self.arms - before.arms,
            doorbells: self.doorbells - before.doorbells,
        }
    }
}

/// Has packets arrive while nobody receives. The driver makes its list for them on first use, which
/// would otherwise be in whichever round it first got to a packet before the receiver.
async fn warm_driver(sender: &End, receiver: &mut End, packets: u64) {
    for n in 0..packets {
        queue(&sender.tx, n..n + 1).await;
        tokio::task::yield_now().await;
    }
    expect_numbers(&mut receiver.rx, 0..packets).await;
}

/// What happens to one batch.
#[derive(Clone, Copy, Debug)]
enum Round {
    /// `send_batch`, then `next_batch`.
    ReceiverBehind,
    /// `next_batch` goes to sleep, and `send_batch` wakes it.
    ReceiverAsleep,
    /// Likewise, but with a `send` for each message.
    SeparateSends,
}

impl Round {
    async fn play(self, n: usize, sender: &End, receiver: &mut End) {
        let send = async {
            if let Self::SeparateSends = self {
                for _ in 0..n {
                    sender.tx.send(&MESSAGE).await.unwrap();
                }
            } else {
                sender.tx.send_batch(std::iter::repeat_n(&MESSAGE, n)).await.unwrap();
            }
        };
        let receive = async {
            let mut left = n;
            while left > 0 {
                let batch = receiver.rx.next_batch(left).await.unwrap().unwrap();
                assert!((&batch).into_iter().all(|message| *message == MESSAGE));
                left -= batch.len();
            }
        };
        match self {
            Self::ReceiverBehind => tokio::join!(biased; send, receive),
            _ => tokio::join!(biased; receive, send),
        };
        // Each round starts with a full budget, so none is cut in two.
        tokio::task::yield_now().await;
    }

    /// The costs of `ROUNDS` batches of `n`, after as many to warm up.
    async fn costs(self, transport: Transport, wait: Wait, n: usize) -> Costs {
        let (sender, mut receiver) = transport.pair_with(Config::new().wait(wait)).await;
        warm_driver(&sender, &mut receiver, 16).await;
        for _ in 0..ROUNDS {
            self.play(n, &sender, &mut receiver).await;
        }
        let before = Costs::so_far(&sender, &receiver);
        for _ in 0..ROUNDS {
            self.play(n, &sender, &mut receiver).await;
        }
        Costs::so_far(&sender, &receiver).since(before)
    }
}

#[test]
fn the_allocator_counts() {
    let before = ALLOCATIONS.get();
    std::hint::black_box(Box::new(0));
    assert_eq!(ALLOCATIONS.get() - before, 1);
}

async fn allocates_nothing(transport: Transport) {
    for round in [Round::ReceiverBehind, Round::ReceiverAsleep, Round::SeparateSends] {
        for n in BATCH_SIZES {
            let costs = round.costs(transport, Wait::default(), n).await;
            assert_eq!(costs.allocations, 0, "{round:?}, batches of {n}");
        }
    }
}

#[test]
fn shm_allocates_nothing_in_steady_state() {
    run(Flavor::CurrentThread, allocates_nothing(Transport::Shm));
}

#[test]
fn tcp_allocates_nothing_in_steady_state() {
    run(Flavor::CurrentThread, allocates_nothing(Transport::Tcp));
}

async fn a_queue_of_many_allocates_nothing(transport: Transport) {
    let listener = Config::new().wait(Wait::Sleep).listen(transport.free_address()).await.unwrap();
    let (addr, rx) = (listener.local_addr(), listener.into_recv_queue());
    let mut clients = Vec::new();
    for _ in 0..3 {
        clients.push(End::from(transport.client(narrow()).connect(&addr).await.unwrap()));
    }
    let mut server = End { rx, tx: clients[0].tx.clone() };
    for client in &clients {
        warm_driver(client, &mut server, 1).await;
    }
    let mut before = 0;
    for round in 0..2 * ROUNDS as usize {
        if round == ROUNDS as usize {
            before = ALLOCATIONS.get();
        }
        Round::ReceiverAsleep.play(16, &clients[round % 3], &mut server).await;
    }
    assert_eq!(ALLOCATIONS.get(), before);
}

/// Each of eight clients on one thread has a request answered, again and again.
async fn a_service_neither_allocates_nor_spins(transport: Transport) {
    let listener = transport.listen().await;
    let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
    tokio::spawn(async move {
        while let Ok(Some(batch)) = rx.next_batch(256).await {
            batch.reply_with(|request, reply| reply.extend(&*request)).unwrap();
        }
    });
    let clients = (0..8).map(|_| {
        let connecting = usual().connect(addr.clone());
        tokio::spawn(async move {
            let (mut client, mut marks) = (End::from(connecting.await.unwrap()), [(0, 0); 4]);
            for mark in &mut marks {
                for _ in 0..ROUNDS {
                    client.tx.send(&MESSAGE).await.unwrap();
                    assert_eq!(client.rx.next_batch(1).await.unwrap().unwrap().len(), 1);
                }
                *mark = (ALLOCATIONS.get(), client.rx.stats().spins);
            }
            (marks, client)
        })
    });
    for ([_, warm, later, _], _) in futures::future::try_join_all(clients).await.unwrap() {
        // A list may still meet its longest length.
        assert!(
            later.0 - warm.0 < 16 && later.1 == warm.1,
            "{transport:?}: {warm:?}, then {later:?}"
        );
    }
}

#[test]
fn clients_that_share_a_thread_do_not_spin_and_their_server_allocates_nothing() {
    for transport in [Transport::Shm, Transport::Tcp] {
        run(Flavor::CurrentThread, a_service_neither_allocates_nor_spins(transport));
    }
}

#[test]
fn shm_fan_in_allocates_nothing_in_steady_state() {
    run(Flavor::CurrentThread, a_queue_of_many_allocates_nothing(Transport::Shm));
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_fan_in_allocates_nothing_in_steady_state() {
    run(Flavor::CurrentThread, a_queue_of_many_allocates_nothing(Transport::Rdma));
}

#[test]
fn shm_polls_once_a_batch_and_makes_no_system_call_for_a_receiver_that_is_behind() {
    run(Flavor::CurrentThread, async {
        for n in BATCH_SIZES {
            let costs = Round::ReceiverBehind.costs(Transport::Shm, Wait::Sleep, n).await;
            assert_eq!((costs.polls, costs.arms, costs.doorbells), (ROUNDS, 0, 0), "n = {n}");
        }
    });
}

#[test]
fn shm_arms_and_rings_once_for_each_sleep_however_many_messages_follow() {
    run(Flavor::CurrentThread, async {
        for round in [Round::ReceiverAsleep, Round::SeparateSends] {
            for n in BATCH_SIZES {
                let costs = round.costs(Transport::Shm, Wait::Sleep, n).await;
                assert_eq!((costs.arms, costs.doorbells), (ROUNDS, ROUNDS), "{round:?}, n = {n}");
                assert!(costs.polls <= 4 * ROUNDS, "{round:?}, n = {n}: {costs:?}");
            }
        }
    });
}

#[test]
fn shm_never_arms_or_rings_under_busy() {
    run(Flavor::CurrentThread, async {
        for n in BATCH_SIZES {
            let costs = Round::ReceiverAsleep.costs(Transport::Shm, Wait::Busy, n).await;
            assert_eq!((costs.arms, costs.doorbells), (0, 0), "n = {n}");
        }
    });
}

#[test]
fn shm_polls_once_for_a_burst_however_it_is_taken() {
    run(Flavor::CurrentThread, async {
        for n in BATCH_SIZES {
            let (sender, mut receiver) = Transport::Shm.pair().await;
            queue(&sender.tx, 0..1024).await;
            let before = receiver.rx.stats().polls;
            for _ in 0..1024 / n {
                assert_eq!(receiver.rx.try_next_batch(n).unwrap().len(), n);
            }
            assert_eq!(receiver.rx.stats().polls - before, 1, "n = {n}");
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_allocates_nothing_in_steady_state() {
    run(Flavor::CurrentThread, allocates_nothing(Transport::Rdma));
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_ud_allocates_nothing_in_steady_state_even_as_owned_messages() {
    let config = Config::new().local_addr(lab::client_ip().into());
    datagrams_allocate_nothing(format!("rdma-ud://{}:0", lab::server_ip()), config);
}

#[test]
fn udp_allocates_nothing_in_steady_state_even_as_owned_messages() {
    datagrams_allocate_nothing("udp://127.0.0.1:0".into(), Config::new());
}

fn datagrams_allocate_nothing(addr: String, config: Config) {
    run(Flavor::CurrentThread, async move {
        let mut rx = Config::new().bind(addr).await.unwrap();
        let tx = config.sender(rx.local_addr().unwrap()).await.unwrap();
        let mut allocations = [0; 2];
        // The first half warms up.
        for half in &mut allocations {
            let before = ALLOCATIONS.get();
            for _ in 0..ROUNDS / 4 {
                tx.send(&MESSAGE).await.unwrap();
                tx.send_batch([&MESSAGE; 16]).await.unwrap();
                let owned = rx.recv().await.unwrap().unwrap();
                let batch = rx.next_batch_exact(16).await.unwrap().unwrap();
                assert!(batch.iter().all(|message| message.source() == owned.source()));
            }
            *half = ALLOCATIONS.get() - before;
        }
        assert_eq!(allocations[1], 0);
    });
}

/// The device's timing decides the exact counts, so these are bounds that do not grow with n.
#[test]
#[ignore = "needs an RDMA device"]
fn rdma_posts_once_a_batch_and_polls_and_arms_a_few_times() {
    run(Flavor::CurrentThread, async {
        for n in BATCH_SIZES {
            let costs = Round::ReceiverAsleep.costs(Transport::Rdma, Wait::Sleep, n).await;
            assert!((ROUNDS..=ROUNDS * 11 / 10).contains(&costs.doorbells), "n = {n}: {costs:?}");
            assert!(costs.arms <= 2 * ROUNDS, "n = {n}: {costs:?}");
            assert!(costs.polls <= 10 * ROUNDS, "n = {n}: {costs:?}");
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_packs_separate_sends_into_few_posts() {
    run(Flavor::CurrentThread, async {
        let costs = Round::SeparateSends.costs(Transport::Rdma, Wait::Sleep, 64).await;
        assert!(costs.doorbells <= 8 * ROUNDS, "{costs:?}");
    });
}

/// Allocations and polls for 1,024 messages of which no two neighbours are alike, after a warm-up.
async fn mixed_costs(transport: Transport, take: impl AsyncFn(&mut RecvQueue)) -> Costs {
    let (sender, mut receiver) = transport.pair().await;
    let messages = Vec::from_iter((0..1024).map(|n| vec![7; n * 37 % 113]));
    let mut costs = None;
    for _ in 0..4 {
        let before = Costs::so_far(&sender, &receiver);
        sender.tx.send_batch(&messages).await.unwrap();
        receiver.rx.wait_for(messages.len()).await.unwrap();
        for _ in &messages {
            take(&mut receiver.rx).await;
        }
        costs = Some(Costs::so_far(&sender, &receiver).since(before));
    }
    costs.unwrap()
}

#[test]
fn shm_allocates_nothing_for_mixed_lengths_and_little_for_owned_messages() {
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let in_place = mixed_costs(Transport::Shm, async |rx| _ = rx.next_batch(1).await).await;
        assert_eq!((in_place.allocations, in_place.polls), (0, 1));
        let owned = mixed_costs(Transport::Shm, async |rx| _ = rx.recv().await).await;
        assert!(owned.allocations <= 1024 / 10, "{owned:?}");
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn plain_mode_polls_for_few_of_the_messages_that_wait() {
    run(Flavor::CurrentThread, async {
        let (tx, mut rx) = Transport::Rdma.one_way_with(Config::new().plain()).await;
        let before = rx.stats().polls;
        for round in 0..5 {
            queue(&tx, round * 100..(round + 1) * 100).await;
            for n in round * 100..(round + 1) * 100 {
                expect_numbers(&mut rx, n..n + 1).await;
            }
        }
        assert!(rx.stats().polls - before <= 50, "{:?}", rx.stats());
    });
}

#[test]
fn large_messages_allocate_nothing() {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    for transport in [Transport::Shm, Transport::Tcp] {
        runtime.block_on(async {
            let ((tx, mut rx), large) = (transport.one_way().await, vec![7; MIB]);
            let mut allocations = [0; 2];
            for count in &mut allocations {
                let before = ALLOCATIONS.get();
                for _ in 0..ROUNDS {
                    tx.send(&large).await.unwrap();
                    tx.send_loan(tx.loan(MIB).await.unwrap()).await.unwrap();
                    rx.next_batch(1).await.unwrap().unwrap().release();
                    rx.next_batch(1).await.unwrap().unwrap().release();
                }
                *count = ALLOCATIONS.get() - before;
            }
            // A socket's timing decides when a queue reaches its longest.
            assert!(allocations[1] < 8, "{transport:?}: {allocations:?}");
        });
    }
}
