//! Makes a connection of a fabric whose handshake is over.

use std::sync::Arc;

use verbstream_proto::{HEADROOM, Hello, Link};
use verbstream_ring::BLOCK;

use super::driver::{self, Monitor};
use super::engine::{Engine, SharedEngine};
use super::fabric::Fabric;
use super::source::LinkSource;
use super::wire::{LinkWire, OpenRemote};
use crate::config::Config;
use crate::connection::{Connection, JoinState, PeerInfo, PeerPermit, Watch};
use crate::error::Result;
use crate::recv::RecvQueue;
use crate::send::{Geometry, LoanRoute, SendQueue};

/// What a handshake has settled.
pub(crate) struct Setup<F> {
    /// With every receive posted.
    pub(crate) fabric: F,
    pub(crate) link: Link,
    /// What the peer can take.
    pub(crate) hello: Hello,
    pub(crate) peer: PeerInfo,
    pub(crate) watch: Watch,
    pub(crate) ticket: Option<PeerPermit>,
    pub(crate) open_remote: Option<OpenRemote<F>>,
}

/// Starts the driver on the current runtime.
pub(crate) fn start<F: Fabric>(
    config: &Config,
    setup: Setup<F>,
    monitor: impl Monitor<F>,
) -> Result<Connection> {
    let Setup { fabric, link, hello, peer, watch, ticket, open_remote } = setup;
    let (packet_len, max_message) =
        (hello.packet_len, config.max_message_size.min(hello.max_message_size));
    let post_blocks = (packet_len / BLOCK - 1) * fabric.traits().packets_per_post;
    let geometry = Geometry {
        headroom: HEADROOM,
        max_body: packet_len - HEADROOM,
        max_whole: (packet_len - BLOCK).min(max_message),
        max_message,
        immediates: false,
        is_shared: false,
        reap_mask: !(post_blocks.next_power_of_two() as u64 - 1),
    };
    let pool_len = config.pool_shared_with(&hello);
    let loan_route = if pool_len > 0 { fabric.traits().loan_route } else { LoanRoute::Copied };
    let engine = Engine::new(fabric, link, config, pool_len);
    let protocol = &engine.protocol;
    let (outbox, bell) = (protocol.outbox.clone(), protocol.poster.bell.clone());
    let (membership, lifecycle) = (protocol.inbox.membership.clone(), protocol.lifecycle.clone());
    let join_state = JoinState { membership, lifecycle: lifecycle.clone(), watch, _ticket: ticket };
    let engine = SharedEngine::new(engine);

    let source = LinkSource { engine: engine.clone(), lifecycle, depth: config.queue_depth };
    let rx = RecvQueue::new(source, config);
    let wire = LinkWire {
        engine: engine.clone(),
        queue: rx.stream.watcher(),
        packet_len,
        pool_len,
        loan_route,
        open_remote,
    };
    let tx = SendQueue::new(outbox, Arc::new(wire), bell, geometry).inspect_err(|error| {
        // Or dropping `rx` would tell the peer of an orderly end.
        engine.lock().protocol.fail(error.clone());
    })?;
    engine.lock().post();
    driver::spawn(config, engine, &rx, monitor);
    Ok(Connection { peer_tag: hello.tag, ..Connection::new(rx, tx, join_state, peer) })
}
