//! The key-value server of the examples, and the same store behind `Framed<UnixStream>`.

mod clients;
#[path = "../../../../examples/key_value/server.rs"]
mod example;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::{SinkExt, StreamExt};
use tokio::task::JoinSet;
use tokio_util::bytes::{Buf, BytesMut};
use tokio_util::codec::Encoder;
use verbstream::Connection;
use verbstream_workloads::queues::{Receiver, Sender};
use verbstream_workloads::{Job, Outcome, Role, announce};

use self::example::Store;
use super::fan_in::allow_all_descriptors;
use super::framed::{self, LengthPrefix};

/// It holds all that one client has in flight, so one read takes that.
const FRAMED_BUFFER: usize = 32 << 10;

pub(crate) async fn run(job: &Job, role: Role, address: &str, busy: u32) -> Result<Outcome> {
    allow_all_descriptors()?;
    if role == Role::Client {
        let address = address.to_owned();
        return clients::run(job, busy, move || {
            let connecting = Connection::connect(address.clone());
            async {
                let (rx, tx) = connecting.await?.into_split();
                Ok((Sender::new(tx), Receiver(rx)))
            }
        })
        .await;
    }
    let listener = example::config().listen(address).await?;
    announce(listener.local_addr());
    let requests = listener.into_recv_queue();
    let watcher = requests.watcher();
    // The first request follows the last connection.
    let all_have_come = async {
        while watcher.stats().messages == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    example::serve(requests, all_have_come, Duration::from_secs(job.timeout)).await?;
    Ok(Outcome::default())
}

pub(crate) async fn run_framed(job: &Job, role: Role, address: &str, busy: u32) -> Result<Outcome> {
    allow_all_descriptors()?;
    let name = SocketAddr::from_abstract_name(address)?;
    if role == Role::Client {
        return clients::run(job, busy, move || {
            let socket = UnixStream::connect_addr(&name);
            async { framed::split(socket?, FRAMED_BUFFER) }
        })
        .await;
    }
    let listener = UnixListener::bind_addr(&name)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    announce(address);
    let (store, mut tasks) = (Arc::<Mutex<Store>>::default(), JoinSet::new());
    for _ in 0..=busy {
        tasks.spawn(serve_framed(listener.accept().await?.0.into_std()?, store.clone()));
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(Outcome::default())
}

/// Takes the lock once, and flushes once, for all the requests that one read brought.
async fn serve_framed(socket: UnixStream, store: Arc<Mutex<Store>>) -> Result<()> {
    let (framed::Sender(mut tx), framed::Receiver(mut rx)) = framed::split(socket, FRAMED_BUFFER)?;
    while let Some(first) = rx.next().await {
        {
            let (mut store, mut next) = (store.lock().expect("no task panics"), Some(first?));
            while let Some(request) = next {
                LengthPrefix.encode(store.answer(&request), tx.write_buffer_mut())?;
                next = next_whole_frame(rx.read_buffer_mut());
            }
        }
        SinkExt::<&[u8]>::flush(&mut tx).await?;
    }
    Ok(())
}

/// Leaves a frame that is not yet whole untouched, for `FramedRead` to decode.
fn next_whole_frame(buffer: &mut BytesMut) -> Option<BytesMut> {
    let length = buffer.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize);
    length.filter(|length| buffer.len() >= 4 + length).map(|length| {
        buffer.advance(4);
        buffer.split_to(length)
    })
}
