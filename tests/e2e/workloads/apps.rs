//! `App` workloads: readiness, quotas and `orbiter render`.

use super::*;

#[test]
fn a_takeoff_ends_when_the_app_is_ready_and_prints_its_address() {
    let orb = Orb::without_namespace();
    orb.apply("{apiVersion: v1, kind: Node, metadata: {name: NS}}");
    let status = r#"{"status":{"conditions":[{"type":"Ready","status":"True"}],"addresses":[{"type":"InternalIP","address":"127.0.0.9"}]}}"#;
    orb.by_hand(&format!("kubectl patch node/NS --subresource=status -p {status}"));
    orb.workloads(&[
        "NS: {kind: Workspace, spec: {quota: {cpu: 2, memory: 4Gi}, defaultRequests: {cpu: 100m, memory: 64Mi}}}",
        "shop: {kind: App, spec: {namespace: NS, replicas: 2, runtime: {image: 'shop:1', port: 3000}, service: {type: NodePort}}}",
        "llm: {kind: App, spec: {namespace: NS, template: litellm}}",
    ]);
    let output = orb.converge_with_pods();
    let port = &orb.get("service/shop")["spec"]["ports"][0]["nodePort"];
    assert!(output.contains(&format!("serves http://127.0.0.9:{port}")), "{output}");
    orb.wait_for("resourcequota/workspace", |quota| quota["status"]["used"]["requests.cpu"] == "700m");
    orb.stays_converged();
}

#[test]
fn render_explains_the_layers_and_prints_what_the_server_accepts() {
    let orb = Orb::new();
    orb.workloads(&["shop: {kind: App, spec: {namespace: NS, template: web, runtime: {image: 'shop:1.4'}}}"]);
    let catalogue = "spec:
  runtimes: {node: {image: 'node:22', port: 3000, env: [{name: MODE, value: no}, {name: AT, value: 12:30}]}}
  templates: {web: {runtime: {name: node}, resources: {requests: {cpu: 100m}}}}\n";
    orb.write("orb.yml", orb.read("orb.yml") + catalogue);
    let text = orb.run(&["render", "clusters/main/workloads/shop", "--explain"]).exits(0).stdout;
    let rows: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in [
        "# runtime.image app orb.yml:5 \"shop:1.4\"",
        "# runtime.env.MODE runtime node orb.yml:7 \"no\"",
        "# resources.requests.cpu template web orb.yml:8 \"100m\"",
    ] {
        assert!(rows.contains(&row.to_owned()), "{text}");
    }
    orb.apply(&text);
    assert_eq!(orb.get("deployment/shop")["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"], "no");
    orb.run(&["render", "shopp"]).exits(2).says("did you mean `shop`?");
}

#[test]
fn old_pods_keep_their_secret_and_config_map_until_the_new_ones_are_ready() {
    let orb = Orb::new();
    let commit = |pin: &str, settings: &str| {
        orb.file("base/all.yml", &config_map(settings, ""));
        let from = format!("[{{secretRef: {{name: login}}}}, {{configMapRef: {{name: {settings}}}}}]");
        let spec = format!("replicas: 4, secrets: {{login: {{PIN: {pin}}}}}, runtime: {{image: a, envFrom: {from}}}");
        orb.workloads(&[&folder("base"), &format!("shop: {{kind: App, spec: {{namespace: NS, {spec}}}}}")]);
    };
    let running = || orb.by_hand("kubectl get pods --field-selector=status.phase=Running --output=name").stdout;
    commit("a", "old");
    orb.converge_with_pods();
    let old_pods = running();

    commit("b", "new");
    orb.stop_takeoff_at("ConfigMap NS/old stays until Deployment NS/shop is ready");
    assert_eq!((orb.secret_values("PIN"), running()), (vec!["YQ==".into(), "Yg==".into()], old_pods.clone()));

    commit("a", "old");
    orb.converge();
    assert_eq!((orb.secret_values("PIN"), running()), (vec!["YQ==".into()], old_pods));

    commit("b", "new");
    orb.converge_with_pods();
    assert_eq!(orb.secret_values("PIN"), ["Yg==", "Yg=="]);
    assert!(orb.get("configmap/old").is_null());
    orb.stays_converged();
}
