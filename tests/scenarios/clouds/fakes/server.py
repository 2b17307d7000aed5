"""Serves one fake cloud on loopback, with faults, until standard input ends.

    server.py gce|ec2|cloudscale

It prints one line of JSON: its URL, the credentials that it accepts, and a network that is there already.
A test controls it through POST /control/METHOD.
"""

import importlib
import json
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from base import Faults, Request


class Front:
    """Stands between Orbiter and the cloud."""

    def __init__(self, cloud):
        self.cloud = cloud
        self.lock = threading.Condition()
        self.requests = self.writes = self.throttled = self.crashes = 0
        self.is_crashed = False
        self.changes_seen = set()
        self.earlier_replies = {}

    def serve(self, request):
        """The status and the body, or None to hang up."""
        cloud, faults = self.cloud, self.cloud.faults
        if self.is_crashed:
            return self.hang()
        self.requests += 1
        if faults.throttle and (not self.throttled or self.requests % faults.throttle == 0):
            self.throttled += 1
            return cloud.throttled(request)
        essence = cloud.essence(request)
        if cloud.is_write(request):
            self.writes += 1
            reply = cloud.serve(request)
            is_new = essence not in self.changes_seen
            self.changes_seen.add(essence)
            if is_new and faults.crash:
                self.is_crashed = True
                self.crashes += 1
                return self.hang()
            return None if is_new and faults.lose_replies else reply
        at, reply = self.earlier_replies.get(essence, (0, None))
        if time.monotonic() - at >= faults.lag:
            if cloud.lists_machines(request):
                cloud.poll()
            reply = cloud.serve(request)
            self.earlier_replies[essence] = time.monotonic(), reply
        if faults.broken_list and cloud.lists_machines(request):
            broken = {"error": (500, ""), "cut": (200, reply[1][:-9]), "blank": (200, "")}
            return broken[faults.broken_list]
        return reply

    def hang(self):
        crashes = self.crashes
        self.lock.wait_for(lambda: not self.is_crashed or self.crashes > crashes)

    def set_faults(self, **faults):
        self.cloud.faults = Faults(**faults)

    def recover(self):
        self.is_crashed = False
        self.lock.notify_all()

    def counts(self):
        names = "writes", "throttled", "crashes", "is_crashed"
        own = {name: getattr(self, name) for name in names}
        return own | {name: getattr(self.cloud, name) for name in ("later_pages", "violations", "clock", "launches")}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers, body)
        front = self.server.front
        try:
            reply = self.route(front, request)
        except Exception:
            front.cloud.violations.append(f"{self.command} {self.path}: {traceback.format_exc()}")
            reply = 400, json.dumps(traceback.format_exc())
        self.close_connection |= reply is None
        if reply:
            body = reply[1].encode()
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def route(self, front, request):
        if request.path == "/direct":
            # The fake's own look at moto, made while it holds the lock.
            return front.cloud.moto(request)
        if request.path.startswith("/login"):
            return front.cloud.log_in(request)
        with front.lock:
            if name := request.path.partition("/control/")[2]:
                method = getattr(front, name, None) or getattr(front.cloud, name)
                return 200, json.dumps(method(**request.json()), default=str)
            return front.serve(request)

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up when a test kills them."""


def main():
    server = Server(("127.0.0.1", 0), Handler)
    cloud = importlib.import_module(f"fake_{sys.argv[1]}").Fake(f"http://127.0.0.1:{server.server_port}")
    server.front = Front(cloud)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps({"url": cloud.url} | cloud.set_up()), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
