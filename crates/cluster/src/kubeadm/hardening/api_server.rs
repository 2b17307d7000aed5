//! The control plane's default flags, and the files that they name. A flag of the spec replaces the default one.

use orbiter_engine::secret::Content;
use serde_json::{Value, json};

use super::{CIPHER_SUITES, ControlPlaneHardening, Hardening, encryption};
use crate::kubeadm::managed_file::ManagedFile;
use crate::kubeadm::settings::{Settings, merge, yaml};
use crate::kubeadm::spec::PodSecurityLevel;

pub const ENCRYPTION_FLAG: &str = "encryption-provider-config";
pub const ADMISSION_FLAG: &str = "admission-control-config-file";
const AUDIT_FLAG: &str = "audit-policy-file";

const FOLDER: &str = "/etc/kubernetes/apiserver";
const AUDIT_FOLDER: &str = "/var/log/kubernetes/audit";
const AUDIT_POLICY: &str = "/etc/kubernetes/apiserver/audit-policy.yaml";
const ADMISSION: &str = "/etc/kubernetes/apiserver/admission.yaml";
const ENCRYPTION: &str = "/etc/kubernetes/apiserver/encryption.json";
/// A control plane's copy of the [`ControlPlaneHardening`] that its API server was started with.
pub const HARDENING_FILE: &str = "/etc/kubernetes/apiserver/hardening.json";

const AUDIT_FLAGS: [(&str, &str); 6] = [
    (AUDIT_FLAG, AUDIT_POLICY),
    ("audit-log-path", "/var/log/kubernetes/audit/audit.log"),
    ("audit-log-maxage", "30"),
    ("audit-log-maxbackup", "10"),
    ("audit-log-maxsize", "100"),
    ("audit-log-compress", "true"),
];
const NO_PROFILING: (&str, &str) = ("profiling", "false");
pub const KUBELET_CA_FLAG: &str = "kubelet-certificate-authority";
const KUBELET_CA: (&str, &str) = (KUBELET_CA_FLAG, "/etc/kubernetes/pki/ca.crt");
const COMPONENTS: [&str; 3] = ["apiServer", "controllerManager", "scheduler"];

/// The value that these settings of kubeadm give a flag of the API server.
pub fn flag<'a>(kubeadm: &'a Settings, name: &str) -> Option<&'a Value> {
    let arguments = kubeadm.get("apiServer")?["extraArgs"].as_array()?;
    arguments.iter().rfind(|argument| argument["name"] == name).map(|argument| &argument["value"])
}

/// Adds the defaults to a ClusterConfiguration that has the spec's settings already.
pub fn add_defaults(cluster: &mut Value, hardening: &ControlPlaneHardening) {
    let is_on = hardening.since.is_some();
    // Whoever has an audit policy has decided where the events go, too.
    let audits = is_on && cluster.as_object().and_then(|own| flag(own, AUDIT_FLAG)).is_none();
    let others = [
        (!hardening.encryption_keys.is_empty()).then_some((ENCRYPTION_FLAG, ENCRYPTION)),
        hardening.enforced().map(|_| (ADMISSION_FLAG, ADMISSION)),
        is_on.then_some(("tls-cipher-suites", CIPHER_SUITES)),
        hardening.verifies_kubelets.then_some(KUBELET_CA),
    ];
    for added in AUDIT_FLAGS.into_iter().filter(|_| audits).chain(others.into_iter().flatten()) {
        add_flag(cluster, "apiServer", added);
    }
    for component in COMPONENTS.into_iter().filter(|_| is_on) {
        add_flag(cluster, component, NO_PROFILING);
    }
    for (folder, volume) in volumes() {
        let arguments = cluster["apiServer"]["extraArgs"].as_array().into_iter().flatten();
        let mut values = arguments.filter_map(|argument| argument["value"].as_str());
        if *hardening != ControlPlaneHardening::default() && values.any(|value| value.starts_with(folder)) {
            add(cluster, "apiServer", "extraVolumes", "mountPath", volume);
        }
    }
}

/// The reverse of [`add_defaults`], for a cluster that comes back after a detach.
pub fn remove_defaults(cluster: &mut Value, hardening: &ControlPlaneHardening) {
    let mut added = json!({});
    add_defaults(&mut added, hardening);
    let has_own_policy = cluster.as_object().and_then(|own| flag(own, AUDIT_FLAG)).is_some_and(|it| it != AUDIT_POLICY);
    let is_kept = |item: &Value| has_own_policy && item["name"].as_str().is_some_and(|it| it.starts_with("audit-"));
    for component in COMPONENTS {
        for list in ["extraArgs", "extraVolumes"] {
            let defaults = added[component][list].as_array().map_or(&[][..], Vec::as_slice);
            if let Some(Value::Array(items)) = cluster.pointer_mut(&format!("/{component}/{list}")) {
                items.retain(|item| is_kept(item) || !defaults.contains(item));
            }
        }
    }
}

/// Gives a component the flag, unless it has one of that name.
pub fn add_flag(cluster: &mut Value, component: &str, (name, value): (&str, &str)) {
    add(cluster, component, "extraArgs", "name", json!({"name": name, "value": value}));
}

fn volumes() -> [(&'static str, Value); 2] {
    let volume =
        |name, path| json!({"name": name, "hostPath": path, "mountPath": path, "pathType": "DirectoryOrCreate"});
    let mut settings = volume("orbiter-settings", FOLDER);
    settings["readOnly"] = true.into();
    [(FOLDER, settings), (AUDIT_FOLDER, volume("orbiter-audit-log", AUDIT_FOLDER))]
}

/// Appends the item to a component's list, unless one there has the same value at `key`.
fn add(cluster: &mut Value, component: &str, list: &str, key: &str, item: Value) {
    let mut items = cluster[component][list].as_array().cloned().unwrap_or_default();
    if items.iter().all(|own| own[key] != item[key]) {
        items.push(item);
        merge(cluster, &json!({component: {list: items}}));
    }
}

/// The files that a control plane must have as they are. The keys are compared by their names in the first.
pub fn files(hardening: &ControlPlaneHardening) -> Vec<ManagedFile> {
    let [own, audit, admission] = all_files(hardening);
    [Some(own), hardening.since.map(|_| audit), hardening.enforced().map(|_| admission)].into_iter().flatten().collect()
}

fn all_files(hardening: &ControlPlaneHardening) -> [ManagedFile; 3] {
    let enforced = hardening.enforced().unwrap_or(PodSecurityLevel::Privileged);
    let reported = enforced.max(PodSecurityLevel::Baseline);
    let pod_security = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        "defaults": {"enforce": enforced, "warn": reported, "audit": reported},
        "exemptions": {"namespaces": ["kube-system"]},
    });
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "configuration": pod_security}],
    });
    let own = hardening.value().map(|value| format!("{value:#}\n")).unwrap_or_default();
    let file = |path, name, text| ManagedFile { path, name, text };
    [
        file(HARDENING_FILE, "apiserver/hardening.json", own),
        file(AUDIT_POLICY, "apiserver/audit-policy.yaml", include_str!("audit-policy.yaml").to_owned()),
        file(ADMISSION, "apiserver/admission.yaml", yaml(&admission)),
    ]
}

/// What a control plane is sent, by its name in the upload. It gets even the files that its own settings do not name,
/// because a join takes its flags from the published settings.
pub fn upload(all: &Hardening, kubeadm: &Settings) -> Vec<(String, Content)> {
    let hardening = &all.control_plane;
    let mut files = Vec::from(all_files(hardening).map(|file| (file.name.to_owned(), Content::plain(file.text))));
    if let Some(keys) = &all.encryption {
        let configuration = keys.configuration(hardening.active_key.as_deref());
        files.push((format!("apiserver/{}", encryption::FILE), Content::Secret(configuration)));
        let own = own_encryption_file(kubeadm).filter(|_| keys.active().is_some());
        files.extend(own.map(|path| ("own-encryption".to_owned(), Content::plain(path))));
    }
    files
}

/// The path on the machine of the file that the spec names for encryption.
fn own_encryption_file(kubeadm: &Settings) -> Option<String> {
    let path = flag(kubeadm, ENCRYPTION_FLAG)?.as_str().unwrap_or_default();
    let volumes = kubeadm.get("apiServer")?["extraVolumes"].as_array().into_iter().flatten();
    let on_machine = |volume: &Value| {
        let rest = path.strip_prefix(volume["mountPath"].as_str()?.trim_end_matches('/'))?;
        Some((rest.len(), format!("{}{rest}", volume["hostPath"].as_str()?)))
            .filter(|_| rest.is_empty() || rest.starts_with('/'))
    };
    Some(volumes.filter_map(on_machine).min().map_or_else(|| path.to_owned(), |(_, path)| path))
}
