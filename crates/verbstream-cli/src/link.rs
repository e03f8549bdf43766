//! Opening an address of any transport.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use verbstream::{Addr, Config, Connection, RecvQueue, SendQueue, SendStats, UdpPath};

use crate::exit::Usage;
use crate::report::{note, with_flags};
use crate::tls::Tls;
use crate::{receipt, units};

pub(crate) fn is_connection(addr: &Addr) -> bool {
    matches!(addr.scheme(), "shm" | "shm+unix" | "rdma" | "tcp" | "auto")
}

/// The local end of the traffic.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Network")]
pub(crate) struct Route {
    /// The local address to connect or send from, or to join a group on
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    /// The network interface, for udp://
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Another user who may share memory with us; each end must allow the other
    #[arg(long, value_name = "UID", value_delimiter = ',')]
    allow_uid: Vec<u32>,
    /// The IP traffic class byte, which is the DSCP times 4; set it at both ends
    #[arg(long, value_name = "0-255")]
    traffic_class: Option<u8>,
    /// The InfiniBand service level
    #[arg(long, value_name = "0-15")]
    service_level: Option<u8>,

    /// Fail once the peer's program has not answered for so long, even behind a proxy
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    peer_timeout: Option<Duration>,
    #[command(flatten)]
    tls: Tls,
}

impl Route {
    pub(crate) fn config(&self) -> Result<Config> {
        let config = self.from.into_iter().fold(Config::new(), Config::local_addr);
        let config = config.allow_uids(self.allow_uid.iter().copied());
        let config = self.traffic_class.into_iter().fold(config, Config::traffic_class);
        let config = self.service_level.into_iter().fold(config, Config::service_level);
        let config = self.peer_timeout.into_iter().fold(config, Config::peer_timeout);
        self.tls.apply(self.interface.iter().fold(config, Config::interface))
    }
}

/// [`Route`], for a command that connects.
#[derive(Args, Clone, Debug)]
pub(crate) struct Dialling {
    /// Try to connect for so long, such as 30s, while nobody listens
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    route: Route,
}

impl Dialling {
    pub(crate) fn config(&self) -> Result<Config> {
        Ok(self.route.config()?.retry_connect(self.wait.unwrap_or_default()))
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Path {
    Verbs,
    Kernel,
}

#[derive(Args, Clone, Debug)]
pub(crate) struct Receiving {
    #[command(flatten)]
    route: Route,
    /// Require this receive path for udp:// [default: verbs if available, except for groups]
    #[arg(long)]
    path: Option<Path>,
    /// The longest udp:// payload; longer ones are dropped [default: 9000]
    #[arg(long, value_name = "BYTES", value_parser = units::size::<usize>)]
    slot_size: Option<usize>,
    /// Keep only a capture's packets to these ports
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    port: Vec<u16>,
}

impl Receiving {
    /// Over a connection, it waits for the first peer.
    pub(crate) async fn open(&self, addr: &Addr, offload: bool) -> Result<RecvQueue> {
        Ok(self.open_with(self.route.config()?.udp_offload(offload), addr).await?.0)
    }

    /// [`open`](Self::open), and the way back to a peer that waits for a receipt.
    pub(crate) async fn open_for_receipt(
        &self,
        addr: &Addr,
    ) -> Result<(RecvQueue, Option<SendQueue>)> {
        self.open_with(self.route.config()?.tag(receipt::TAG), addr).await
    }

    pub(crate) async fn subscribe(&self, addr: &Addr, wait: Option<Duration>) -> Result<RecvQueue> {
        let (rx, tx) = self
            .route
            .config()?
            .retry_connect(wait.unwrap_or_default())
            .connect(addr)
            .await?
            .into_split();
        tx.finish();
        Ok(rx)
    }

    async fn open_with(
        &self,
        config: Config,
        addr: &Addr,
    ) -> Result<(RecvQueue, Option<SendQueue>)> {
        let mut config = self.slot_size.into_iter().fold(config, Config::slot_size);
        if let Some(path) = self.path {
            config = config.udp_path(match path {
                Path::Verbs => UdpPath::Verbs,
                Path::Kernel => UdpPath::Kernel,
            });
        }
        if !self.port.is_empty() {
            if addr.scheme() != "pcap" {
                bail!(Usage(format!("--port applies only to pcap://, not to {addr}; remove it")));
            }
            config = config.port_filter(self.port.clone());
        }
        if is_connection(addr) {
            let connection = accept(&config, addr).await?;
            let wants_receipt = connection.peer_tag() == receipt::TAG;
            let (rx, tx) = connection.into_split();
            if !wants_receipt {
                tx.finish();
            }
            return Ok((rx, wants_receipt.then_some(tx)));
        }
        let rx = config.bind(addr).await?;
        if let Some(local) = rx.local_addr().filter(|_| addr.scheme() != "pcap") {
            note(format_args!("listening on {local}"));
        }
        if let Some(binding) = rx.udp() {
            note(format_args!("on the {} path: {}", binding.path(), with_flags(binding.reason())));
        }
        Ok((rx, None))
    }
}

pub(crate) async fn accept(config: &Config, addr: &Addr) -> Result<Connection> {
    let listener = config.listen(addr).await?;
    note(format_args!("listening on {}", listener.local_addr()));
    Ok(listener.accept().await?)
}

pub(crate) struct Sender {
    pub(crate) tx: SendQueue,
    /// Only if the peer is `recv`.
    receipt: Option<RecvQueue>,
}

pub(crate) async fn open_sender(config: &Config, addr: &Addr) -> Result<Sender> {
    let (receipt, tx) = match addr.scheme() {
        "pcap" => {
            bail!(Usage(format!("{addr} can only be read; write one with `verbstream capture -w`")))
        }
        _ if is_connection(addr) => {
            receipt::expect(config.clone().tag(receipt::TAG).connect(addr).await?)
        }
        _ => (None, config.sender(addr).await?),
    };
    Ok(Sender { tx, receipt })
}

/// Delivers what was sent, and then the end mark if `outcome` is a success, or else aborts.
pub(crate) async fn finish(Sender { tx, receipt }: Sender, outcome: Result<()>) -> Result<()> {
    if outcome.is_ok() {
        tx.shutdown().await?;
        if let Some(receipt) = receipt {
            receipt::check(receipt, tx.stats().messages).await?;
        }
    } else {
        // The first failure is the one to report.
        let _ = tx.flush().await;
        tx.abort();
    }
    let SendStats { dropped, rejected, .. } = tx.stats();
    if dropped > 0 {
        note(format_args!(
            "packets dropped by this machine: {dropped}; check its firewall and its queues"
        ));
    }
    if rejected > 0 {
        note(format_args!(
            "packets rejected with ICMP errors: at least {rejected} (no receiver, a firewall, or a \
             smaller path MTU)"
        ));
    }
    outcome
}
