"""As much of S3 as s3fs uses, on loopback, with the faults that tests need."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse


class S3Server(ThreadingHTTPServer):
    """One bucket. `before(method, key, query)` may change it, or return a status to fail with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        self.parts = {}
        self.written = []
        self.before = lambda method, key, query: None

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            yield self
            self.shutdown()

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def fail(self, status):
        codes = {403: "AccessDenied", 404: "NoSuchKey", 412: "PreconditionFailed"}
        code = codes.get(status, "InvalidRequest")
        self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def answer(self):
        url = urlparse(self.path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        query = {k: v[0] for k, v in parse_qs(url.query, keep_blank_values=True).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.before(self.command, key, query):
            self.fail(status)
        elif not key:
            self.list(query.get("prefix", ""))
        elif self.command in ("GET", "HEAD"):
            self.read(self.server.objects.get(key))
        else:
            self.write(key, query, body)

    def list(self, prefix):
        rows = [
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size></Contents>"
            for key, data in sorted(self.server.objects.items())
            if key.startswith(prefix)
        ]
        listing = f"<KeyCount>{len(rows)}</KeyCount>{''.join(rows)}"
        self.reply(200, f"<ListBucketResult>{listing}</ListBucketResult>".encode())

    def read(self, data):
        if data is None:
            self.fail(404)
        elif self.headers.get("If-Match", _tag(data)) != _tag(data):
            self.fail(412)
        else:
            self.reply(200, data, ETag=_tag(data))

    def write(self, key, query, body):
        server = self.server
        if "uploads" in query:
            server.parts[key] = []
            return self.reply(200, b"<Result><UploadId>1</UploadId></Result>")
        if self.command == "DELETE":
            (server.parts if "uploadId" in query else server.objects).pop(key, None)
            return self.reply(204)
        if "partNumber" in query:
            server.parts[key].append(body)
        else:
            server.objects[key] = b"".join(server.parts.pop(key)) if query else body
            server.written.append(key)
        return self.reply(200, b"<Result></Result>" * (self.command == "POST"), ETag=_tag(body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass
