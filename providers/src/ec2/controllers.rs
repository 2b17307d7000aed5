//! The tags by which AWS's cloud controller and CSI driver find a cluster's resources, and by which theirs are found.

use futures::future::try_join_all;

use super::observe::{TAGGED_PER_CALL, tags_of, text};
use super::*;

const CLUSTER_TAG: &str = "kubernetes.io/cluster/";

/// The cloud controller refuses a resource with two such tags, so one that is there already is used.
fn cluster_tag(scope: &TagScope, present: &Tags) -> String {
    let own = || format!("{CLUSTER_TAG}{}-{}", scope.owner.name, scope.provider);
    present.keys().find(|key| key.starts_with(CLUSTER_TAG)).cloned().unwrap_or_else(own)
}

/// `key` is `None` for a machine.
pub fn tags(scope: &TagScope, key: Option<&ResourceKey>, present: &Tags) -> Tags {
    let role = match key {
        None => None,
        Some(key) if *key.kind == GROUP && key.name.starts_with("pool-") => None,
        Some(key) if *key.kind == SUBNET && key.name.starts_with("private-") => Some("kubernetes.io/role/internal-elb"),
        Some(key) if *key.kind == SUBNET => Some("kubernetes.io/role/elb"),
        Some(_) => return Tags::new(),
    };
    let all = [(cluster_tag(scope, present), "owned")].into_iter().chain(role.map(|role| (role.to_owned(), "1")));
    all.filter(|(key, _)| !present.contains_key(key)).map(|(key, value)| (key, value.to_owned())).collect()
}

pub async fn leftovers(api: &Ec2Api, scope: &TagScope, user_tags: &Tags) -> CloudResult<Vec<String>> {
    let tag = &cluster_tag(scope, user_tags);
    let is_left = &|tags: &Tags| tags.contains_key(tag) && !tags.contains_key(scope.filter().0);
    let lists = [
        ("volume", "DescribeVolumes", "volumeSet", "volumeId"),
        ("snapshot", "DescribeSnapshots", "snapshotSet", "snapshotId"),
        ("security group", "DescribeSecurityGroups", "securityGroupInfo", "groupId"),
    ];
    let found = try_join_all(lists.map(|(noun, action, field, id)| async move {
        let filter = json!({"Filter": [{"Name": "tag-key", "Value": [tag]}]});
        let mut names = Vec::new();
        for item in api.list(AwsService::Ec2, action, filter, field).await? {
            let tags = tags_of(&item["tagSet"]);
            if is_left(&tags) && item["status"] != "deleting" {
                names.push(described(noun, text(&item, id)?, &tags));
            }
        }
        CloudResult::Ok(names)
    }));
    let mut names = found.await?.concat();
    let balancers = [
        (AwsService::Balancing, "LoadBalancers", "LoadBalancerArn", "ResourceArns", "ResourceArn"),
        (
            AwsService::ClassicBalancing,
            "LoadBalancerDescriptions",
            "LoadBalancerName",
            "LoadBalancerNames",
            "LoadBalancerName",
        ),
    ];
    for (service, field, id, parameter, id_in_reply) in balancers {
        for batch in api.list(service, "DescribeLoadBalancers", json!({}), field).await?.chunks(TAGGED_PER_CALL) {
            let ids: Vec<_> = batch.iter().map(|balancer| &balancer[id]).collect();
            let reply = api.call(service, "DescribeTags", &json!({parameter: ids})).await?;
            for item in items(&reply["TagDescriptions"]) {
                let tags = tags_of(&item["Tags"]);
                if is_left(&tags) {
                    names.push(described("load balancer", text(item, id_in_reply)?, &tags));
                }
            }
        }
    }
    Ok(names)
}

fn described(noun: &str, id: &str, tags: &Tags) -> String {
    let owner = cloud::made_for(|key| tags.get(key).map(String::as_str));
    format!("the {noun} {id}{}", owner.map(|owner| format!(" of {owner}")).unwrap_or_default())
}
