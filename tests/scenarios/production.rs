//! What a cluster in production needs, on real machines. Each part has a file of its own.

mod apps;
mod credentials;
mod defaults;
mod migration;
mod people;

use orbiter_testkit::cluster::Cluster;
use serde_json::Value;

/// The tree of [`Cluster::tree`], with short trials.
fn tree(cluster: &Cluster, version: &str, control_planes: usize, workers: usize) -> Value {
    let mut tree = cluster.tree(version, control_planes, workers);
    crate::shorten_trials(&mut tree);
    tree
}

/// The bytes that etcd has for a Secret in the namespace `default`, as far as they are printable.
#[track_caller]
fn secret_in_etcd(cluster: &Cluster, machine: &str, name: &str) -> String {
    let script = format!(
        r#"cd /etc/kubernetes/pki/etcd; key=$(printf /registry/secrets/default/{name} | base64 -w0)
        curl -sf --cacert ca.crt --cert peer.crt --key peer.key -d "{{\"key\": \"$key\"}}" https://127.0.0.1:2379/v3/kv/range |
          sed 's/.*"value":"\([^"]*\)".*/\1/' | base64 -d | tr -cd '[:print:]'"#
    );
    cluster.machines.run(machine, &script)
}

#[track_caller]
fn read_secret(cluster: &Cluster, name: &str) -> String {
    cluster.kubectl(&format!("get secret {name} -o go-template={{{{.data.password|base64decode}}}}"))
}
