//! One end of an exchange between two versions. It may use only the API of the oldest release.
//!
//!     wire-peer listen|fan-in ADDRESS CLIENTS
//!     wire-peer connect ADDRESS QUEUE_DEPTH [LOCAL_IP]
//!
//! A server prints its address. Both ends send at once, check every byte, and close in order.

mod messages;

use std::collections::HashMap;
use std::env;

use anyhow::{Context, Result, bail};
use tokio::task::JoinSet;
use verbstream::{Config, Connection, Listener, PeerEvent};

use crate::messages::{Checker, Sender};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["listen", address, clients] => accept(listen(address).await?, clients.parse()?).await,
        ["fan-in", address, clients] => fan_in(listen(address).await?, clients.parse()?).await,
        ["connect", address, depth, local_ip @ ..] => {
            let mut config = Config::new().queue_depth(depth.parse()?);
            if let Some(ip) = local_ip.first() {
                config = config.local_addr(ip.parse()?);
            }
            exchange(config.connect(*address).await?, Sender::Client, Sender::Server).await
        }
        _ => bail!("the arguments are wrong; see the top of {}", file!()),
    }
}

async fn listen(address: &str) -> Result<Listener> {
    let listener = Listener::bind(address).await?;
    println!("{}", listener.local_addr());
    Ok(listener)
}

async fn exchange(connection: Connection, own: Sender, peer: Sender) -> Result<()> {
    let (mut rx, tx) = connection.into_split();
    let receive = async {
        let mut checker = Checker::new(peer);
        while let Some(message) = rx.recv().await? {
            checker.check(&message)?;
        }
        checker.finish()
    };
    tokio::try_join!(own.send_all(tx), receive)?;
    Ok(())
}

async fn accept(listener: Listener, clients: usize) -> Result<()> {
    let mut exchanges = JoinSet::new();
    for _ in 0..clients {
        exchanges.spawn(exchange(listener.accept().await?, Sender::Server, Sender::Client));
    }
    exchanges.join_all().await.into_iter().collect()
}

async fn fan_in(listener: Listener, mut clients: usize) -> Result<()> {
    let mut rx = listener.into_recv_queue();
    let peers = rx.peers().context("the queue has no peers")?;
    let (mut checkers, mut replies) = (HashMap::new(), JoinSet::new());
    while clients > 0 {
        tokio::select! {
            message = rx.recv() => {
                let message = message?.context("the queue ended")?;
                let (peer, tx) = message.peer().zip(message.reply_to()).context("it has no peer")?;
                let checker = checkers.entry(peer).or_insert_with(|| {
                    replies.spawn(Sender::Server.send_all(tx.clone()));
                    Checker::new(Sender::Client)
                });
                checker.check(&message)?;
            }
            event = peers.next_event() => match event {
                Some(PeerEvent::Joined { .. }) => {}
                Some(PeerEvent::Left { peer, .. }) => {
                    checkers.remove(&peer).context("a client sent nothing")?.finish()?;
                    clients -= 1;
                }
                other => bail!("a client did not leave in order: {other:?}"),
            }
        }
    }
    replies.join_all().await.into_iter().collect()
}
