//! The server's end of axum.

use std::io;

use axum::serve::{ListenerExt, TapIo};
use verbstream::{ByteStream, Listener, PeerInfo};

/// `listener`, for `axum::serve`. With `into_make_service_with_connect_info::<PeerInfo>()`, handlers
/// can extract `ConnectInfo<PeerInfo>`.
///
/// axum has no way to hear of a listener's errors, so they are logged. If the listener fails for
/// good, the server keeps its clients and gets no more. Take the
/// [`local_addr`](Listener::local_addr) first: axum's own cannot give it.
pub fn axum_listener(listener: Listener) -> TapIo<AxumListener, fn(&mut ByteStream)> {
    // Only for a `TapIo` does axum hand a foreign type to `ConnectInfo`.
    AxumListener(listener).tap_io(|_| ())
}

/// The listener inside [`axum_listener`].
#[derive(Debug)]
pub struct AxumListener(Listener);

impl axum::serve::Listener for AxumListener {
    type Io = ByteStream;
    type Addr = PeerInfo;

    async fn accept(&mut self) -> (ByteStream, PeerInfo) {
        loop {
            match self.0.accept().await {
                Ok(connection) => {
                    let peer = connection.peer_info();
                    return (connection.into_io(), peer);
                }
                Err(error) if error.is_fatal() => {
                    tracing::error!(%error, "the listener has failed");
                    return std::future::pending().await;
                }
                Err(error) => tracing::warn!(%error, "cannot accept a client"),
            }
        }
    }

    fn local_addr(&self) -> io::Result<PeerInfo> {
        let text = "a listener is no peer; call `verbstream::Listener::local_addr` before serving";
        Err(io::Error::new(io::ErrorKind::Unsupported, text))
    }
}
