//! One round's view of a cluster, and its plan in the engine's terms.

use std::sync::Arc;

use orbiter_engine::kind::{ClusterInput, ClusterPlan, ClusterView};
use orbiter_engine::model::{ApiAccess, Facts};
use orbiter_engine::plan::{Goal, Plan, Remark, Target};

use super::birth::Birth;
use super::config::API_PORT;
use super::corefile::fit_corefile;
use super::ensure::Steps;
use super::observe::Observer;
use super::observe::api::Reading;
use super::pki::{Keys, Validity};
use super::plan::decide;
use super::probe::Probe;
use super::render::Renderer;
use super::world::{Api, Published, World};
use super::{Shared, detach, other_firewalls, wishes};

pub struct View {
    pub shared: Arc<Shared>,
    /// Or why the API does not answer.
    pub answer: Result<(ApiAccess, Reading), String>,
    pub backups: super::backup::View,
    pub takeover: super::adopt::View,
}

impl ClusterView for View {
    /// Not before the add-ons are published: until then no pod could be served.
    fn api(&self) -> Option<ApiAccess> {
        let answer = self.answer.as_ref().ok().filter(|_| !self.backups.is_errand());
        answer.filter(|(_, reading)| reading.published.is_some()).map(|(access, _)| access.clone())
    }

    fn plan(&self, input: &ClusterInput<'_>) -> ClusterPlan {
        self.try_plan(input).unwrap_or_else(|error| {
            let mut planned = ClusterPlan::default();
            planned.plan.error(&self.shared.config.path, Target::whole(), error);
            planned
        })
    }
}

impl View {
    fn try_plan(&self, input: &ClusterInput<'_>) -> anyhow::Result<ClusterPlan> {
        let (config, env) = (&self.shared.config, input.env);
        let (keys, birth) = (Keys::stored(&env.memory, &config.path)?, Birth::recorded(&env.memory, &config.path)?);
        let seen = Observer { config, env, fleet: input.fleet, keys: keys.as_ref(), birth: birth.as_ref() };
        let world = self.world(&seen);
        if input.goal == Goal::Present && (config.detach || detach::has_begun(&world)) {
            return detach::plan(seen, self.answer.as_ref().ok(), &world);
        }
        let decisions = decide(config, &world, input.goal);

        let mut planned = ClusterPlan { standing: decisions.standing, ..ClusterPlan::default() };
        let (plan, answer) = (&mut planned.plan, self.answer.as_ref().ok());
        for (target, task) in decisions.tasks {
            match (Steps { seen, answer, target: &target }).step(task) {
                Ok(step) => plan.steps.push(step),
                Err(error) => plan.error(&config.path, target, error),
            }
        }
        decisions.waiting.into_iter().for_each(|(target, reason)| plan.wait(&config.path, target, &reason));
        decisions.notices.into_iter().for_each(|(target, text)| plan.notice(&config.path, target, text));
        if !decisions.summary.is_empty() {
            plan.summary(&config.path, decisions.summary);
        }
        self.add_expiries(&world, keys.as_ref(), plan);

        planned.needs.pools = decisions.pools;
        let undecided = world.machines.iter().filter(|it| wishes::are_unknown(it, config.egress.proxy_url().is_some()));
        planned.needs.undecided = undecided.map(|machine| machine.name.clone()).collect();
        for machine in world.machines.iter().filter(|machine| decisions.equipped.contains(&machine.name)) {
            let Some(host) = machine.host() else { continue };
            planned.needs.wishes.insert(machine.name.clone(), wishes::of(&seen, &world, machine, host));
            let probe = input.fleet.hosts.get(&machine.name).and_then(|host| Probe::of(host.facts()?));
            let api_port = world.fixed.as_ref().map_or(API_PORT, |fixed| fixed.api_port);
            for (probe, pool) in probe.iter().zip(config.pool(&machine.pool)) {
                let notices = other_firewalls::notices(probe, pool.role, api_port);
                notices.into_iter().for_each(|text| planned.plan.notice(&config.path, &machine.name, text));
            }
        }
        let is_in_takeover = input.goal == Goal::Present
            && !self.backups.is_errand()
            && self.takeover.amend(seen, answer, &world, &mut planned)?;
        if input.goal == Goal::Present && !is_in_takeover {
            self.backups.amend(seen, &world, &mut planned)?;
        }
        Ok(planned)
    }

    fn world(&self, seen: &Observer<'_>) -> World {
        let mut world = seen.world(self.answer.as_ref().map(|(_, reading)| reading.api.clone()).map_err(String::clone));
        super::adopt::make_allowances(seen, &mut world);
        let hosts: Vec<_> = world.machines.iter().filter_map(|machine| machine.host()).collect();
        let has_resolver = hosts.iter().any(|host| host.has_resolver);
        if let (Ok(api), Ok((_, reading)), Some(birth)) = (&mut world.api, &self.answer, seen.birth) {
            let config = seen.config;
            let published = reading.published.as_ref().map(|(version, settings)| Published {
                version: *version,
                settings_differ: *settings != Renderer::new(config, birth, *version, &Facts::default()).published(),
            });
            let rejected = config.artifacts.quirks().rejected_corefile_directives;
            let misfits = |corefile: &String| fit_corefile(corefile, rejected, has_resolver) != *corefile;
            let corefile_misfits =
                !hosts.is_empty() && !config.disables("dns") && reading.corefile.as_ref().is_some_and(misfits);
            *api = Api { published, corefile_misfits, ..std::mem::take(api) };
        }
        world
    }

    fn add_expiries(&self, world: &World, keys: Option<&Keys>, plan: &mut Plan) {
        let path = &self.shared.config.path;
        let authority = keys.and_then(|keys| Validity::of(keys.authority().as_bytes()));
        plan.expiries.extend(authority.map(|validity| (Remark::new(path, Target::whole(), "ca"), validity.until)));
        for (machine, install) in world.machines.iter().filter_map(|machine| Some((machine, machine.install()?))) {
            let own = install.certificates.iter().map(|(name, validity)| (name.as_str(), *validity));
            let all = own.chain(install.kubelet_certificate.map(|validity| ("kubelet", validity)));
            plan.expiries.extend(all.map(|(name, validity)| (Remark::new(path, &machine.name, name), validity.until)));
        }
    }
}
