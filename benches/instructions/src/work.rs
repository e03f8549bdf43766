//! The loops that are counted. Both ends run on one thread, so that neither ever waits.

use std::hint::black_box;

use anyhow::{Context, Result, bail, ensure};
use futures::{FutureExt, SinkExt, StreamExt};
use rustix::thread::{Timespec, nanosleep};
use verbstream::remote::{Access, Region, Span};
use verbstream::{Config, Connection, RecvQueue, SendQueue};

/// The messages of one round. They fit the default window.
pub(crate) const ROUND: usize = 2048;
/// What the lab's emulated device needs to deliver a message. A receiver that waited would spin.
const LAB_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// Runs `rounds` of the work called `name`, which is `LENGTHS/SEND/RECEIVE[/SETTING]`.
pub(crate) async fn run(name: &str, rounds: usize) -> Result<()> {
    let mut words = name.split('/');
    let mut word = || words.next().unwrap_or("");
    let (messages, send, receive) = (messages(word())?, word(), word());
    let setting = word();
    if receive == "reply" {
        return converse(setting, &messages, rounds).await;
    }
    if receive == "feed" {
        return publish(setting.parse()?, &messages, rounds).await;
    }
    if receive == "spans" {
        return read_spans(setting, rounds).await;
    }
    let (tx, mut rx) = open(setting).await?;
    let mut sender = Sender::new(tx, send, &messages)?;
    let mut bytes = 0;
    match receive {
        "each" => {
            for _ in 0..rounds {
                bytes += ping_pong(&sender.tx, &mut rx, &messages).await?;
            }
        }
        "stream" => {
            let mut stream = rx.into_stream();
            for _ in 0..rounds {
                sender.send_round().await?;
                for _ in 0..ROUND {
                    bytes += black_box(&stream.next().await.context(ENDED)??[..]).len();
                }
            }
        }
        "batches" => {
            let mut stream = rx.into_batches(64);
            for _ in 0..rounds {
                sender.send_round().await?;
                for _ in 0..ROUND / 64 {
                    let batch = stream.next().await.context(ENDED)??;
                    bytes +=
                        batch.iter().map(|message| black_box(&message[..]).len()).sum::<usize>();
                }
            }
        }
        "recv" => {
            for _ in 0..rounds {
                sender.send_round().await?;
                for _ in 0..ROUND {
                    bytes += black_box(&rx.recv().await?.context(ENDED)?[..]).len();
                }
            }
        }
        "recv_many" => {
            let (rx, mut batch) = (rx.into_shared(), Vec::new());
            for _ in 0..rounds {
                sender.send_round().await?;
                for _ in 0..ROUND / 64 {
                    rx.recv_many(&mut batch, 64).await?;
                    bytes +=
                        batch.drain(..).map(|message| black_box(&message[..]).len()).sum::<usize>();
                }
            }
        }
        n => {
            let n = n.parse().with_context(|| format!("{n:?} is no way to receive"))?;
            for _ in 0..rounds {
                sender.send_round().await?;
                bytes += read_in_place(&mut rx, n).await?;
            }
        }
    }
    ensure!(bytes == rounds * messages.iter().map(Vec::len).sum::<usize>(), "bytes were lost");
    Ok(())
}

const ENDED: &str = "the queue ended early";

fn messages(lengths: &str) -> Result<Vec<Vec<u8>>> {
    // 37 and 97 have no common factor, so neighbours always differ.
    let length: fn(usize) -> usize = match lengths {
        "same" => |_| 64,
        "mixed" => |index| 16 + index * 37 % 97,
        "pairs" => |index| 16 + index / 2 * 37 % 97,
        "some-empty" => |index| if index % 3 == 0 { 0 } else { 16 + index * 37 % 97 },
        _ => bail!("{lengths:?} is no mix of lengths"),
    };
    Ok((0..ROUND).map(|index| vec![index as u8; length(index)]).collect())
}

async fn open(setting: &str) -> Result<(SendQueue, RecvQueue)> {
    let pair = |config: Config| {
        let (near, far) = config.pair()?;
        Ok((near.into_split().1, far.into_split().0))
    };
    match setting {
        "" => pair(Config::new()),
        "no-prefetch" => pair(Config::new().prefetch(0)),
        "fan-in" => {
            let addr = format!("shm://instructions-{}", std::process::id());
            let rx = Config::new().listen(&addr).await?.into_recv_queue();
            Ok((Connection::connect(&addr).await?.into_split().1, rx))
        }
        "udp" => {
            let rx = RecvQueue::bind("udp://127.0.0.1:0").await?;
            Ok((SendQueue::connect(rx.local_addr().context("it has no address")?).await?, rx))
        }
        _ => bail!("{setting:?} is no setting"),
    }
}

struct Sender<'a> {
    tx: SendQueue,
    call: &'a str,
    messages: &'a [Vec<u8>],
}

impl<'a> Sender<'a> {
    fn new(tx: SendQueue, call: &'a str, messages: &'a [Vec<u8>]) -> Result<Self> {
        ensure!(["send", "send_batch", "sink"].contains(&call), "{call:?} is no way to send");
        Ok(Self { tx, call, messages })
    }

    async fn send_round(&mut self) -> Result<()> {
        match self.call {
            "send" => {
                for message in self.messages {
                    self.tx.send(message).await?;
                }
            }
            "sink" => {
                static BYTES: [u8; 128] = [0; 128];
                let mut sink = self.tx.clone().into_sink();
                for message in self.messages {
                    sink.feed(BYTES[..message.len()].into()).await?;
                }
                sink.flush().await?;
            }
            _ => {
                for batch in self.messages.chunks(64) {
                    self.tx.send_batch(batch).await?;
                }
            }
        }
        Ok(())
    }
}

async fn read_in_place(rx: &mut RecvQueue, n: usize) -> Result<usize> {
    let (mut left, mut bytes) = (ROUND, 0);
    while left > 0 {
        let batch = rx.next_batch(n).await?.context(ENDED)?;
        left -= batch.len();
        for message in &batch {
            bytes += black_box(message.payload()).len();
        }
    }
    Ok(bytes)
}

async fn ping_pong(tx: &SendQueue, rx: &mut RecvQueue, messages: &[Vec<u8>]) -> Result<usize> {
    let mut bytes = 0;
    for message in messages {
        tx.send(message).await?;
        for message in &rx.next_batch(1).await?.context(ENDED)? {
            bytes += black_box(message.payload()).len();
        }
    }
    Ok(bytes)
}

/// Requests and replies over a link, where each direction carries the other's credit.
async fn converse(setting: &str, messages: &[Vec<u8>], rounds: usize) -> Result<()> {
    let (mut client, mut server) = link(setting).await?;
    let (mut from, mut to, is_late) = (client.split(), server.split(), setting == "rdma");
    for _ in 0..rounds {
        for message in messages {
            from.1.send(message).await?;
            if is_late {
                // A bare system call, since its instructions are counted too.
                let _ = nanosleep(&LAB_DELAY);
            }
            for received in &to.0.next_batch(1).await?.context(ENDED)? {
                ensure!(black_box(received.payload()).len() == message.len(), "bytes were lost");
            }
            (from, to) = (to, from);
        }
    }
    Ok(())
}

async fn link(setting: &str) -> Result<(Connection, Connection)> {
    let (addr, client) = match setting {
        "tcp" => ("tcp://127.0.0.1:0", Config::new()),
        "rdma" => ("rdma://192.0.2.2:0", Config::new().local_addr([192, 0, 2, 1].into())),
        _ => bail!("{setting:?} is no link"),
    };
    let listener = Config::new().listen(addr).await?;
    Ok((client.connect(listener.local_addr()).await?, listener.accept().await?))
}

/// Spans of 4 KiB, of which no two adjoin.
async fn read_spans(setting: &str, rounds: usize) -> Result<()> {
    const PAGE: usize = 4096;
    let (mut client, mut server) = link(setting).await?;
    let (memory, owner) = (client.split().1.remote_memory()?, server.split().1.remote_memory()?);
    let exposure = owner.expose(Region::new(PAGE)?, Access::READ).await?;
    let mut buffer = memory.pool(1, PAGE).await?.acquire().await;
    for _ in 0..rounds {
        buffer = memory
            .read_spans(exposure.descriptor(), &[Span::new(0, 0, PAGE); ROUND], buffer)
            .await?;
    }
    Ok(())
}

/// Only [`publish_round`] is counted.
async fn publish(subscribers: usize, messages: &[Vec<u8>], rounds: usize) -> Result<()> {
    let addr = format!("shm://instructions-{}", std::process::id());
    let (tx, mut queues) =
        (Config::new().max_peers(32).listen(&addr).await?.into_send_queue(), Vec::new());
    for _ in 0..subscribers {
        queues.push(Connection::connect(&addr).await?.into_split().0);
    }
    for _ in 0..rounds {
        publish_round(&tx, messages).context("the publisher had to wait")??;
        for rx in &mut queues {
            read_in_place(rx, 64).await?;
        }
    }
    Ok(())
}

#[inline(never)]
fn publish_round(tx: &SendQueue, messages: &[Vec<u8>]) -> Option<verbstream::Result<()>> {
    let round = async {
        for batch in messages.chunks(64) {
            tx.send_batch(batch).await?;
        }
        Ok(())
    };
    tokio::task::coop::unconstrained(round).now_or_never()
}
