//! Serves HTTP through one function, for the agent and the simulator.

use axum::body::Body;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;

pub async fn serve<F>(
    listener: TcpListener,
    handle: impl Fn(http::Request<Body>) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = http::Response<Body>> + Send + 'static,
{
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let _ = axum::serve(listener, axum::Router::new().fallback(handle)).await;
}

/// `None` if the body is over the limit or was cut short.
pub async fn buffered(request: http::Request<Body>) -> Option<super::http::Request> {
    let (head, body) = request.into_parts();
    Some(http::Request::from_parts(
        head,
        axum::body::to_bytes(body, super::http::LARGEST_BODY).await.ok()?,
    ))
}
