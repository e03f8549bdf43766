//! The end that listens, and does what each connection's first message asks.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, timeout_at};
use verbstream::remote::{Access, Exposure, Region};
use verbstream::{Connection, ErrorKind, Listener, RecvQueue, SendQueue};

use super::host::{Counters, Host, unlocked};
use super::report::Report;
use super::steps::{REGION_LEN, Refusal, Step, fill, in_time, next, parse, verify};
use crate::report::note;

/// From the first connection on.
const RUN_LIMIT: Duration = Duration::from_secs(60);

pub(super) async fn run(listener: Listener, counters: Counters) -> Result<Report> {
    let first = listener.accept().await?;
    let device = first.device().map(str::to_owned);
    let serving = async {
        let mut accepted = Ok(first);
        loop {
            let outcome = match accepted {
                Ok(connection) => in_time(Step::Connect, serve(connection)).await,
                Err(error) if verbstream::Error::is_fatal(&error) => return Err(error.into()),
                Err(error) => Err(error.into()),
            };
            match outcome {
                Ok(Some(connection)) => {
                    return fan_in(listener, connection, device.as_deref(), &counters).await;
                }
                Ok(None) => {}
                Err(error) => note(format_args!("a check ended early: {error}")),
            }
            accepted = listener.accept().await;
        }
    };
    let late = "the peer did not finish within a minute; its own report says why";
    timeout_at(Instant::now() + RUN_LIMIT, serving).await.context(late)?
}

fn refusal(error: verbstream::Error) -> Refusal {
    Refusal { is_unsupported: error.kind() == ErrorKind::Unsupported, text: error.to_string() }
}

/// Gives the connection back if it asks for the fan-in queue.
async fn serve(mut connection: Connection) -> Result<Option<Connection>> {
    let (rx, tx) = connection.split();
    let step = parse(&next(rx).await?)?;
    let exposure = match step {
        Step::FanIn => return Ok(Some(connection)),
        Step::ReadAndWrite => expose(tx, Access::READ | Access::WRITE).await.map(Some),
        Step::Atomics => expose(tx, Access::ATOMIC).await.map(Some),
        _ => Ok(None),
    };
    let descriptor = |exposure: &Option<Exposure>| {
        Vec::from_iter(exposure.iter().flat_map(|it| it.descriptor().to_bytes()))
    };
    let answer = exposure.as_ref().map(descriptor).map_err(|error| refusal(error.clone()));
    tx.send(&serde_json::to_vec(&answer)?).await?;
    match step {
        // The peer hangs up, having been told why.
        _ if answer.is_err() => return Ok(rx.recv().await.ok().and(None)),
        Step::Rate | Step::Bandwidth => count(tx, rx).await?,
        _ => {}
    }
    while let Some(message) = rx.recv().await? {
        tx.send(&message).await?;
    }
    tx.shutdown().await?;
    Ok(None)
}

async fn expose(tx: &SendQueue, access: Access) -> verbstream::Result<Exposure> {
    let mut region = Region::new(REGION_LEN)?;
    fill(&mut region, 0);
    tx.remote_memory()?.expose(region, access).await
}

/// Checks numbered messages up to an empty one, and answers how many there were.
async fn count(tx: &SendQueue, rx: &mut RecvQueue) -> Result<()> {
    let (mut count, mut len, mut outcome) = (0, None, Ok(()));
    'stream: loop {
        for message in &rx.next_batch(256).await?.context("the peer ended early")? {
            if message.is_empty() {
                break 'stream;
            }
            outcome =
                outcome.and_then(|()| verify(&message, count, *len.get_or_insert(message.len())));
            count += 1;
        }
    }
    let damaged = |error: anyhow::Error| Refusal { is_unsupported: false, text: error.to_string() };
    Ok(tx.send(&serde_json::to_vec(&outcome.map(|()| count).map_err(damaged))?).await?)
}

/// Echoes what the peers of a queue send, until one has sent its report.
async fn fan_in(
    listener: Listener,
    mut connection: Connection,
    device: Option<&str>,
    counters: &Counters,
) -> Result<Report> {
    let mut queue = listener.into_recv_queue();
    let (rx, tx) = connection.split();
    tx.send(&serde_json::to_vec(&Ok::<[u8; 0], Refusal>([]))?).await?;
    rx.recv().await?;
    tx.shutdown().await?;
    drop(connection);
    unlocked().await;
    loop {
        let message = next(&mut queue).await?;
        if message.is_empty() {
            break;
        }
        message.reply(&message)?;
    }
    let message = next(&mut queue).await?;
    let (host, report) = (Host::describe(device, counters), parse::<Report>(&message)?);
    let tx = message.reply_to().context("a message has no peer")?;
    tx.send(&serde_json::to_vec(&host)?).await?;
    // The peer hangs up as soon as it has that.
    let _ = tx.flush().await;
    Ok(Report { listening: Some(host), ..report })
}
