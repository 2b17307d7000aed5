//! Where an app's traffic goes now, and what it would take to send it elsewhere. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::route::overlay::{self, Misfit};
use super::route::{Rules, Split, Standing, Traffic, router, write};
use crate::object::marks::{STABLE, TRACK_LABEL};
use crate::object::{Key, marks};

pub struct Routing {
    /// The app's Service.
    pub app: Key,
    /// The name of the copy's Service.
    pub copy: String,
    pub rules: Rules,
    /// Those that the spec selects, and those that the attempt may have edited.
    pub routes: BTreeMap<Key, Value>,
    /// None if the spec names no route, and an error if there is none that it selects.
    pub selected: Option<Result<BTreeSet<Key>, String>>,
    /// The app's Service as it is.
    pub service: Option<Value>,
    /// The copy's track, if the Service itself is switched over.
    pub switches_to: Option<&'static str>,
}

#[derive(Debug, PartialEq)]
pub enum Edit {
    Route(Key, Option<Split>),
    /// The track that the app's Service selects.
    Service(&'static str),
}

impl Routing {
    fn split(&self, traffic: &Traffic) -> Split {
        Split { to: self.copy.clone(), rules: self.rules.clone(), traffic: traffic.clone() }
    }

    fn misfit(&self, key: &Key, traffic: &Traffic) -> Option<Misfit> {
        overlay::with_split(key, self.routes.get(key)?, &self.app, Some(&self.split(traffic))).err()
    }

    /// The selected routes that lead to the app.
    pub fn targets(&self) -> BTreeSet<Key> {
        let selected = self.selected.iter().flatten().flatten();
        selected.filter(|key| !matches!(self.misfit(key, &Traffic::NONE), Some(Misfit::NoRule(_)))).cloned().collect()
    }

    /// Why the routes cannot carry this traffic, worded "cause; next step".
    pub fn obstacle(&self, traffic: &Traffic) -> Option<String> {
        let selected = match self.selected.as_ref()? {
            Ok(selected) => selected,
            Err(cause) => return Some(cause.clone()),
        };
        let targets = self.targets();
        let mut needed = if targets.is_empty() { selected.iter() } else { targets.iter() };
        needed.find_map(|key| Some(format!("{key} {}", self.misfit(key, traffic)?)))
    }

    pub fn track(&self, traffic: &Traffic) -> &'static str {
        self.switches_to.filter(|_| traffic.weight == 100).unwrap_or(STABLE)
    }

    fn live_track(&self) -> Option<&str> {
        self.service.as_ref()?["spec"]["selector"][TRACK_LABEL].as_str()
    }

    fn differences(&self, traffic: &Traffic) -> Vec<Edit> {
        let targets = self.targets();
        let mut edits = Vec::new();
        for (key, live) in &self.routes {
            let split = (*traffic != Traffic::NONE && targets.contains(key)).then(|| self.split(traffic));
            let is_involved = split.is_some() || overlay::splits(live).contains_key(&self.app);
            let wanted = overlay::with_split(key, live, &self.app, split.as_ref()).ok().filter(|_| is_involved);
            if wanted.is_some_and(|wanted| write::patch(key, &wanted) != write::patch(key, live)) {
                edits.push(Edit::Route(key.clone(), split));
            }
        }
        let track = self.track(traffic);
        edits.extend(self.live_track().filter(|live| *live != track).map(|_| Edit::Service(track)));
        edits
    }

    fn is_paused(&self, edit: &Edit) -> bool {
        match edit {
            Edit::Route(key, _) => self.routes.get(key),
            Edit::Service(_) => self.service.as_ref(),
        }
        .is_some_and(marks::is_paused)
    }

    pub fn edits(&self, traffic: &Traffic) -> Vec<Edit> {
        self.differences(traffic).into_iter().filter(|edit| !self.is_paused(edit)).collect()
    }

    /// Why the objects do not say this traffic, if they do not.
    pub fn unwritten(&self, traffic: &Traffic) -> Option<String> {
        let edit = self.differences(traffic).into_iter().next()?;
        let key = if let Edit::Route(key, _) = &edit { key } else { &self.app };
        Some(match self.is_paused(&edit) {
            true => format!("{key} is paused by its orbiter/paused annotation"),
            false => format!("{key} is not at {traffic} yet"),
        })
    }

    /// Whether this traffic is written, and the controllers of `routes` have taken it.
    pub fn standing(&self, traffic: &Traffic, routes: &BTreeSet<Key>) -> Standing {
        let of_route = |key: &Key| {
            Some(match router(&key.kind)?.standing(self.routes.get(key)?) {
                Standing::InForce => Standing::InForce,
                Standing::Pending(cause) => Standing::Pending(format!("{key} {cause}")),
                Standing::Refused(cause) => Standing::Refused(format!("{key} {}", cause.trim_end())),
            })
        };
        let taken = || routes.iter().filter_map(of_route).max().unwrap_or(Standing::InForce);
        self.unwritten(traffic).map_or_else(taken, Standing::Pending)
    }

    /// As the objects say it.
    pub fn current(&self) -> Traffic {
        let on_route = self.routes.values().find_map(|route| overlay::splits(route).remove(&self.app));
        let on_service = self.live_track().filter(|track| *track != STABLE).map(|_| Traffic::ALL);
        on_service.or(on_route.map(|split| split.traffic)).unwrap_or_default()
    }
}
