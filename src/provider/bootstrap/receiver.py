# The same server as receiver.pl, for images without perl.
import hashlib
import os
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

SIZE: int = int(os.environ["GPUDEPLOY_AGENT_SIZE"])


class Receiver(BaseHTTPRequestHandler):
    timeout = 100

    def reply(self, status: int) -> None:
        self.send_response_only(status)
        for header in ("x-gpudeploy-receiver", str(SIZE)), ("cache-control", "no-store"), ("content-length", "0"):
            self.send_header(*header)
        self.end_headers()

    def take(self, length: int, body: bytearray) -> None:
        before = len(body)
        if 0 <= length <= SIZE + 65536 - before:
            body += self.rfile.read(length)
        if len(body) != before + length:
            raise ConnectionError

    def do_POST(self) -> None:
        token = self.headers.get("x-gpudeploy-token", "").encode()
        if hashlib.sha256(token).hexdigest() != os.environ["GPUDEPLOY_TOKEN_SHA256"]:
            return self.reply(401)
        body = bytearray()
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            for length in iter(lambda: int(self.rfile.readline(99).split(b";")[0], 16), 0):
                self.take(length, body)
                self.rfile.readline(9)
            self.rfile.readline(9)
        else:
            self.take(int(self.headers.get("content-length", 0)), body)
        if os.path.exists("bundle"):
            return None
        if "x-gpudeploy-offset" not in self.headers:
            return self.reply(200)
        offset = int(self.headers["x-gpudeploy-offset"])
        if not 0 <= offset <= SIZE - len(body):
            return self.reply(400)
        try:
            with open(os.open("upload", os.O_WRONLY | os.O_CREAT), "wb") as file:
                file.seek(offset)
                file.write(body)
        except OSError:
            return self.reply(507)
        self.reply(200)
        if offset + len(body) == SIZE:
            os.rename("upload", "bundle")


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    timeout = 0.02

    def handle_error(self, *_: object) -> None:
        pass


server = Server((os.environ.get("GPUDEPLOY_BIND", "0.0.0.0"), int(os.environ["GPUDEPLOY_PORT"])), Receiver)
while not os.path.exists("bundle"):
    server.handle_request()
