//! `/metrics`, made anew from the board for each scrape, so that what leaves the tree leaves the metrics.

use std::sync::atomic::AtomicU64;

use axum::extract::State as Extract;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use orbiter_engine::report::{BackupStatus, State, TrialState};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::daemon::board::{StatusBoard, StatusPage};

const STATES: [State; 5] = [State::Converged, State::Pending, State::Blocked, State::Degraded, State::Failed];

type Labels = Vec<(&'static str, String)>;

pub async fn serve(Extract(board): Extract<StatusBoard>) -> Response {
    let registry = registry(&board.current());
    let headers = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    encode(&registry).map(|text| (headers, text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
}

fn encode(registry: &Registry) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).map(|()| text)
}

fn registry(page: &StatusPage) -> Registry {
    let (counters, report) = (&page.counters, &page.report);
    let mut registry = Registry::with_prefix("orbiter");

    let orb = page.orb.as_ref().map(ToString::to_string).unwrap_or_default();
    let about = vec![("version", env!("CARGO_PKG_VERSION").into()), ("orb", orb), ("commit", report.commit.clone())];
    registry.register("info", "The version, the orb and the commit in force", family([(about, 1.0)]));
    registry.register("state", "1 for the state of the whole orb", family(one_of(Vec::new(), report.state)));
    let entries = report.entries.iter().flat_map(|line| one_of(vec![("node", line.path.to_string())], line.state));
    registry.register("node_state", "1 for the state of each node", family(entries));
    let machines_in = |states: &[&str]| {
        family(page.machines.iter().map(|machine| {
            let labels = vec![("machine", machine.name.to_string()), ("provider", machine.provider.to_string())];
            (labels, f64::from(u8::from(states.contains(&machine.state))))
        }))
    };
    registry.register("machine_up", "1 if the machine answers", machines_in(&["up", "busy", "paused", "degraded"]));
    let degraded = machines_in(&["degraded"]);
    registry.register("machine_degraded", "1 if something on the machine has stopped working", degraded);
    let failed_trials = family(report.entries.iter().map(|line| {
        let failed = report.trials.iter().filter(|trial| trial.path == line.path && trial.state == TrialState::Failed);
        (vec![("node", line.path.to_string())], failed.count() as f64)
    }));
    registry.register("trials_failed", "Changes that the tree asks for and that failed their trial", failed_trials);
    // This route has no token, so it gives the code and the subject of a cause and not its message.
    let causes = report.causes.iter().filter(|cause| cause.state >= State::Blocked).flat_map(|cause| {
        let about = [("subject", cause.fault.subject.clone()), ("code", cause.fault.code.clone())];
        let places = cause.affects.iter().map(|it| [("node", it.path.to_string()), ("target", it.target.clone())]);
        places.map(move |place| ([place, about.clone()].concat(), 1.0))
    });
    registry.register("root_cause", "1 for each cause behind a fault of a node or of its target", family(causes));
    let expiries = counters.expiries.iter().map(|(line, at)| {
        let place = [("node", line.path.to_string()), ("target", line.target.clone())];
        ([&place[..], &[("certificate", line.message.clone())]].concat(), seconds(Some(*at)))
    });
    registry.register("certificate_expiry_timestamp_seconds", "When each certificate expires", family(expiries));
    let backups = |value: fn(&BackupStatus) -> f64| {
        family(counters.backups.iter().map(|status| (vec![("node", status.path.to_string())], value(status))))
    };
    let last = backups(|status| seconds(status.last));
    registry.register("backup_last_timestamp_seconds", "When each cluster's newest backup was taken", last);
    let overdue = backups(|status| u8::from(status.is_overdue).into());
    registry.register("backup_overdue", "1 if there is no backup, or the next has been due for an hour", overdue);
    let on_bastion = backups(|status| u8::from(status.is_only_on_bastion).into());
    registry.register("backup_only_on_bastion", "1 if the backups would be lost with the bastion", on_bastion);

    let lag = counters.behind_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
    for (name, help, value) in [
        ("last_success_timestamp_seconds", "When a round last found the orb converged", seconds(counters.converged_at)),
        ("last_round_timestamp_seconds", "When a round last ended", seconds(page.checked_at)),
        ("stalled", "1 if the loop has not turned for five minutes", f64::from(u8::from(page.is_stalled()))),
        ("last_fetch_timestamp_seconds", "When a fetch last succeeded", seconds(page.fetched_at)),
        ("commit_lag_seconds", "For how long there has been a commit on which the orb has not converged", lag),
        ("steps_running", "Steps under way", page.running.len() as f64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    registry.register("round_duration_seconds", "The time to fetch, query and plan", counters.round_seconds.clone());
    registry.register("steps_done", "Steps that succeeded", counters.steps_done.clone());
    registry.register("steps_failed", "Steps that failed", counters.steps_failed.clone());
    registry.register("notifications_failed", "Notifications that were given up on", counters.undelivered.clone());
    registry
}

fn seconds(time: Option<Timestamp>) -> f64 {
    time.map_or(0.0, |time| time.as_second() as f64)
}

fn one_of(labels: Labels, actual: State) -> [(Labels, f64); 5] {
    let with = |state: State| [&labels[..], &[("state", state.as_str().to_owned())]].concat();
    STATES.map(|state| (with(state), f64::from(u8::from(state == actual))))
}

fn family(samples: impl IntoIterator<Item = (Labels, f64)>) -> Family<Labels, Gauge<f64, AtomicU64>> {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).set(value);
    }
    family
}

#[cfg(test)]
mod tests {
    use orbiter_engine::code::Code;
    use orbiter_engine::names::TreePath;
    use orbiter_engine::report::{EntryLine, MessageLine, Report, TrialLine};
    use orbiter_engine::run::RoundOutcome;

    use super::*;

    fn scrape_after(board: &StatusBoard, round: &RoundOutcome) -> String {
        board.show(round, None);
        encode(&registry(&board.lock())).unwrap()
    }

    fn round_with(path: TreePath, state: State) -> RoundOutcome {
        let entries = vec![EntryLine { path, kind: String::new(), state, summary: String::new() }];
        RoundOutcome { report: Report { state, entries, ..Report::default() }, ..RoundOutcome::default() }
    }

    #[test]
    fn a_certificate_stays_while_its_cluster_is_silent_and_goes_with_it() {
        let (board, path) = (StatusBoard::new(String::new()), TreePath::cluster(&"main".parse().unwrap()));
        let sample = r#"_seconds{node="clusters/main",target="cp1",certificate="the \"api\" one"} 1800000000"#;
        let is_listed_after = |round: &RoundOutcome| scrape_after(&board, round).contains(sample);
        let line = MessageLine::new(path.clone(), "cp1", "the \"api\" one");
        let expiries = vec![(line, Timestamp::from_second(1_800_000_000).unwrap())];
        assert!(is_listed_after(&RoundOutcome { expiries, ..RoundOutcome::default() }));
        assert!(is_listed_after(&round_with(path, State::Failed)));
        assert!(!is_listed_after(&RoundOutcome::default()));
    }

    #[test]
    fn the_state_of_backups_is_that_of_the_last_round() {
        let (board, path) = (StatusBoard::new(String::new()), TreePath::cluster(&"main".parse().unwrap()));
        let last = Timestamp::from_second(1_800_000_000).ok();
        let backups = vec![BackupStatus { path, last, is_overdue: true, is_only_on_bastion: false }];
        let text = scrape_after(&board, &RoundOutcome { backups, ..RoundOutcome::default() });
        for (name, value) in [("last_timestamp_seconds", 1_800_000_000), ("overdue", 1), ("only_on_bastion", 0)] {
            assert!(text.contains(&format!(r#"orbiter_backup_{name}{{node="clusters/main"}} {value}"#)), "{text}");
        }
        assert!(!scrape_after(&board, &RoundOutcome::default()).contains("clusters/main"));
    }

    #[test]
    fn a_round_shows_before_it_has_settled_with_its_failed_trials() {
        let (root, mut round) = (TreePath::root(), round_with(TreePath::root(), State::Degraded));
        let (change, machine, then, detail) = Default::default();
        let trial = TrialLine { path: root.clone(), change, state: TrialState::Failed, machine, then, detail };
        round.report.trials = vec![TrialLine { state: TrialState::Trying, ..trial.clone() }, trial];
        round.report.errors.push(MessageLine::error(root.clone(), "w1", Code::HostUnreachable, "timed out"));
        round.report.find_causes();
        let text = scrape_after(&StatusBoard::new(String::new()), &round);
        assert!(
            text.contains(r#"_root_cause{node="orb",target="w1",subject="w1",code="host-unreachable"} 1"#),
            "{text}"
        );
        assert!(text.contains(r#"orbiter_state{state="degraded"} 1"#), "{text}");
        assert!(text.contains(&format!(r#"orbiter_trials_failed{{node="{root}"}} 1"#)), "{text}");
    }
}
