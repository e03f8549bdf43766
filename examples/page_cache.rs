//! A page cache that one program serves to many readers. Each reads the pages that it wants, with no request that
//! the server's program sees.
//!
//!     page_cache serve auto://0.0.0.0:7471
//!     page_cache read auto://HOST:7471 3 1000 7

use std::collections::HashMap;

use verbstream::remote::{Access, Descriptor, Region, Span};
use verbstream::{Connection, Listener, PeerEvent};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGE: usize = 4096;
const PAGES: usize = 1024;

#[tokio::main]
async fn main() -> Result {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, addr] if role == "serve" => serve(addr).await,
        [role, addr, pages @ ..] if role == "read" => {
            read(
                addr,
                &pages
                    .iter()
                    .map(|page| page.parse())
                    .collect::<std::result::Result<Vec<_>, _>>()?,
            )
            .await
        }
        _ => Err("usage: page_cache serve ADDRESS, or page_cache read ADDRESS PAGE...".into()),
    }
}

async fn serve(addr: &str) -> Result {
    let cache = Region::new(PAGES * PAGE)?.into_shared();
    for page in 0..PAGES {
        cache.write_at(page * PAGE, format!("this is page {page}").as_bytes())?;
    }
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());
    let rx = listener.into_recv_queue();
    let (peers, mut exposures) = (rx.peers().expect("it has many peers"), HashMap::new());
    while let Some(event) = peers.next_event().await {
        match event {
            PeerEvent::Joined { peer, .. } => {
                let Some(tx) = peers.sender(peer) else { continue };
                let offer = async {
                    let exposure = tx
                        .remote_memory()?
                        .expose_shared(&cache, 0..cache.len(), Access::READ)
                        .await?;
                    tx.send(&exposure.descriptor().to_bytes()).await.map(|()| exposure)
                };
                match offer.await {
                    Ok(exposure) => drop(exposures.insert(peer, exposure)),
                    Err(error) => tx.abort_with(&error.to_string()),
                }
            }
            // Dropping an exposure revokes it.
            PeerEvent::Left { peer, .. } | PeerEvent::Failed { peer, .. } => {
                drop(exposures.remove(&peer))
            }
            _ => {}
        }
    }
    Ok(())
}

async fn read(addr: &str, pages: &[u32]) -> Result {
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();
    let cache = Descriptor::from_bytes(&rx.recv().await?.ok_or("the server offered nothing")?)?;
    let memory = tx.remote_memory()?;
    let buffer = memory.pool(1, pages.len() * PAGE).await?.acquire().await;
    let span = |(index, &page)| Span::new(u64::from(page) * PAGE as u64, index * PAGE, PAGE);
    let buffer = memory
        .read_spans(cache, &Vec::from_iter(pages.iter().enumerate().map(span)), buffer)
        .await?;
    for page in buffer.chunks(PAGE) {
        println!("{}", String::from_utf8_lossy(page).trim_end_matches('\0'));
    }
    Ok(tx.shutdown().await?)
}
