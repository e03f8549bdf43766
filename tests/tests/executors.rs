//! Calls make progress whatever their task does next, and on whichever executor it runs.

use std::sync::mpsc;
use std::time::Duration;

use futures::executor::block_on;
use tokio::runtime::{Builder, Runtime};
use verbstream::{Connection, RecvQueue, SendQueue};
use verbstream_tests::*;

/// Only a hang gets this far.
const DEADLINE: Duration = Duration::from_secs(30);

fn workers(count: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(count).enable_all().build().unwrap()
}

/// Sends each burst of lengths, and then blocks its worker until they have all arrived.
fn arrive_while_their_task_computes(
    addr: &str,
    sender_workers: usize,
    bursts: &'static [&[usize]],
) {
    let (server, client) = (workers(1), workers(sender_workers));
    let is_datagram = addr.starts_with("udp");
    let mut rx = server.block_on(async {
        match is_datagram {
            true => RecvQueue::bind(addr).await.unwrap(),
            false => usual().listen(addr).await.unwrap().into_recv_queue(),
        }
    });
    let (addr, (arrived, arrivals)) = (rx.local_addr().unwrap(), mpsc::channel());
    server.spawn(async move {
        while let Ok(Some(message)) = rx.recv().await {
            let _ = arrived.send(message.len());
        }
    });
    let task = client.spawn(async move {
        let tx = match addr.scheme() {
            "udp" => SendQueue::connect(addr).await.unwrap(),
            "rdma" => Transport::Rdma.client(usual()).connect(addr).await.unwrap().into_split().1,
            _ => usual().connect(addr).await.unwrap().into_split().1,
        };
        tx.flush().await.unwrap();
        for &lens in bursts {
            for &len in lens {
                tx.send(&vec![1; len]).await.unwrap();
            }
            for &len in lens {
                assert_eq!(arrivals.recv_timeout(DEADLINE), Ok(len), "of {lens:?}");
            }
        }
    });
    client.block_on(task).unwrap();
}

const BURSTS: &[&[usize]] = &[&[100; 9], &[1000; 150], &[100, 9000, 100], &[100; 2], &[100; 9]];

#[test]
fn a_lone_message_in_pieces_needs_no_other_worker() {
    arrive_while_their_task_computes("tcp://127.0.0.1:0", 1, &[&[40_000]]);
}

#[test]
fn what_queues_behind_a_message_leaves_on_a_free_worker() {
    for addr in ["tcp://127.0.0.1:0", "udp://127.0.0.1:0", &Transport::Shm.free_address()] {
        arrive_while_their_task_computes(addr, 2, BURSTS);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn what_queues_behind_a_message_leaves_on_a_free_worker_over_rdma() {
    arrive_while_their_task_computes(&Transport::Rdma.free_address(), 2, BURSTS);
}

#[test]
fn a_batch_lingers_outside_tokio_and_after_its_runtime() {
    let runtime = workers(1);
    let (near, far) = runtime.block_on(async { Connection::pair().unwrap() });
    let (client, mut server) = (End::from(near), End::from(far));
    let mut lingering = |linger| {
        let batch = block_on(server.rx.next_batch_within(2, linger));
        numbers(&batch.unwrap().unwrap())
    };
    client.tx.try_send(&numbered(0)).unwrap();
    assert_eq!(lingering(Duration::from_millis(5)), [0]);
    client.tx.try_send(&numbered(1)).unwrap();
    drop(runtime);
    assert_eq!(lingering(Duration::from_secs(3600)), [1]);
}
