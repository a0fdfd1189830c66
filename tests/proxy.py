"""A relay between one rank and a store on loopback, which can make the store slow."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, port):
        # The seconds for which each answer is held back.
        self.delay = 0.0
        self.connections = set()
        self.most_connections = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", port))
                self.connections.add(client)
                self.most_connections = max(self.most_connections, len(self.connections))
                for ends in ((client, server), (server, client)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = *ends, ends[0] is server
                    threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def _relay(self, source, target, is_slowed):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(self.delay * is_slowed)
                target.sendall(data)
        self.connections.discard(source)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
