//! Canary and blue-green rollouts. The tests stand in for the kubelet, and for Gloo, which accepts each RouteTable.

use std::process::Command;

use orbiter_testkit::ports::free_ports;
use orbiter_testkit::project::finish;
use serde_json::json;

use super::*;

/// Stands in for Gloo's own definition, which is not public.
const ROUTE_TABLES: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: routetables.networking.gloo.solo.io}
spec:
  group: networking.gloo.solo.io
  scope: Namespaced
  names: {kind: RouteTable, plural: routetables}
  versions:
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";
const HEADER: &str = "{header: {name: testers, match: {x-canary: {exact: '1'}}}}";

fn with_route_tables() -> Orb {
    let orb = Orb::new();
    orb.define("routetables.networking.gloo.solo.io", ROUTE_TABLES);
    orb
}

/// A RouteTable with a route for each of `apps`, below `prefix`.
fn table(metadata: &str, prefix: &str, apps: &[&str]) -> String {
    let route = |app: &&str| {
        let action = format!("{{pathRewrite: /, destinations: [{{ref: {{name: {app}}}, port: {{number: 80}}}}]}}");
        format!("{{name: {app}, matchers: [{{uri: {{prefix: {prefix}/{app}}}}}], forwardTo: {action}}}")
    };
    let routes = apps.iter().map(route).collect::<Vec<_>>().join(", ");
    format!(
        "---\n{{apiVersion: networking.gloo.solo.io/v2, kind: RouteTable, metadata: {{{metadata}}}, spec: {{http: [{routes}]}}}}\n"
    )
}

fn app(name: &str, image: &str, rollout: &str) -> String {
    let rollout =
        if rollout.is_empty() { String::new() } else { format!(", rollout: {{scaleDownDelay: 0s, {rollout}}}") };
    let pods = format!("replicas: 2, runtime: {{image: {image}, port: 80}}, resources: {{requests: {{cpu: 100m}}}}");
    format!("{name}: {{kind: App, spec: {{namespace: NS, {pods}{rollout}}}}}")
}

impl Orb {
    fn accept_tables(&self) {
        let tables = self.fill("/apis/networking.gloo.solo.io/v2/namespaces/NS/routetables");
        for table in self.cluster.read(&tables)["items"].as_array().into_iter().flatten() {
            let status = json!({"common": {"State": {"observedGeneration": table["metadata"]["generation"], "approval": "ACCEPTED"}}});
            if table["status"] != status {
                let name = table["metadata"]["name"].as_str().expect("a name");
                self.cluster.set_status(&format!("{tables}/{name}"), &status).exits(0);
            }
        }
    }

    /// Commits the workloads and takes off.
    fn roll(&self, workloads: &[&str]) -> Run {
        self.workloads(workloads);
        self.run_with_pods(&["takeoff", "--timeout", "2m"], || self.accept_tables())
    }

    /// Each route as `NAME PREFIX DESTINATION=WEIGHT...`.
    fn routes(&self, table: &str) -> Vec<String> {
        let line = |route: &Value| {
            let destinations = route["forwardTo"]["destinations"].as_array().expect("a list").iter();
            let destinations: String =
                destinations.map(|it| format!(" {}={}", it["ref"]["name"], it["weight"])).collect();
            format!("{} {}{destinations}", route["name"], route["matchers"][0]["uri"]["prefix"])
                .replace("=null", "")
                .replace('"', "")
        };
        self.get(&format!("routetable/{table}"))["spec"]["http"].as_array().expect("a list").iter().map(line).collect()
    }

    /// Each Deployment as `NAME=IMAGE`.
    fn deployments(&self) -> Vec<String> {
        let line = |it: &Value| {
            format!("{}={}", it["metadata"]["name"], it["spec"]["template"]["spec"]["containers"][0]["image"])
        };
        self.get("deployments")["items"].as_array().into_iter().flatten().map(|it| line(it).replace('"', "")).collect()
    }
}

#[test]
fn a_route_table_from_git_keeps_its_live_weights_and_ends_as_it_was_written() {
    let orb = with_route_tables();
    orb.file("routes/web.yml", &table("name: web", "", &["shop"]));
    let rollout =
        format!("route: {{kind: RouteTable, name: web}}, canary: [{HEADER}, {{weight: 25}}, {{pause: manual}}]");
    let routes = folder("routes");
    orb.roll(&[&routes, &app("shop", "v1", &rollout)]).exits(0);
    assert_eq!(orb.get("routetable/web")["metadata"]["generation"], 1);

    orb.roll(&[&routes, &app("shop", "v2", &rollout)]).exits(3);
    assert_eq!(orb.routes("web"), ["shop-canary-testers-1 /shop shop-canary", "shop /shop shop=75 shop-canary=25"]);
    assert_eq!(orb.deployments(), ["shop=v1", "shop-canary=v2"]);
    let (progress, reason) = ("at step 3 of 3, stable 75%, new 25% and testers", "it is paused; to go on, commit");
    orb.run(&["status"]).says(progress).says(reason);
    let plan = orb.plan().says(progress).says(reason).stdout;
    let before = orb.requests().len();
    assert_eq!(orb.takeoff().exits(3).steps(), [""; 0]);
    assert!(orb.requests()[before..].iter().all(|it| is_read(it)));

    let address = format!("127.0.0.1:{}", free_ports::<1>()[0]);
    let daemon = orb.start(&mut orb.command(&["daemon", "--listen", &address]));
    let page =
        || finish(Command::new("curl").args(["-s", "--noproxy", "*", &format!("http://{address}/status")]), b"").stdout;
    assert!(holds_within(TIMEOUT, || page().contains(progress) && page().contains(reason)), "{}", daemon.log());
    drop(daemon);

    let generation = orb.get("routetable/web")["metadata"]["generation"].as_u64().unwrap();
    orb.file("routes/web.yml", &table("name: web", "/new", &["shop"]));
    orb.roll(&[&routes, &app("shop", "v2", &rollout)]).exits(3).says("update RouteTable");
    let moved = ["shop-canary-testers-1 /new/shop shop-canary", "shop /new/shop shop=75 shop-canary=25"];
    assert_eq!(orb.routes("web"), moved);
    assert_eq!(orb.get("routetable/web")["metadata"]["generation"], generation + 1, "the weights never went");

    let approval = plan.split('`').find(|it| it.starts_with("approve: ")).unwrap();
    orb.roll(&[&routes, &app("shop", "v2", &format!("{rollout}, {approval}"))]).exits(0).never_says("repair");
    assert_eq!((orb.routes("web"), orb.deployments()), (vec!["shop /new/shop shop".into()], vec!["shop=v2".into()]));
    assert!(orb.get("routetable/web")["metadata"]["annotations"]["orbiter/traffic"].is_null());
    assert!(orb.get("service/shop-canary").is_null());
    orb.stays_converged();
}

#[test]
fn apps_share_the_tables_that_they_select_and_each_leaves_them_clean() {
    let orb = with_route_tables();
    let apps = ["cart", "pay", "shop"];
    orb.apply(&table("name: a, labels: {edge: public}", "", &apps));
    orb.apply(&table("name: b, labels: {edge: public}", "", &["other"]));
    orb.apply(&table("name: c, labels: {edge: inner}", "", &apps));
    let written = orb.get("routetable/a")["spec"].clone();
    let rollout = "route: {kind: RouteTable, labels: {edge: public}}, canary: [{weight: 10}, {pause: manual}]";
    let all = |image| apps.map(|name| app(name, image, rollout));
    orb.roll(&all("v1").each_ref().map(String::as_str)).exits(0);
    orb.roll(&all("v2").each_ref().map(String::as_str)).exits(3);
    assert_eq!(orb.routes("a"), apps.map(|it| format!("{it} /{it} {it}=90 {it}-canary=10")));
    assert_eq!(["b", "c"].map(|it| orb.get(&format!("routetable/{it}"))["metadata"]["generation"].clone()), [1, 1]);

    // One loses its rollout, one is destroyed, and one leaves the tree.
    orb.roll(&[&app("cart", "v2", ""), &app("pay", "v2", rollout).replace("kind: App", "kind: App, destroy: true")])
        .exits(0);
    assert_eq!((orb.get("routetable/a")["spec"].clone(), orb.deployments()), (written, vec!["cart=v2".into()]));
    orb.stays_converged();
}

#[test]
fn a_rollout_starts_only_with_its_route_and_room_for_its_peak_and_a_failed_check_ends_it() {
    let orb = with_route_tables();
    let quota = |cpu: &str| format!("NS: {{kind: Workspace, spec: {{quota: {{cpu: {cpu}}}}}}}");
    orb.roll(&[&quota("450m"), &app("shop", "v1", "")]).exits(0);
    // The check fails, because Orbiter does not trust the certificate of this API server.
    let check = format!("{{check: {{http: {{url: 'https://127.0.0.1:{}/api'}}}}}}", orb.cluster.port);
    let shop = app("shop", "v2", &format!("route: {{kind: RouteTable, name: web}}, canary: [{{weight: 10}}, {check}]"));
    orb.roll(&[&quota("450m"), &shop]).exits(3).says(&orb.fill("there is no RouteTable NS/web; add it"));

    orb.apply(&table("name: web", "", &["shop"]));
    orb.roll(&[&quota("450m"), &shop]).exits(3).says("does not fit the quota").says("shop 500m");
    assert_eq!(orb.deployments(), ["shop=v1"]);

    let pods = orb.get("deployment/shop")["spec"]["template"].clone();
    let failed = orb.roll(&[&quota("500m"), &shop]).exits(3).says("stable 90%, new 10%");
    failed.says("has failed: at step 2 of 2, cannot ask");
    assert_eq!((orb.routes("web"), orb.deployments()), (vec!["shop /shop shop".into()], vec!["shop=v1".into()]));
    assert_eq!(orb.get("deployment/shop")["spec"]["template"], pods);
    assert_eq!(orb.takeoff().exits(3).steps(), [""; 0]);
}

#[test]
fn a_switch_is_no_drift_of_a_chart_and_goes_back_while_the_app_is_held_up() {
    let orb = with_route_tables();
    orb.file("chart/Chart.yaml", "{apiVersion: v2, name: edge, version: 1.0.0}");
    orb.file("chart/templates/web.yaml", &table("name: web", "", &["shop"]));
    let chart = "edge: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}";
    let shop =
        |image| app("shop", image, "route: {kind: RouteTable, name: web}, blueGreen: {after: [{pause: manual}]}");
    let track = || orb.get("service/shop")["spec"]["selector"]["orbiter/track"].clone();
    orb.roll(&[chart, &shop("v1")]).exits(0);
    orb.roll(&[chart, &shop("v2")]).exits(3).never_says("the release");
    assert_eq!((orb.routes("web"), track()), (vec!["shop /shop shop=0 shop-preview=100".into()], json!("preview")));

    orb.file("chart/templates/web.yaml", &table("name: web", "/new", &["shop"]));
    orb.roll(&[chart, &shop("v2")]).exits(3);
    assert_eq!(orb.routes("web"), ["shop /new/shop shop=0 shop-preview=100"]);

    let held = shop("v1").replace("replicas: 2", "replicas: 3, dependsOn: lost");
    let lost = "lost: {kind: App, spec: {namespace: nowhere, runtime: {image: a}}}";
    orb.roll(&[chart, lost, &held]).exits(3).says("it depends on lost");
    assert_eq!((orb.routes("web"), track()), (vec!["shop /new/shop shop".into()], json!("stable")));
    assert_eq!(orb.get("deployment/shop")["spec"]["replicas"], 2);
}

#[test]
fn no_rollout_starts_while_the_copys_name_is_someone_elses() {
    let orb = with_route_tables();
    orb.apply("{apiVersion: v1, kind: Service, metadata: {name: shop-preview}, spec: {selector: {a: b}, ports: [{port: 81}]}}");
    let theirs = orb.get("service/shop-preview");
    orb.roll(&[&app("shop", "v1", "blueGreen: {}")]).exits(0);
    let blocked = orb.roll(&[&app("shop", "v2", "blueGreen: {}")]).exits(3);
    blocked.says(&orb.fill("the copy would overwrite Service NS/shop-preview"));
    assert_eq!(orb.get("service/shop-preview"), theirs);
    assert_eq!(orb.deployments(), ["shop=v1"]);
}

#[test]
fn a_secret_and_a_port_change_with_the_promotion_and_an_autoscaler_shrinks_nothing_meanwhile() {
    let orb = with_route_tables();
    let target = "scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shop}, maxReplicas: 9";
    orb.apply(&format!(
        "{{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {{name: a}}, spec: {{{target}}}}}"
    ));
    let shop = |pin: &str, port: u16, steps: &str| {
        let runtime = format!("{{image: a, port: {port}, envFrom: [{{secretRef: {{name: login}}}}]}}");
        let rollout = format!("{{scaleDownDelay: 0s, blueGreen: {{after: [{steps}]}}}}");
        let spec = format!("secrets: {{login: {{PIN: {pin}}}}}, runtime: {runtime}, rollout: {rollout}");
        format!("shop: {{kind: App, spec: {{namespace: NS, service: {{type: NodePort}}, {spec}}}}}")
    };
    let ports = || orb.get("service/shop")["spec"]["ports"].clone();
    let pods = || orb.get("deployment/shop")["spec"]["template"].clone();
    orb.roll(&[&shop("a", 80, "")]).exits(0);
    let (autoscaler, old_pods, mut port) = (orb.get("hpa/a")["spec"].clone(), pods(), ports()[0].clone());

    orb.roll(&[&shop("b", 81, "{pause: manual}")]).exits(3).says("it is paused");
    assert_eq!((orb.secret_values("PIN"), pods()), (vec!["YQ==".into(), "Yg==".into()], old_pods));
    assert_eq!((&ports()[0], &ports()[1]["port"]), (&port, &json!(81)));
    assert_eq!(orb.get("hpa/a")["spec"]["behavior"]["scaleDown"]["selectPolicy"], "Disabled");

    orb.roll(&[&shop("b", 81, "")]).exits(0);
    port["port"] = 81.into();
    assert_eq!((ports(), &orb.get("hpa/a")["spec"]), (json!([port]), &autoscaler));
    assert_eq!(orb.secret_values("PIN"), ["Yg==", "Yg=="]);
    let before = orb.requests().len();
    orb.stays_converged();
    assert!(orb.requests()[before..].iter().all(|it| !it.contains("quotas") && !it.contains("autoscalers")));
}
