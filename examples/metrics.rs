//! Exports a server's counters through the `metrics` crate, and prints them as Prometheus would
//! read them.
//!
//!     cargo run --example metrics [ADDRESS]
//!
//! The address is `shm://metrics`, or `rdma://HOST:PORT` with the IP address of a local device.
//! The loop that serves knows nothing of metrics: `record` reads the totals from another task.

use std::time::Duration;

use metrics::{Label, counter, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use verbstream::{Connection, Listener, Peers, RecvQueue, SendStats, Watcher};

/// The series of a peer that has left are dropped after this long.
const KEEP: Duration = Duration::from_secs(60);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let prometheus = PrometheusBuilder::new()
        .idle_timeout(metrics_util::MetricKindMask::ALL, Some(KEEP))
        .install_recorder()?;
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://metrics".into());
    let listener = Listener::bind(addr).await?;
    let (addr, requests) = (listener.local_addr(), listener.into_recv_queue());
    let (queue, peers) = (requests.watcher(), requests.peers().expect("it has peers"));
    tokio::spawn(acknowledge(requests));

    let mut clients = Vec::new();
    for count in [3, 40] {
        let (mut rx, tx) = Connection::connect(&addr).await?.into_split();
        tx.send_batch(std::iter::repeat_n("hello", count)).await?;
        rx.wait_for(count).await?;
        clients.push((rx, tx));
    }

    // A service does this on a timer, or before each scrape.
    record(&queue, &peers)?;
    print!("{}", prometheus.render());
    Ok(())
}

async fn acknowledge(mut requests: RecvQueue) -> verbstream::Result<()> {
    while let Some(batch) = requests.next_batch(64).await? {
        for request in &batch {
            // This fails only if that client has gone.
            let _ = request.reply(b"ok");
        }
    }
    Ok(())
}

fn record(queue: &Watcher, peers: &Peers) -> verbstream::Result<()> {
    let stats = queue.stats();
    counter!("verbstream_queue_messages_total").absolute(stats.messages);
    counter!("verbstream_queue_bytes_total").absolute(stats.bytes);
    counter!("verbstream_queue_batches_total").absolute(stats.batches);
    counter!("verbstream_queue_sleeps_total").absolute(stats.sleeps);
    gauge!("verbstream_queue_waiting").set(queue.waiting()? as f64);
    gauge!("verbstream_peers").set(peers.count() as f64);

    for peer in peers.ids() {
        let Some(stats) = peers.stats(peer) else { continue };
        let labels = [Label::new("peer", peer.to_string())];
        counter!("verbstream_peer_messages_total", labels.iter()).absolute(stats.messages);
        counter!("verbstream_peer_bytes_total", labels.iter()).absolute(stats.bytes);
        gauge!("verbstream_peer_paused", labels.iter()).set(u8::from(stats.paused));
        record_sent(stats.sent, &labels);
    }
    Ok(())
}

/// A connection of its own has these too, from `SendQueue::stats`.
fn record_sent(sent: SendStats, labels: &[Label]) {
    counter!("verbstream_sent_messages_total", labels.iter()).absolute(sent.messages);
    counter!("verbstream_sent_bytes_total", labels.iter()).absolute(sent.bytes);
    counter!("verbstream_send_waits_total", labels.iter()).absolute(sent.waits);
    gauge!("verbstream_send_queued_bytes", labels.iter()).set(sent.queued as f64);
}
