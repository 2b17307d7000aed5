//! What a deletion takes with it needs consent, and nothing else waits for that.

use super::*;

const RETENTION: &str = "persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}";

/// `manifest` with an owner, which is a ConfigMap of the namespace.
fn owned_by(site: &Site, owner: &str, manifest: &str) -> String {
    let uid = site.uid(&format!("configmap/{owner}"));
    let reference = format!("ownerReferences: [{{apiVersion: v1, kind: ConfigMap, name: {owner}, uid: {uid}}}]");
    manifest.replacen("metadata: {", &format!("metadata: {{{reference}, "), 1)
}

fn database(replicas: u8) -> String {
    let template =
        "{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}";
    let spec = format!("replicas: {replicas}, {RETENTION}, volumeClaimTemplates: [{template}]");
    deployment("db", &spec, "").replace("kind: Deployment", "kind: StatefulSet")
}

#[test]
fn a_claim_that_would_go_with_its_owners_owner_needs_its_entry() {
    let site = Site::new();
    site.file("base/all.yml", &["db", "other", "kept"].map(|name| config_map(name, "")).concat());
    site.workloads(&[&folder("base")]);
    site.converge();
    site.apply(&owned_by(&site, "db", &config_map("between", "")));
    site.apply(&owned_by(&site, "between", &claim("db-1")));

    site.file("base/all.yml", &config_map("kept", ""));
    site.commit("Drop two objects");
    site.takeoff().exits(3).says(&site.fill("workloads/base: discard: [PersistentVolumeClaim NS/db-1]"));
    site.uid("configmap/db");
    assert!(site.get("configmap/other").is_null());
    site.workloads(&[&folder("base").replacen("{kind", "{discard: [PersistentVolumeClaim NS/db-1], kind", 1)]);
    assert_eq!(site.converge()[0], "delete ConfigMap NS/db");
    site.stays_converged();
}

#[test]
fn destroy_does_not_cover_what_others_put_into_a_namespace_or_made_of_a_kind() {
    let site = Site::without_namespace();
    site.file("kinds/all.yml", WIDGETS);
    let workloads = |destroy: bool| {
        ["NS: {kind: Workspace}".to_owned(), folder("kinds")]
            .map(|it| it.replacen("{kind", &format!("{{destroy: {destroy}, kind"), 1))
    };
    site.workloads(&workloads(false).each_ref().map(String::as_str));
    site.converge();
    site.apply(&[claim("theirs"), config_map("notes", ""), WIDGET.to_owned()].concat());

    let destroyed = workloads(true);
    site.workloads(&destroyed.each_ref().map(String::as_str));
    let entries = "ConfigMap NS/notes, PersistentVolumeClaim NS/theirs, Widget NS/one";
    site.takeoff()
        .exits(3)
        .says(&site.fill(&format!("discard: [{entries}]")))
        .says(&site.fill("discard: [Widget NS/one]"));
    for kept in ["namespace/NS", "pvc/theirs", "widgets.NS.example.org/one"] {
        site.uid(kept);
    }
    site.workloads_discarding(entries, &destroyed.each_ref().map(String::as_str));
    site.plan().exits(0).says(&site.fill("delete Namespace NS")).says("delete CustomResourceDefinition");
    assert!(!site.plan().output().contains("discard"));
}

#[test]
fn a_retention_policy_needs_consent_to_shrink_or_delete_and_the_offline_plan_says_the_same() {
    let site = Site::new();
    site.file("base/db.yml", &database(2));
    site.file("base/kept.yml", &config_map("kept", ""));
    site.workloads(&[&folder("base")]);
    site.converge();
    site.apply(&[claim("data-db-0"), claim("data-db-1")].concat());
    let base = site.git(&["rev-parse", "HEAD"]);
    for (manifest, lost) in [
        (database(1), "PersistentVolumeClaim NS/data-db-1"),
        (config_map("instead", ""), "PersistentVolumeClaim NS/data-db-0, PersistentVolumeClaim NS/data-db-1"),
    ] {
        site.file("base/db.yml", &manifest);
        site.commit("Lose a claim");
        let line = site.fill(&format!("add to clusters/main/workloads/base: discard: [{lost}]"));
        site.takeoff().exits(3).says(&line);
        let offline = site.run(&["plan", "--offline", "--json", "--base", &base]).says(&line);
        assert_eq!(offline.json()["state"], "blocked");
        assert_eq!(site.get("statefulset/db")["spec"]["replicas"], 2);
    }
}

#[test]
fn of_a_releases_secrets_only_the_random_one_needs_consent() {
    let site = Site::new();
    helm::write_chart(&site, "1.0.0");
    site.file(
        "chart/templates/plain.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: plain}, stringData: {a: b}}",
    );
    site.workloads(&["shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}"]);
    site.converge();
    let base = site.git(&["rev-parse", "HEAD"]);
    let both_say = |line: &str| {
        site.takeoff().exits(3).says(&site.fill(line));
        site.run(&["plan", "--offline", "--json", "--base", &base]).says(&site.fill(line));
    };
    site.workloads(&["store: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}"]);
    both_say("set `releaseName: shop` to keep it");
    site.workloads(&[]);
    both_say("add to clusters/main: discard: [Secret NS/random]");
    site.uid("secret/random");
}
