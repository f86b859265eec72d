"""The health check of a container: exits 0 if its process says that it is ready."""

import http.client
import os
import sys

port = int(os.environ["HEADRACE_METRICS"].rpartition(":")[2])
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3)
try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"No answer on port {port}: {error}")
sys.exit(0 if status == 200 else f"Not ready ({status}).")
