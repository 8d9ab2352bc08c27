"""A real S3 server or MLflow server on loopback, whose requests a test can hold up or refuse."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
import urllib.request

from tests.support import ROOT


class Service:
    """`kind` is "s3" or "mlflow". It ends with `close`, or with this process."""

    def __init__(self, kind, folder):
        command = [sys.executable, "-m", __name__, kind, str(folder)]
        self._process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def request(self, method, path, body=None, seconds=120):
        # moto checks no signature, but wants one for a private object.
        headers = {"Content-Type": "application/octet-stream", "Authorization": "AWS testing:x"}
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=seconds) as response:
            return response.read()

    def disturb(self, pattern=None, status=None):
        """Where "METHOD /path?query" matches, answer so, or else as the next call says."""
        self.request("POST", "/-/disturb", json.dumps([pattern, status]).encode())

    def await_disturbed(self):
        self.request("GET", "/-/disturbed")

    def close(self):
        self._process.kill()
        self._process.communicate()


class Disturbing:
    def __init__(self, app):
        self.app, self.rule = app, (None, None)
        self.has_matched, self.has_changed = threading.Event(), threading.Event()

    def __call__(self, environ, respond):
        line = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        (pattern, status), has_changed = self.rule, self.has_changed
        if line.startswith("POST /-/disturb"):
            self.rule = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
            self.has_matched, self.has_changed, status = threading.Event(), threading.Event(), 200
            has_changed.set()
        elif line.startswith("GET /-/disturbed"):
            status = 200 if self.has_matched.wait(100) else 408
        elif pattern and re.search(pattern, line):
            self.has_matched.set()
            if status is None:
                has_changed.wait()
                status = self.rule[1]
        else:
            status = None
        if status is None:
            return self.app(environ, respond)
        respond(f"{status} As asked", [("Content-Length", "0")])
        return []


def s3(folder):
    from moto.server import create_backend_app

    return create_backend_app("s3")


def mlflow(folder):
    # The application that `mlflow server` runs, on the store that needs no further package.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = os.path.join(folder, "store")
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = os.path.join(folder, "artifacts")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    from mlflow.server import app

    return app


if __name__ == "__main__":
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = {"s3": s3, "mlflow": mlflow}[sys.argv[1]](sys.argv[2])
    server = make_server("127.0.0.1", 0, Disturbing(application), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
