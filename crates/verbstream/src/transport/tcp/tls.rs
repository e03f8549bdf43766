//! TLS records between a socket and the stream above it. The handshake runs as those are read and written.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription as Alert, ClientConnection, Connection, ServerConnection};
use verbstream_proto::{Hello, Refusal, may_start_hello};

use super::socket::{self, Received};
use crate::addr::HostPort;
use crate::{Config, Error, ErrorKind, Result};

/// rustls reads 4 KiB at a time, which would be as many system calls.
const STAGE_LEN: usize = 32 << 10;

pub(super) struct Tls {
    session: Connection,
    /// What was read, and the part of it that rustls has yet to see. It is empty until the first read.
    stage: Vec<u8>,
    staged: Range<usize>,
    has_heard: bool,
    /// It is reported after the bytes that came before it.
    fault: Option<Error>,
}

impl Tls {
    pub(super) fn client(config: &Config, endpoint: &HostPort) -> Result<Box<Self>> {
        let settings =
            config.port.tls_client.clone().ok_or_else(|| lacking("connect", "tls_client"))?;
        let name = match (&config.port.tls_server_name, endpoint) {
            (Some(name), _) | (None, HostPort::Host(name, _)) => name.clone(),
            (None, _) => endpoint.ip().map(|ip| ip.to_string()).unwrap_or_default(),
        };
        let text = format!(
            "no certificate can have the name {name:?}; set `Config::tls_server_name` to a DNS name or an IP address"
        );
        let name =
            ServerName::try_from(name).map_err(|_| Error::new(ErrorKind::InvalidInput, text))?;
        Self::new(ClientConnection::new(settings, name))
    }

    pub(super) fn server(config: &Config) -> Result<Box<Self>> {
        Self::new(ServerConnection::new(
            config.port.tls_server.clone().ok_or_else(|| lacking("listen", "tls_server"))?,
        ))
    }

    fn new(session: Result<impl Into<Connection>, rustls::Error>) -> Result<Box<Self>> {
        let unusable = |error| {
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("the TLS settings cannot be used: {error}"),
            )
        };
        Ok(Box::new(Self {
            session: session.map_err(unusable)?.into(),
            stage: Vec::new(),
            staged: 0..0,
            has_heard: false,
            fault: None,
        }))
    }

    pub(super) fn certificates(&self) -> Option<Arc<[CertificateDer<'static>]>> {
        self.session.peer_certificates().map(Arc::from)
    }

    /// Whether the peer has sent anything that looked like TLS.
    pub(super) fn has_heard(&self) -> bool {
        self.has_heard
    }

    pub(super) fn receive(
        &mut self,
        socket: BorrowedFd<'_>,
        spaces: &mut [IoSliceMut<'_>],
    ) -> Result<Received> {
        let (mut len, mut is_all) = (0, false);
        for mut space in spaces.iter_mut().map(|space| &mut **space) {
            while !space.is_empty() {
                match (self.session.reader().read(space), &self.fault) {
                    (Ok(more @ 1..), _) => (len, space) = (len + more, &mut space[more..]),
                    (_, Some(fault)) if len == 0 => return Err(fault.clone()),
                    (_, Some(_)) => return Ok(Received { len, is_all: false }),
                    (Ok(_), None) => self.fault = Some(socket::hung_up()),
                    (Err(_), None) if is_all && self.staged.is_empty() => {
                        return Ok(Received { len, is_all });
                    }
                    (Err(_), None) => self.fault = self.decrypt(socket, &mut is_all).err(),
                }
            }
        }
        Ok(Received { len, is_all: false })
    }

    /// Shows rustls some more of the stream.
    fn decrypt(&mut self, socket: BorrowedFd<'_>, is_all: &mut bool) -> Result<()> {
        if self.staged.is_empty() {
            if self.stage.is_empty() {
                self.stage = vec![0; STAGE_LEN];
            }
            let received = socket::receive(socket, &mut [IoSliceMut::new(&mut self.stage)])?;
            (self.staged, *is_all) = (0..received.len, received.is_all);
        }
        let mut bytes = &self.stage[self.staged.clone()];
        let Some(first) = bytes.get(..1) else { return Ok(()) };
        if !self.has_heard && may_start_hello(first) {
            return Err(match self.session {
                Connection::Server(_) => Error::refused(Refusal::NeedsTls),
                Connection::Client(_) => Hello::decode(bytes)
                    .err()
                    .map_or_else(|| Error::refused(Refusal::NoTls), Error::handshake),
            });
        }
        let is_first = !std::mem::replace(&mut self.has_heard, true);
        // Signatures for a peer that has left would take the time of those that still wait.
        if is_first
            && first[0] == u8::from(rustls::ContentType::Handshake)
            && socket::has_ended(socket)
        {
            return Err(socket::hung_up());
        }
        self.staged.start += self.session.read_tls(&mut bytes).map_err(|error| {
            Error::fatal(ErrorKind::Protocol, format_args!("TLS failed: {error}"))
        })?;
        let processed = self.session.process_new_packets().map(drop);
        // Its answer, which after a failure is the alert. A failed write shows at the next read.
        let _ = self.flush(socket);
        processed.map_err(|error| explain(error, is_first))
    }

    /// Says how many bytes it has taken. Some may be [unsent](Self::has_unsent).
    pub(super) fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        mut slices: &mut [IoSlice<'_>],
    ) -> Result<usize> {
        let mut taken = 0;
        while self.flush(socket)? && !slices.is_empty() {
            let len = self.session.writer().write_vectored(slices).map_err(Error::peer_lost)?;
            IoSlice::advance_slices(&mut slices, len);
            taken += len;
            if len == 0 {
                break;
            }
        }
        Ok(taken)
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.session.wants_write()
    }

    /// Returns whether the socket has taken all.
    fn flush(&mut self, socket: BorrowedFd<'_>) -> Result<bool> {
        while self.session.wants_write() {
            if self.session.write_tls(&mut Writer(socket)).map_err(Error::from_source)? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Frees what only a busy connection needs.
    pub(super) fn shrink(&mut self) {
        if self.staged.is_empty() {
            (self.stage, self.staged) = (Vec::new(), 0..0);
        }
    }
}

struct Writer<'a>(BorrowedFd<'a>);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(socket::send(self.0, slices)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn lacking(call: &str, setting: &str) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format_args!("TLS is required, but is not set up to {call}; add `Config::{setting}`"),
    )
}

#[cold]
fn explain(error: rustls::Error, is_first: bool) -> Error {
    use rustls::Error::*;
    let (kind, text) = match &error {
        InvalidCertificate(
            rustls::CertificateError::UnknownIssuer | rustls::CertificateError::BadSignature,
        ) => (
            ErrorKind::PermissionDenied,
            "the peer's certificate is from an unknown authority; trust the one that signed it",
        ),
        InvalidCertificate(rustls::CertificateError::NotValidForNameContext { .. }) => (
            ErrorKind::PermissionDenied,
            "the peer's certificate is for another name; connect by that name, or set `Config::tls_server_name` to it",
        ),
        InvalidCertificate(_) => (
            ErrorKind::PermissionDenied,
            "the peer's certificate was rejected; check its names and dates, and that it is not an authority's own",
        ),
        NoCertificatesPresented | AlertReceived(Alert::CertificateRequired) => (
            ErrorKind::PermissionDenied,
            "the listener requires a certificate, and the client has none; give it one",
        ),
        AlertReceived(Alert::UnknownCA | Alert::DecryptError) => (
            ErrorKind::PermissionDenied,
            "the peer finds our certificate to be from an unknown authority; have it trust the one that signed ours",
        ),
        AlertReceived(Alert::CertificateExpired) => (
            ErrorKind::PermissionDenied,
            "the peer finds that our certificate has expired, or is not yet valid; renew it, or check both clocks",
        ),
        AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::AccessDenied,
        ) => (
            ErrorKind::PermissionDenied,
            "the peer has rejected our certificate; check that it has the name that the peer expects",
        ),
        InvalidMessage(_) if is_first => {
            return Error::handshake(verbstream_proto::HandshakeError::OtherProtocol);
        }
        PeerIncompatible(_)
        | AlertReceived(
            Alert::HandshakeFailure | Alert::ProtocolVersion | Alert::NoApplicationProtocol,
        )
        | NoApplicationProtocol => (
            ErrorKind::Incompatible,
            "the two ends have no settings in common; compare their versions and cipher suites",
        ),
        _ => (
            ErrorKind::Protocol,
            "the stream was damaged or altered; check the path, and connect again",
        ),
    };
    let ours = Error::fatal(kind, format_args!("TLS failed with \"{error}\": {text}"));
    ours.refusing(Refusal::NotAdmitted).caused_by(io::Error::new(io::ErrorKind::InvalidData, error))
}
