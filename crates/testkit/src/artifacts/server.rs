//! An HTTP server on loopback.

use std::net::TcpListener;
use std::thread;

use axum::Router;
use tokio::sync::oneshot;

/// Serves from a thread of its own until it is dropped, so that tests may block.
pub struct Server {
    pub url: String,
    _stop: oneshot::Sender<()>,
}

impl Server {
    pub fn start(router: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener.set_nonblocking(true).expect("a socket");
        let url = format!("http://{}", listener.local_addr().expect("a bound socket"));
        let (_stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        thread::spawn(move || {
            runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await });
            let _ = runtime.block_on(stopped);
        });
        Self { url, _stop }
    }
}
