//! The daemon's HTTP side. It only reads the board and the cached clone; the most that a request can cause is a fetch.

mod access;
mod history;
mod metrics;
mod throttle;
mod webhook;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use access::Access;
use axum::extract::{ConnectInfo, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, Request, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use history::HistoryReader;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use jiff::Timestamp;
use serde_json::json;
use throttle::Throttle;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use webhook::Webhook;

use super::DaemonSettings;
use super::board::StatusBoard;
use super::fetch_requests::FetchRequests;
use crate::bastion::Bastion;

/// Keeps clients from using up the file descriptors that the connections to machines need.
const MOST_CONNECTIONS: usize = 256;
const LARGEST_HEAD: usize = 64 << 10;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(15);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn router(
    settings: &DaemonSettings,
    bastion: &Bastion,
    board: StatusBoard,
    fetch_now: Arc<FetchRequests>,
) -> Router {
    let access =
        Access { token: settings.status_token.clone(), is_loopback: settings.listen.ip().to_canonical().is_loopback() };
    let webhook = Webhook { secret: settings.webhook_secret.clone(), fetch_now };
    let throttle = from_fn_with_state(Throttle::default(), throttle::guard);
    Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page/page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page/page.js")))
        .route("/parts.js", asset("text/javascript; charset=utf-8", include_str!("page/parts.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("page/icon.svg")))
        .route("/page.json", get(page))
        .route("/history.json", get(history::serve).with_state(HistoryReader::new(bastion.clone(), board.clone())))
        .route("/status", get(status))
        .route_layer(from_fn_with_state(access.clone(), access::for_status))
        .route_layer(throttle.clone())
        .route("/metrics", get(metrics::serve).route_layer(from_fn_with_state(access, access::for_metrics)))
        .route("/healthz", get(health))
        .with_state(board)
        .route("/webhook", post(webhook::receive).route_layer(throttle).with_state(webhook))
        .layer(from_fn(limit_head))
        .layer(map_response(harden))
}

/// One request per connection, so that one deadline bounds slow headers, slow bodies and slow readers alike.
pub async fn serve(listener: TcpListener, router: Router) {
    // Oldest first, each with whether its request has arrived.
    let mut connections: VecDeque<(JoinHandle<()>, Arc<AtomicBool>)> = VecDeque::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|(task, _)| !task.is_finished());
        // Clients that sit idle must not keep `/healthz` waiting, so the oldest of them makes room.
        if connections.len() >= MOST_CONNECTIONS {
            let idle = connections.iter().position(|(_, has_request)| !has_request.load(Ordering::Relaxed));
            // The newer half has had no time to send a request, and so does not count as idle.
            let evicted = idle.filter(|index| *index < MOST_CONNECTIONS / 2).unwrap_or(0);
            if let Some((task, _)) = connections.remove(evicted) {
                task.abort();
                let _ = task.await;
            }
        }
        let (routes, has_request) = (TowerToHyperService::new(router.clone()), Arc::new(AtomicBool::new(false)));
        let arrived = has_request.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            arrived.store(true, Ordering::Relaxed);
            request.extensions_mut().insert(ConnectInfo(peer));
            routes.call(request)
        });
        let task = tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            http.keep_alive(false).max_buf_size(LARGEST_HEAD);
            let _ = timeout(CONNECTION_DEADLINE, http.serve_connection(TokioIo::new(stream), service)).await;
        });
        connections.push_back((task, has_request));
    }
}

/// hyper applies its own limit only to a head that is still incomplete after a read.
async fn limit_head(request: axum::extract::Request, next: Next) -> Response {
    let first_line = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + ": \r\n".len() + value.len());
    if first_line.len() + headers.sum::<usize>() + "\r\n".len() > LARGEST_HEAD {
        return (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the headers are over 64 KiB; send less\n")
            .into_response();
    }
    next.run(request).await
}

fn asset(content_type: &'static str, body: &'static str) -> MethodRouter<StatusBoard> {
    get(move || async move { ([(CONTENT_TYPE, content_type)], body) })
}

async fn harden(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn status(State(board): State<StatusBoard>) -> Response {
    let page = board.current();
    let mut object = json!(page.report);
    object["checkedAt"] = json!(page.checked_at);
    Json(object).into_response()
}

/// Includes the daemon's time, because the browser's clock may be wrong.
async fn page(State(board): State<StatusBoard>) -> Response {
    Json(json!({"now": Timestamp::now(), "view": &*board.current()})).into_response()
}

/// Reports the health of the daemon and not of the orb, because restarting the daemon repairs no broken host.
async fn health(State(board): State<StatusBoard>) -> (StatusCode, &'static str) {
    if board.lock().is_stalled() {
        (StatusCode::SERVICE_UNAVAILABLE, "the loop has stalled; restart the daemon\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::board::STALLED_AFTER;

    #[tokio::test(start_paused = true)]
    async fn is_healthy_only_while_the_loop_runs() {
        let board = StatusBoard::new(String::new());
        tokio::time::advance(STALLED_AFTER).await;
        assert_eq!(health(State(board.clone())).await.0, StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(board.current().report.state.as_str(), "failed");
        board.mark_alive();
        assert_eq!(health(State(board)).await.0, StatusCode::OK);
    }
}
