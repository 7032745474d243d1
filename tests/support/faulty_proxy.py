"""A proxy that spoils some requests."""

import http.client
import threading

from tests.support.servers import Handler, serving_here

_ERROR = b"<Error><Code>%s</Code><Message>spoilt by the test</Message></Error>"


def faulty_proxy(endpoint, fault):
    """`fault(method, path)` gives None, "503", "403", "hang", "cut" (half the answer), or "lost" (done, unanswered)."""

    class Proxy(Handler):
        def answer(self, body):
            kind = fault(self.command, self.path)
            if kind in ("503", "403"):
                error = _ERROR % (b"SlowDown" if kind == "503" else b"AccessDenied")
                return self.send(int(kind), b"" if self.command == "HEAD" else error)
            self.close_connection = kind is not None
            if kind == "hang":
                return threading.Event().wait(30)
            server = http.client.HTTPConnection(endpoint.removeprefix("http://"))
            server.request(self.command, self.path, body, dict(self.headers))
            response = server.getresponse()
            data = response.read()
            server.close()
            headers = {
                k: v for k, v in response.getheaders() if k.lower() not in ("content-length", "transfer-encoding")
            }
            length = response.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
            if kind != "lost":
                self.send(response.status, data[: len(data) // 2] if kind == "cut" else data, headers, length)

    return serving_here(Proxy)
