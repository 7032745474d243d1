"""A GCS that enforces the preconditions and limits that the emulator ignores, as Google's testbench answers them."""

import base64
import itertools
import json
import re
import threading
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote, urlsplit

from awscrt.checksums import crc32c

from tests.support.servers import Handler, serving_here

PAGE = 25


class RefusedError(Exception):
    pass


class Gcs:
    def __init__(self):
        self.buckets, self.generations, self.lock = {}, itertools.count(1), threading.Lock()

    def write(self, objects, name, data):
        checksum = base64.b64encode(crc32c(data).to_bytes(4, "big")).decode()
        entry = {"name": name, "size": str(len(data)), "generation": str(next(self.generations)), "crc32c": checksum}
        objects[name] = (entry | {"updated": datetime.now(UTC).isoformat()}, data)
        return objects[name][0]

    def listing(self, objects, query):
        prefix, page = query.get("prefix", ""), {"items": [], "prefixes": []}
        below = {
            prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in objects if name.startswith(prefix)
        }
        names = sorted(name for name in below if name > query.get("pageToken", ""))
        for name in names[:PAGE]:
            page["items" if name in objects else "prefixes"].append(objects[name][0] if name in objects else name)
        return page | ({"nextPageToken": names[PAGE - 1]} if len(names) > PAGE else {})

    def compose(self, objects, name, sources):
        if len(sources) > 32:
            raise RefusedError(400, "invalid: too many sources")
        if any(objects.get(s["name"], [{}])[0].get("generation") != s["generation"] for s in sources):
            raise RefusedError(404, "no such source")
        return self.write(objects, name, b"".join(objects[source["name"]][1] for source in sources))

    def handle(self, method, path, query, headers, body):
        if path == "/storage/v1/b":
            return self.buckets.setdefault(json.loads(body)["name"], {})
        bucket, name, compose = re.fullmatch(r".*/storage/v1/b/([^/]+)/o(?:/([^/]+))?(/compose)?", path).groups()
        if (objects := self.buckets.get(bucket)) is None:
            raise RefusedError(404, "no such bucket")
        if not (name := unquote(name) if name else query.get("name")):
            return self.listing(objects, query)
        if method != "POST" and name not in objects:
            raise RefusedError(404, "no such object")
        generation = objects[name][0]["generation"] if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise RefusedError(412, "precondition failed")
        if method == "POST":
            return (
                self.compose(objects, name, json.loads(body)["sourceObjects"])
                if compose
                else self.write(objects, name, body)
            )
        if method == "DELETE":
            return objects.pop(name)[0]
        if query.get("alt") != "media":
            return objects[name][0]
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(objects[name][1]):
            raise RefusedError(416, "past the end")
        return objects[name][1][first : last + 1]


def strict_gcs():
    gcs = Gcs()

    class GcsHandler(Handler):
        def answer(self, body):
            url = urlsplit(self.path)
            try:
                with gcs.lock:
                    status, result = (
                        200,
                        gcs.handle(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body),
                    )
            except RefusedError as error:
                status, result = error.args[0], {"error": {"code": error.args[0], "message": error.args[1]}}
            self.send(status, result if isinstance(result, bytes) else json.dumps(result).encode())

    return serving_here(GcsHandler)
