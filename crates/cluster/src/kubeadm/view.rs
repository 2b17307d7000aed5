//! One round's view of a cluster, and its plan in the engine's terms.

use std::sync::Arc;

use orbiter_engine::kind::{ClusterInput, ClusterPlan, ClusterView};
use orbiter_engine::model::{ApiAccess, Facts, Needs};
use orbiter_engine::plan::{Goal, Plan, Remark, Target};

use super::birth::Birth;
use super::config::API_PORT;
use super::corefile::fit_corefile;
use super::ensure::Steps;
use super::mode::Mode;
use super::observe::Observer;
use super::observe::api::Reading;
use super::pki::{Keys, Validity};
use super::plan::{Decisions, decide};
use super::probe::Probe;
use super::render::Renderer;
use super::world::{Api, Published, World};
use super::{Shared, adopt, backup, detach, other_firewalls, wishes};

pub struct View {
    pub shared: Arc<Shared>,
    /// Or why the API does not answer.
    pub answer: Result<(ApiAccess, Reading), String>,
    pub backups: backup::View,
    pub takeover: adopt::View,
    /// See `World::missing_version`.
    pub missing_version: Option<String>,
}

impl ClusterView for View {
    /// Not before the add-ons are published: until then no pod could be served.
    fn api(&self) -> Option<ApiAccess> {
        let answer = self.answer.as_ref().ok().filter(|_| self.backups.command().is_none());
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
        let (world, answer) = (self.world(&seen), self.answer.as_ref().ok());
        let decide = || decide(config, &world, input.goal);
        match Mode::choose(self, &seen, &world, input.goal) {
            Mode::Converge(goal) => {
                let decisions = decide();
                let mut planned = self.needs_and_status(&seen, &world, &decisions);
                self.converge(&seen, &world, decisions, &mut planned.plan);
                if goal == Goal::Present {
                    self.takeover.add_notices(&seen, &world, &mut planned.plan);
                    self.backups.follow_schedule(seen, &world, &mut planned)?;
                }
                Ok(planned)
            }
            Mode::Adopt(takeover) => {
                let needs = self.needs_and_status(&seen, &world, &decide()).needs.unwrap_or_default();
                self.takeover.plan(seen, answer, &world, takeover, needs)
            }
            Mode::Command(command) => {
                backup::plan_command(command, seen, &world, self.needs_and_status(&seen, &world, &decide()))
            }
            Mode::StopSurvivors(survivors) => {
                backup::plan_stop(&survivors, seen, &world, self.needs_and_status(&seen, &world, &decide()))
            }
            Mode::Detach => detach::plan(seen, answer, &world),
        }
    }

    /// A plan with no steps, which keeps the cluster's machines and their packages.
    fn needs_and_status(&self, seen: &Observer<'_>, world: &World, decisions: &Decisions) -> ClusterPlan {
        let (config, mut plan) = (seen.config, Plan::default());
        if !decisions.summary.is_empty() {
            plan.summary(&config.path, &decisions.summary);
        }
        self.add_expiries(world, seen.keys, &mut plan);
        decisions.report_lacking(&config.path, &mut plan);

        let undecided = world.machines.iter().filter(|it| wishes::are_unknown(it, config.egress.proxy_url().is_some()));
        let undecided = undecided.map(|machine| machine.name.clone()).collect();
        let mut needs = Needs { pools: decisions.pools.clone(), undecided, ..Needs::default() };
        for machine in world.machines.iter().filter(|machine| decisions.equipped.contains(&machine.name)) {
            let facts = seen.fleet.hosts.get(&machine.name).and_then(|host| host.facts());
            let Some((host, facts)) = machine.host().zip(facts) else { continue };
            let mut wishes = wishes::of(seen, world, machine, host);
            adopt::spare_runtime(facts, &mut wishes);
            needs.wishes.insert(machine.name.clone(), wishes);
        }
        ClusterPlan { plan, needs: Some(needs), status: decisions.status.clone(), identity: None }
    }

    fn converge(&self, seen: &Observer<'_>, world: &World, decisions: Decisions, plan: &mut Plan) {
        let config = seen.config;
        decisions.report(&config.path, plan);
        for (target, task) in decisions.tasks {
            match (Steps { seen: *seen, answer: self.answer.as_ref().ok(), target: &target }).step(task, &world.changes)
            {
                Ok(step) => plan.steps.push(step),
                Err(error) => plan.error(&config.path, target, error),
            }
        }
        let api_port = world.fixed.as_ref().map_or(API_PORT, |fixed| fixed.api_port);
        for machine in world.machines.iter().filter(|machine| decisions.equipped.contains(&machine.name)) {
            let probe = seen.fleet.hosts.get(&machine.name).and_then(|host| Probe::of(host.facts()?));
            for (probe, pool) in probe.iter().zip(config.pool(&machine.pool)) {
                let notices = other_firewalls::notices(probe, pool.role, api_port);
                notices.into_iter().for_each(|text| plan.notice(&config.path, &machine.name, text));
            }
        }
    }

    pub fn world(&self, seen: &Observer<'_>) -> World {
        let mut world = seen.world(self.answer.as_ref().map(|(_, reading)| reading.api.clone()).map_err(String::clone));
        world.missing_version.clone_from(&self.missing_version);
        adopt::make_allowances(seen, &mut world);
        let hosts: Vec<_> = world.machines.iter().filter_map(|machine| machine.host()).collect();
        let has_resolver = hosts.iter().any(|host| host.has_resolver);
        if let (Ok(api), Ok((_, reading)), Some(birth)) = (&mut world.api, &self.answer, seen.birth) {
            let (config, facts) = (seen.config, Facts::default());
            let in_force = world.changes.rolled_back(config, &world.changes.failed());
            let published = reading.published.as_ref().map(|(version, settings)| Published {
                version: *version,
                settings_differ: *settings != Renderer::new(&in_force, birth, *version, &facts).published(),
                kube_proxy_differs: Renderer::new(config, birth, *version, &facts).kube_proxy_differs(settings),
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
