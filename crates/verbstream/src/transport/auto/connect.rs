//! The client: it tries each transport that is offered, best first.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use verbstream_proto::{Choice, Offer, Role};

use super::terms::{LOG, MOVE_LIMIT, hello, shm_name};
use crate::addr::{AddrKind, HostPort};
use crate::connection::Place;
use crate::transport::{rdma, shm, tcp};
use crate::{Config, Connection, Error, ErrorKind, Result, Transport};

pub(crate) async fn connect(config: &Config, endpoint: &HostPort) -> Result<Connection> {
    let (mut stream, mut theirs) =
        tcp::greet(config, endpoint, AddrKind::Auto, hello(config)).await?;
    let negotiates = theirs.moves;
    let offer = match negotiates {
        true => Offer::decode(&stream.read_array().await?),
        false => Offer { tcp: true, ..Offer::default() },
    };
    let (choice, mut moved) = choose(config, offer, stream.peer).await?;
    moved.iter_mut().for_each(|moved| stream.vouch_for(&mut moved.peer));
    if negotiates {
        stream.write_all(&[choice as u8]).await?;
        // It says whether the listener has taken the connection, and on what terms.
        theirs = tcp::receive_hello(&mut stream).await?;
    }
    let connection = moved
        .map_or_else(|| tcp::start(config, stream, Role::Active, theirs, Place::default()), Ok)?;
    tracing::info!(target: LOG, "using {}", connection.transport());
    Ok(connection)
}

/// The best transport that works, and its connection unless that is TCP.
async fn choose(
    config: &Config,
    offer: Offer,
    peer: SocketAddr,
) -> Result<(Choice, Option<Connection>)> {
    let may_stay = offer.tcp && config.allows(Transport::Tcp);
    let half = config.handshake_timeout / 2;
    let limit = if may_stay { half.min(MOVE_LIMIT) } else { half };
    let mut attempts = Attempts { config, limit, start: Instant::now(), reasons: Vec::new() };

    let shm = offer.shm.map(async |(id, token)| {
        shm::connect(config, &shm_name(&id), &token).await.map_err(|error| {
            match error.raw_os_error() {
                Some(libc::ECONNREFUSED) => error
                    .reworded("the listener is on another host, or in another network namespace"),
                _ => error,
            }
        })
    });
    if let moved @ Some(_) = attempts.run(Transport::Shm, shm).await {
        return Ok((Choice::Shm, moved));
    }
    let rdma = offer.rdma.map(async |(port, token)| {
        let mut address = peer;
        address.set_port(port);
        rdma::connect(config, &HostPort::Ip(address), &token).await
    });
    if let moved @ Some(_) = attempts.run(Transport::Rdma, rdma).await {
        return Ok((Choice::Rdma, moved));
    }
    if may_stay {
        return Ok((Choice::Tcp, None));
    }
    let text = format!(
        "no transport that both ends allow works ({}); mend one, or add `Transport::Tcp` to \
         `Config::transports` at both ends",
        attempts.reasons.join(". ")
    );
    Err(Error::new(ErrorKind::Unsupported, text))
}

struct Attempts<'a> {
    config: &'a Config,
    limit: Duration,
    start: Instant,
    /// Why each has failed.
    reasons: Vec<String>,
}

impl Attempts<'_> {
    async fn run(
        &mut self,
        transport: Transport,
        attempt: Option<impl Future<Output = Result<Connection>>>,
    ) -> Option<Connection> {
        let reason = match (self.config.rules_out(transport), attempt) {
            (Some(reason), _) => reason.to_owned(),
            (None, None) => "the listener does not offer it".to_owned(),
            (None, Some(attempt)) => match timeout_at(self.start + self.limit, attempt).await {
                Ok(Ok(connection)) => return Some(connection),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("it did not answer within {:?}", self.limit),
            },
        };
        tracing::info!(target: LOG, "not using {transport}: {reason}");
        self.reasons.push(format!("{transport}: {reason}"));
        None
    }
}
