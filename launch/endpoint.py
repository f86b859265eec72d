"""Serves the --metrics port: Prometheus metrics, and probes that need neither TLS nor a token."""

import socket
import threading
from collections.abc import Iterable
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Metric, MetricsHandler, ProcessCollector
from prometheus_client.registry import Collector

from ..core.errors import ConfigError
from ..core.protocol import split_address
from ..core.vitals import Vitals


class _Readings(Collector):
    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, meaning, value, labels in self._vitals.since_start():
            kind = "counter" if name.endswith("_total") else "gauge"
            family = families.setdefault(name, Metric(name.removesuffix("_total"), meaning, kind))
            if value is not None:
                family.add_sample(name, dict(labels), float(value))
        return families.values()


def serve_vitals(address: str, offset: int, vitals: Vitals) -> None:
    """Serves from a thread until the process ends. `offset` is added to the port."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Readings(vitals))
    host, port = split_address(address)

    class Handler(MetricsHandler):
        timeout = 5

        def do_GET(self) -> None:
            self.registry = registry
            probes = {"/healthz": vitals.is_alive, "/readyz": vitals.is_alive and vitals.is_ready}
            if (path := self.path.partition("?")[0]) == "/metrics":
                super().do_GET()
            elif path not in probes:
                self._answer(HTTPStatus.NOT_FOUND)
            else:
                self._answer(HTTPStatus.OK if probes[path] else HTTPStatus.SERVICE_UNAVAILABLE)

        def _answer(self, status: HTTPStatus) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"{status.phrase}\n".encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Ignores a scraper that hangs up."""

    try:
        server = Server((host, port + offset), Handler)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot serve metrics on {address}: {error}. Change --metrics."
        ) from None
    threading.Thread(target=server.serve_forever, name="endpoint", daemon=True).start()
