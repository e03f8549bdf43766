use crate::{Addr, Config, Connection, Result, addr::Endpoint, listener::Acceptor};
pub(crate) const MAX_SEND_MEMORY: usize = 0;
pub(crate) async fn connect(_: &Config, e: &Endpoint) -> Result<Connection> {
    e.resolve().await?;
    Err(crate::Error::new(crate::ErrorKind::Unsupported, "rdma:// is not built yet"))
}
pub(crate) async fn listen(_: &Endpoint) -> Result<(Box<dyn Acceptor>, Addr)> {
    Err(crate::Error::new(crate::ErrorKind::Unsupported, "rdma:// is not built yet"))
}
