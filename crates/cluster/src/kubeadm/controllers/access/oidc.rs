//! Checks that the control plane can use the issuer of `oidc`.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use orbiter_engine::egress::CAS_FILE;
use orbiter_engine::shell::{Shell, ShellCommand, last_lines};
use orbiter_kube::Json;
use parking_lot::Mutex;
use serde_json::Value;

use crate::kubeadm::config::oidc::DISCOVERY;
use crate::kubeadm::observe::RoundContext;

const RECHECK_AFTER_SUCCESS: Duration = Duration::from_mins(10);
const RECHECK_AFTER_FAILURE: Duration = Duration::from_secs(20);

/// The API server is healthy with an issuer that it cannot use, and only logs the fault. So Orbiter asks for itself.
#[derive(Default)]
pub struct IssuerCheck {
    /// Until when the last result holds, and its fault.
    last: Mutex<Option<(Timestamp, Option<String>)>>,
}

impl IssuerCheck {
    pub async fn fault(&self, round: &RoundContext<'_>) -> Option<String> {
        let (issuer, now) = (&round.config.controllers.access.oidc.as_ref()?.issuer, round.env.now);
        // The issuer of a tree that is only being planned is not contacted.
        let control_planes = round.control_planes();
        let (host, _) = control_planes.iter().find(|(_, probe)| probe.cluster_settings().contains(issuer.as_str()))?;
        let shell = host.shell.clone();
        let last = self.last.lock().clone();
        if let Some((_, fault)) = last.filter(|(until, _)| now < *until) {
            return fault;
        }
        let fault = ask(&*shell, issuer).await.err().map(|error| format!("{error:#}"));
        let lasts = if fault.is_some() { RECHECK_AFTER_FAILURE } else { RECHECK_AFTER_SUCCESS };
        *self.last.lock() = Some((now + lasts, fault.clone()));
        fault
    }
}

async fn ask(shell: &dyn Shell, issuer: &str) -> anyhow::Result<()> {
    let url = format!("{}{DISCOVERY}", issuer.trim_end_matches('/'));
    let command = ShellCommand::new(include_str!("discovery.sh")).var("url", &url).var("cas", CAS_FILE);
    let output = shell.exec(command).await?;
    ensure!(output.status == 0, "the control plane cannot read {url}: {}", last_lines(&output.stderr));
    let document: Value = serde_json::from_slice(&output.stdout).ok().with_context(|| format!("{url} is not JSON"))?;
    let own_name: String = document["issuer"].text().chars().take(200).collect();
    ensure!(document["issuer"] == issuer, "the issuer calls itself {own_name:?}");
    Ok(())
}
