//! Makes a connection of a fabric whose handshake is over.

use std::sync::Arc;

use verbstream_proto::{HEADROOM, Hello, Keepalive, Link};
use verbstream_ring::BLOCK;

use super::driver::{self, Monitor};
use super::engine::SharedEngine;
use super::fabric::Fabric;
use super::peer_loans::PeerLoans;
use super::poster::Poster;
use super::protocol::Protocol;
use super::slots::LeasedSlots;
use super::source::LinkSource;
use super::wire::{LinkWire, OpenRemote};
use crate::PeerInfo;
use crate::bulk::{Account, Carrier, Terms};
use crate::config::Config;
use crate::connection::{Connection, JoinState, Place, Watch};
use crate::error::Result;
use crate::recv::{Inbox, RecvQueue};
use crate::send::{Geometry, Outbox, SendQueue};

/// What a handshake has settled.
pub(crate) struct Setup<F> {
    /// With every receive posted.
    pub(crate) fabric: F,
    pub(crate) link: Link,
    /// What the peer can take.
    pub(crate) hello: Hello,
    pub(crate) peer: PeerInfo,
    pub(crate) watch: Watch,
    pub(crate) place: Place,
    pub(crate) account: Arc<Account>,
    /// If both ends have offered pools.
    pub(crate) loans: Option<Loans<F>>,
    pub(crate) open_remote: OpenRemote<F>,
}

/// The loans of both directions.
pub(crate) struct Loans<F> {
    pub(crate) incoming: PeerLoans,
    pub(crate) terms: Terms,
    pub(crate) carrier: fn(SharedEngine<F>, usize) -> Arc<dyn Carrier>,
}

/// Starts the driver on the current runtime.
pub(crate) fn start<F: Fabric>(
    config: &Config,
    setup: Setup<F>,
    monitor: impl Monitor<F>,
) -> Result<Connection> {
    let Setup { fabric, link, hello, peer, watch, place, account, loans, open_remote } = setup;
    let (traits, packet_len) = (fabric.traits(), hello.packet_len);
    let max_message = config.max_message_size.min(hello.max_message_size);
    let post_blocks = (packet_len / BLOCK - 1) * traits.packets_per_post;
    let geometry = Geometry {
        headroom: HEADROOM,
        max_body: packet_len - HEADROOM,
        max_whole: (packet_len - BLOCK).min(max_message),
        max_message,
        immediates: false,
        is_shared: false,
        reap_mask: !(post_blocks.next_power_of_two() as u64 - 1),
    };
    let pool = loans.as_ref().map(|loans| loans.incoming.pool.clone());
    let (outbox, poster) = (Outbox::new(config, account.clone()), Poster::new(traits));
    let bell = poster.bell.clone();
    let protocol = Protocol {
        link,
        poster,
        slots: LeasedSlots::new(traits.slots, Link::slots(config.queue_depth)),
        inbox: Inbox::new(config, account.clone(), pool.clone()).reusing_buffers(),
        outbox: outbox.clone(),
        lifecycle: account.lifecycle.clone(),
        loans: loans.as_ref().map(|loans| loans.incoming.clone()),
        fetch_reports: 0,
        keepalive: Keepalive::default(),
        is_distrusted: false,
        abort: None,
    };
    let engine = SharedEngine::new(fabric, protocol);
    let wire = LinkWire { engine: engine.clone(), packet_len, open_remote };
    let tx = SendQueue::new(outbox.clone(), Arc::new(wire), bell, geometry)?;
    if let Some(Loans { terms, carrier, .. }) = loans {
        outbox.loans.start(terms, carrier(engine.clone(), terms.pool_len));
    }
    let rx =
        RecvQueue::new(LinkSource { engine: engine.clone(), depth: config.queue_depth }, config);
    engine.lock().post();
    driver::spawn(config, engine, monitor);
    let join_state = JoinState { account, pool, watch, place };
    Ok(Connection::new(rx, tx, join_state, peer).greeted_by(&hello))
}
