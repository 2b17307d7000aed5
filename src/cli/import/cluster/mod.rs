//! `orbiter import cluster`. It changes nothing on any machine, and writes nothing unless all can be taken over.

mod login;
mod recovery;

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Context;
use orbiter_cluster::kubeadm::adopt::{ControlPlaneFiles, SpecDraft};
use orbiter_engine::model::Facts;
use orbiter_engine::names::Name;
use orbiter_engine::words::count;
use serde_json::{Map, Value, json};

use self::login::SshDestination;
use super::checkout::ImportCheckout;
use super::layout;
use super::outcome::{mistakes_in, print_list};
use crate::bastion::Bastion;
use crate::cli::{Exit, Global};
use crate::error::{CommandResult, Usage, bail, ensure};
use crate::output::{print, print_json};

const PROVIDER: &str = "dc";

#[derive(clap::Args)]
pub struct Args {
    /// A control plane, and who logs in: root, or a user who may use sudo
    #[arg(value_name = "USER@HOST[:PORT]")]
    destination: SshDestination,

    /// The private key, which the tree will name too [default: the agent and ssh_config]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,

    /// The orb's name [default: that in the present orb.yml, else the folder's]
    #[arg(long)]
    name: Option<Name>,

    /// The cluster's name in the tree
    #[arg(long, value_name = "NAME", default_value = "main")]
    cluster: Name,

    /// Replace an orb.yml that has uncommitted changes, or has been applied
    #[arg(long)]
    force: bool,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let (checkout, host) = (ImportCheckout::open(&bastion.repository)?, &args.destination.host);
    let name = args.name.clone().map_or_else(|| checkout.orb_name(), Ok)?;
    let key_file = args.key_file.as_deref().map(std::path::absolute).transpose()?;
    // Only a recovery needs the present tree.
    let loaded = bastion.load(&bastion.working_files().await?).await;
    let present = loaded.as_ref().ok().map(|loaded| &*loaded.orb);
    let connected = login::connect(&args.destination, key_file.clone(), present, bastion, global).await;
    let (shell, facts) = connected.with_context(|| host.clone())?;
    let control_plane = ControlPlaneFiles::read(shell).await.with_context(|| host.clone())?;

    match (facts.mark.as_ref().map(|mark| &mark.owner), control_plane.claimant()) {
        (Some(owner), _) if owner.name != name => {
            bail!("{host} belongs to the orb {0}; to recover its state, run this in a checkout of {0}", owner.name)
        }
        (Some(owner), Some(cluster)) => {
            return recovery::run(&control_plane, (owner, cluster), &loaded?, bastion, global.json).await;
        }
        _ => {}
    }
    let found = control_plane.read_cluster().await.with_context(|| host.clone())?;
    let obstacles: String = found.obstacles().map(|obstacle| format!("\n  {obstacle}")).collect();
    ensure!(obstacles.is_empty(), "the cluster cannot be taken over as it is:{obstacles}");
    let mut draft = found.draft(PROVIDER, &args.cluster);
    let text = layout::to_yaml(&tree(&draft, &name, args, key_file, &facts))?;
    if !args.force {
        checkout.refuse_to_lose_edits(&text).await?;
        refuse_if_applied(&checkout, &text, bastion).await?;
    }
    checkout.add_recipients(global)?;
    checkout.write_tree(&text)?;

    let machines = draft.pools.values().flatten().count();
    if machines > 1 && facts.ssh_address != Some(draft.asked) {
        let note = "the other machines are listed by their Nodes' addresses; if SSH needs others, set `ssh.jump`";
        draft.notes.push(note.to_owned());
    }
    let (path, mistakes) = (&checkout.tree_path, mistakes_in(&text, []));
    if global.json {
        print_json(&json!({"tree": path.as_str(), "notes": draft.notes, "mistakes": mistakes}))?;
    } else {
        print(format!("Wrote {path}: Kubernetes {} on {}.", found.version, count(machines, "machine")))?;
        print("Read it, run `orbiter plan`, commit it, and run `orbiter takeoff`.")?;
        print_list("Worth knowing", draft.notes)?;
        print_list("To mend before `orbiter validate` passes", &mistakes)?;
    }
    Ok(if mistakes.is_empty() { Exit::Done } else { Exit::Invalid })
}

/// Refuses to replace a tree that has been applied, because everything in it would be orphaned.
async fn refuse_if_applied(checkout: &ImportCheckout<'_>, text: &str, bastion: &Bastion) -> CommandResult<()> {
    if checkout.old_tree.as_ref().is_none_or(|old| old == text.as_bytes()) {
        return Ok(());
    }
    bastion.repository.fetch().await?;
    let path = &checkout.tree_path;
    let next = "import into a new checkout and copy the provider and the cluster over, or pass --force";
    ensure!(bastion.repository.recorded_orbs().await?.is_empty(), Usage(format!("{path} has been applied; {next}")));
    Ok(())
}

fn tree(draft: &SpecDraft, name: &Name, args: &Args, key_file: Option<PathBuf>, facts: &Facts) -> Value {
    let SshDestination { user, host, port } = &args.destination;
    let machine = |(name, address): &(String, IpAddr)| {
        if *address != draft.asked {
            return json!({"name": name, "address": address});
        }
        let host_key = login::host_key(facts);
        let node_address = Some(address).filter(|address| address.to_string() != *host);
        json!({"name": name, "address": host, "nodeAddress": node_address, "hostKey": host_key})
    };
    let pool = |(pool, machines): (&String, &Vec<_>)| {
        (pool.clone(), json!({"machines": machines.iter().map(machine).collect::<Vec<_>>()}))
    };
    let spec = json!({
        "ssh": {"user": user, "port": port, "keyFile": key_file},
        "pools": draft.pools.iter().map(pool).collect::<Map<_, _>>(),
    });
    json!({
        "kind": "Orb",
        "name": name,
        "providers": {PROVIDER: {"kind": "StaticProvider", "spec": spec}},
        "clusters": {args.cluster.as_str(): {"kind": "KubernetesCluster", "adopt": true, "spec": draft.spec}},
    })
}
