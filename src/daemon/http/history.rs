//! Serves `orbiter history` to the status page, from the cached clone.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use orbiter_engine::secret::scrub;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::bastion::Bastion;
use crate::daemon::board::StatusBoard;
use crate::history::{self, History};

#[derive(Clone)]
pub struct HistoryReader {
    /// One history is read at a time, so that requests cannot take the processors from the daemon's loop.
    bastion: Arc<Mutex<Bastion>>,
    board: StatusBoard,
}

impl HistoryReader {
    pub fn new(bastion: Bastion, board: StatusBoard) -> Self {
        Self { bastion: Arc::new(Mutex::new(bastion)), board }
    }
}

#[derive(Deserialize)]
pub struct Parameters {
    /// A tree entry or a machine.
    of: Option<String>,
}

pub async fn serve(
    State(reader): State<HistoryReader>,
    Query(Parameters { of }): Query<Parameters>,
) -> Result<Json<History>, (StatusCode, String)> {
    let bastion = reader.bastion.lock_owned().await;
    let (state_tip, head) = {
        let page = reader.board.lock();
        (page.state_commit.clone(), page.head().unwrap_or_default())
    };
    // The task keeps the lock to the end of the read, even if the request is dropped.
    let read =
        tokio::spawn(async move { history::read(&bastion, state_tip, head, history::Query::of(of.as_deref())).await });
    let history = read.await.unwrap_or_else(|crash| Err(crash.into()));
    history.map(Json).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, scrub(&format!("{error:#}\n"))))
}
