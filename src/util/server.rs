//! Serves HTTP through one function, for the agent and the simulator.

use std::io;

use axum::body::Body;
use axum::serve::Listener;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::time::secs;

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// A port, with or without TLS. Handshakes run apart, so that a stranger who sends nothing holds nobody up.
struct Port {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    handshakes: JoinSet<Option<Box<dyn Connection>>>,
}

impl Listener for Port {
    type Io = Box<dyn Connection>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        loop {
            let connection = tokio::select! {
                (connection, _) = Listener::accept(&mut self.listener) => connection,
                Some(done) = self.handshakes.join_next() => match done {
                    Ok(Some(connection)) => return (connection, ()),
                    _ => continue,
                },
            };
            let _ = connection.set_nodelay(true);
            let Some(tls) = &self.tls else { return (Box::new(connection), ()) };
            let handshake = tokio::time::timeout(secs(15), tls.accept(connection));
            self.handshakes.spawn(async { Some(Box::new(handshake.await.ok()?.ok()?) as _) });
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

pub async fn serve<F>(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    handle: impl Fn(http::Request<Body>) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = http::Response<Body>> + Send + 'static,
{
    let port = Port { listener, tls, handshakes: JoinSet::new() };
    let _ = axum::serve(port, axum::Router::new().fallback(handle)).await;
}

/// `None` if the body is over the limit or was cut short.
pub async fn buffered(request: http::Request<Body>) -> Option<super::http::Request> {
    let (head, body) = request.into_parts();
    Some(http::Request::from_parts(
        head,
        axum::body::to_bytes(body, super::http::LARGEST_BODY).await.ok()?,
    ))
}
