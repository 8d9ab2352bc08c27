"""Other hosts, played by agents on threads that connect over loopback."""

import socket
import threading

from paralleltrain.config.settings import Settings
from paralleltrain.launch.agent import Agent
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address


class Host(Agent):
    def __init__(self, address, secret, workers, wait_seconds=30, device="cpu"):
        placement = Settings(workers, (device,), threads_per_worker=1).placement()
        self.announcements, self.error = [], None
        super().__init__(
            address,
            secret,
            placement,
            wait_seconds=wait_seconds,
            waits_for_restart=True,
            on_announcement=self.announcements.append,
        )
        self.thread = threading.Thread(target=self._serve)
        self.thread.start()

    def _serve(self):
        try:
            self.run()
        except Exception as error:
            self.error = error.with_traceback(None)

    def outcome(self):
        self.thread.join(30)
        assert not self.thread.is_alive()
        return self.error


class Cluster:
    def __init__(self, build, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = Address(*probe.getsockname())
        keys.write_key_file(key_file := folder / "key")
        self.secret, self.hosts = keys.read_key_file(key_file), []
        self._build, self._key_file = build, key_file

    def add(self, workers=1, secret=None, **options):
        self.hosts.append(Host(self.address, secret or self.secret, workers, **options))
        return self.hosts[-1]

    def build(self, model, *sizes, least=None, **options):
        """With a host for each size after the first, which is the coordinator's, and may be 0."""
        listen = (str(self.address), self._key_file, least or sum(sizes), sizes[0] > 0)
        own = {"workers": sizes[0]}
        if not sizes[0]:
            own = dict.fromkeys(("workers", "devices", "threads_per_worker"))
        wrapper = self._build(model, fresh=True, listen=listen, **own | options)
        for size in sizes[1:]:
            self.add(size)
        return wrapper
