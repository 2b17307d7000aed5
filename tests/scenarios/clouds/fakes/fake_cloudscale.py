"""A stateful fake of the part of cloudscale.ch that Orbiter uses. Like the real one, it takes any name twice."""

import json
import uuid

import go_sdk
import sdk
from base import SOLD_OUT, Cloud, cloud_init_login

TOKEN = "fake-api-token"
REFERENCES = "network", "subnet", "load_balancer", "pool"


class Refusal(Exception):
    def reply(self):
        return self.args[0], json.dumps({"detail": self.args[1]})


class Fake(Cloud):
    def set_up(self):
        # By id, with the path of their list.
        self.resources = {}
        network = self.create("networks", {"name": "theirs"})["uuid"]
        subnet = self.create("subnets", {"network": network, "cidr": "10.10.0.0/16"})["uuid"]
        self.create("floating-ips", {})
        self.create("servers", {"name": "cloud-web-1", "zone": "lpg1", "flavor": "flex-4-1", "interfaces": []})
        return {"credentials": TOKEN + "\n", "network": {"existing": network, "subnets": {"lpg1": subnet}}}

    def is_write(self, request):
        return request.method != "GET"

    def essence(self, request):
        return request.method, request.path, request.body

    def lists_machines(self, request):
        return request.path == "/v1/servers"

    def throttled(self, _):
        return Refusal(429, "Request was throttled.").reply()

    def serve(self, request):
        assert request.headers["authorization"] == f"Bearer {TOKEN}"
        self.violations += [*sdk.faults(request), *go_sdk.faults(request)]
        try:
            status, reply = self.call(request)
        except Refusal as refusal:
            return refusal.reply()
        return status, "" if reply is None else json.dumps(go_sdk.reply(request.path, reply))

    def call(self, request):
        path = request.path.removeprefix("/v1/")
        *above, last = path.split("/")
        if last == "start":
            self.get(above[-1])["status"] = "running"
            return 204, None
        if last == "members":
            self.get(above[-1])
        if request.method == "POST":
            return 201, self.create(path, request.json() | ({"pool": above[-1]} if last == "members" else {}))
        if request.query:
            ((name, value),) = request.query.items()
            tagged = [it for it in self.having(path) if it["tags"].get(name.removeprefix("tag:")) == value]
            listed = json.loads(json.dumps(self.having(path) if self.faults.ignore_filters else tagged))
            for item in listed:
                if last == "members":
                    item["monitor_status"] = "up" if self.is_healthy(item["address"]) else "down"
                elif last == "server-groups":
                    item["servers"] = self.servers_in(item["uuid"])
            # Whatever is under way ends once it has been seen.
            for item in tagged:
                item.update({"status": "running"} if item.get("status") == "changing" else {})
            return 200, listed
        if last in go_sdk.REPLIES:
            return 200, self.having(path)
        item = self.get(last)
        assert self.resources[last][0] == "/".join(above)
        if request.method == "GET":
            key = self.host_key(last)
            return 200, item | {"ssh_host_keys": key and [key]}
        if request.method == "PATCH":
            assert "pool" not in request.json(), "a listener's pool is fixed"
            item.update(self.linked(request.json()))
        elif any(json.dumps({"uuid": last}) in json.dumps(other) for _, other in self.resources.values()):
            self.violations.append(f"{path} is still in use")
            raise Refusal(400, "It is in use.")
        else:
            if above[-1] == "members":
                self.remove_target(item["address"])
            elif above == ["servers"]:
                self.check_drained(item["interfaces"][1]["addresses"][0]["address"], seconds=60)
            del self.resources[last]
        return 204, None

    def get(self, identifier):
        if identifier not in self.resources:
            raise Refusal(404, "Not found.")
        return self.resources[identifier][1]

    def having(self, path):
        return [item for at, item in self.resources.values() if at == path]

    def servers_in(self, group):
        return [{"uuid": it["uuid"]} for it in self.having("servers") if {"uuid": group} in it["server_groups"]]

    def linked(self, body):
        return body | {name: {"uuid": self.get(body[name])["uuid"]} for name in REFERENCES if name in body}

    def create(self, path, body):
        identifier, serial = str(uuid.uuid4()), self.next_serial()
        item = {"tags": {}} | self.linked(body) | {"uuid": identifier}
        if "load_balancer" in body and self.get(body["load_balancer"])["status"] != "running":
            self.violations.append(f"{path}: the load balancer is not ready")
        if "http" in body and body["http"].get("version", "1.1") == "1.1" and "host" not in body["http"]:
            self.violations.append(f"{path}: a Go server answers 400 to HTTP/1.1 with no Host header")
        if path == "servers":
            if body["flavor"] == SOLD_OUT:
                raise Refusal(400, SOLD_OUT)
            groups = body.get("server_groups", [])
            if item["tags"] and [self.get(group)["type"] for group in groups] != ["anti-affinity"]:
                self.violations.append("all servers of a pool may share a hypervisor")
            if any(len(self.servers_in(group)) >= 4 for group in groups):
                raise Refusal(400, "The server group is full.")
            item["server_groups"] = [{"uuid": group} for group in groups]
            item |= {"status": "changing", "zone": {"slug": body["zone"]}, "flavor": {"slug": body["flavor"]}}
            self.launches += bool(item["tags"])
            item |= {"status": "error"} if self.faults.dies_at_launch else {}
            item["interfaces"] = [self.interface(spec, serial) for spec in body["interfaces"]]
        elif path.endswith("/members"):
            self.add_target(body["address"])
        elif path == "load-balancers":
            item |= {"status": "changing", "zone": {"slug": body["zone"]}}
        elif path == "floating-ips":
            identifier = self.floating_address or f"203.0.113.{serial}"
            item["network"] = f"{identifier}/32"
            del item["uuid"]
        self.resources[identifier] = path, item
        return item

    def interface(self, spec, serial):
        if spec.get("network") == "public":
            return {"type": "public", "addresses": [{"address": f"192.0.2.{serial}"}]}
        return {"type": "private", "addresses": [self.linked(spec["addresses"][0]) | {"address": f"10.10.0.{serial}"}]}

    def everything(self):
        return self.resources

    def machines(self):
        return [
            {
                "id": item["uuid"],
                "name": item["name"],
                "zone": item["zone"]["slug"],
                "size": item["flavor"]["slug"],
                "shape": {"image": item["image"], "disk_gb": item["volume_size_gb"], "spot": False, "identity": None},
                "running": item["status"] == "running",
                "public": item["interfaces"][0]["addresses"][0]["address"],
                "private": item["interfaces"][1]["addresses"][0]["address"],
                "host_key": self.host_keys.get(item["uuid"]),
                "login": cloud_init_login(item["user_data"]),
                "tags": [item["tags"]],
            }
            for item in self.having("servers")
            if item["tags"]
        ]

    def listeners(self):
        described = {}
        for listener in self.having("load-balancers/listeners"):
            pool = self.get(listener["pool"]["uuid"])
            address = next(it for it in self.having("floating-ips") if it.get("load_balancer") == pool["load_balancer"])
            members = self.having(f"load-balancers/pools/{pool['uuid']}/members")
            described[listener["protocol_port"]] = {
                "address": address["network"].removesuffix("/32"),
                "backends": [f"{member['address']}:{member['protocol_port']}" for member in members],
                "allow": listener["allowed_cidrs"] or ["0.0.0.0/0"],
            }
        return described

    def preempt(self, machine):
        self.get(machine)["status"] = "stopped"

    def run_controllers(self):
        """Makes what the cloud controller and the CSI driver would, and returns the names that `destroy` must give."""
        for name, servers in ("pvc-1", []), ("pvc-2", ["theirs"]):
            self.create("volumes", {"name": name, "zone": {"slug": "lpg1"}, "server_uuids": servers})
        self.create("load-balancers", {"name": "k8s-service-1", "zone": "lpg1"})
        return ["pvc-1", "k8s-service-1"]

    def boot(self, machine, address, host_key):
        """Puts a real machine behind a server."""
        for interface in self.get(machine)["interfaces"]:
            interface["addresses"][0]["address"] = address
        self.host_keys[machine] = host_key
