//! Finds what Google's CSI driver and cloud controller have made. Neither marks it with the name of a cluster.

use super::observe::last_segment;
use super::*;

pub async fn list(gce: &Gce, scope: &TagScope) -> CloudResult<Vec<String>> {
    let list = |collection: &'static str, names: &'static str| async move {
        gce.api.list(&gce.link(collection), Some(format!("name eq {names}")), None).await
    };
    let (disks, pools, rules) = futures::try_join!(
        list("aggregated/disks", "pvc-.*"),
        list("regions/REGION/targetPools", "a[0-9a-f]+"),
        list("global/firewalls", "k8s-.*"),
    )?;
    let is_near = |disk: &&Value| match (last_segment(&disk["zone"]), last_segment(&disk["region"])) {
        (Some(zone), _) => gce.region.zones.contains(&zone),
        (None, region) => region.as_ref() == Some(&gce.region.name),
    };
    let disks = disks.iter().filter(is_near).filter(|disk| names(&disk["users"]).is_empty());
    let pools = pools.iter().filter(|pool| names(&pool["instances"]).iter().all(|it| it.starts_with(&scope.prefix())));
    let rules = rules.iter().filter(|rule| names(&rule["targetTags"]).contains(&provider_tag(scope)));
    let disks = disks.filter_map(|disk| described("unattached disk", disk));
    let pools = pools.filter_map(|pool| described("load balancer", pool));
    Ok(disks.chain(pools).chain(rules.filter_map(|rule| described("firewall rule", rule))).collect())
}

fn names(links: &Value) -> Vec<String> {
    links.as_array().into_iter().flatten().filter_map(last_segment).collect()
}

/// `None` for a resource that is not for a claim or a Service.
fn described(noun: &str, resource: &Value) -> Option<String> {
    let notes: Value = serde_json::from_str(resource["description"].as_str()?).ok()?;
    let owner = cloud::made_for(|key| notes[key].as_str());
    let owner = owner.or_else(|| notes["storage.gke.io/created-by"].as_str().map(str::to_owned))?;
    Some(format!("the {noun} {} of {owner}", resource["name"].as_str()?))
}
