"""A server on 127.0.0.1 that behaves as the GDC's documentation says, and misbehaves on request."""

import hashlib
import json
import random
import re
import socket
import struct
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from slidesurv.sources.gdc import api

PROJECT = "TCGA-BLCA"


class Gdc:
    def __init__(self):
        self.files, self.cases, self.content = [], {}, {}
        #: For "files", "cases" or a file ID, what goes wrong with the next requests.
        self.faults = {}
        #: (file ID, Range header) of each download, and (endpoint, query) of each search.
        self.downloads, self.searches = [], []
        self.ranges = True
        self.largest_page = 1000
        self.on_download = lambda file_id: None
        self.hanging, self.closing = threading.Event(), threading.Event()

    def add_case(self, patient, status="Dead", days=100, **more):
        self.cases[patient] = {
            "case_id": str(uuid.uuid5(uuid.NAMESPACE_OID, patient)),
            "submitter_id": patient,
            "project": {"project_id": PROJECT},
            "demographic": {
                "vital_status": status,
                "days_to_death": days if status == "Dead" else None,
            },
            "diagnoses": [{"days_to_last_follow_up": days if status == "Alive" else None}],
        } | more

    def add_slide(self, number, content=None, *, sample="01Z-00-DX1", **record):
        """Add a slide of patient ``number``, and the patient if new. Gives the file's record."""
        patient = f"TCGA-AB-{number:04}"
        if patient not in self.cases:
            self.add_case(patient, "Dead" if number % 2 else "Alive", 100 + number)
        file_id = str(uuid.uuid5(uuid.NAMESPACE_OID, str(len(self.files))))
        content = content or random.Random(file_id).randbytes(200_000)
        self.content[file_id] = content
        self.files.append(
            {
                "file_id": file_id,
                "file_name": f"{patient}-{sample}.{file_id[::-1].upper()}.svs",
                "file_size": len(content),
                "md5sum": hashlib.md5(content).hexdigest(),
                "access": "open",
                "data_type": "Slide Image",
                "experimental_strategy": "Diagnostic Slide" if "DX" in sample else "Tissue Slide",
                "cases": [{"submitter_id": patient, "project": {"project_id": PROJECT}}],
            }
            | record
        )
        return self.files[-1]


def _values(record, path):
    if isinstance(record, list):
        return [value for item in record for value in _values(item, path)]
    if not path:
        return [record]
    return _values(record[path[0]], path[1:]) if path[0] in record else []


def _passes(record, rule):
    if rule["op"] == "and":
        return all(_passes(record, part) for part in rule["content"])
    assert rule["op"] == "in"
    found = _values(record, rule["content"]["field"].split("."))
    return any(value in rule["content"]["value"] for value in found)


def _only(record, paths):
    if isinstance(record, list):
        return [_only(item, paths) for item in record]
    if [] in paths or record is None:
        return record
    return {
        name: _only(value, inner)
        for name, value in record.items()
        if (inner := [path[1:] for path in paths if path[0] == name])
    }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _fault(self, name):
        waiting = self.server.gdc.faults.get(name)
        return waiting.pop(0) if waiting else None

    def _start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def _send(self, status, body, **headers):
        self._start(status, len(body), **headers)
        self.wfile.write(body)

    def do_POST(self):
        gdc, endpoint = self.server.gdc, self.path.strip("/")
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        gdc.searches.append((endpoint, query))
        fault = self._fault(endpoint)
        if isinstance(fault, int):
            return self._send(fault, b'{"message": "no"}')
        if isinstance(fault, bytes):
            return self._send(200, fault)
        key = f"{endpoint[:-1]}_id"
        records = gdc.files if endpoint == "files" else gdc.cases.values()
        found = [record for record in records if _passes(record, query["filters"])]
        if query.get("sort") == f"{key}:asc":
            found.sort(key=lambda record: record[key])
        else:
            random.Random(len(gdc.searches)).shuffle(found)
        start, size = query.get("from", 0), min(query.get("size", 10), gdc.largest_page)
        paths = [field.split(".") for field in query["fields"].split(",")]
        hits = [{"id": r[key]} | _only(r, paths) for r in found[start : start + size]]
        paging = {"count": len(hits), "total": len(found), "size": size, "from": start}
        reply = {"data": {"hits": hits, "pagination": paging}, "warnings": {}}
        return self._send(200, json.dumps(reply).encode())

    def do_GET(self):
        gdc, file_id = self.server.gdc, self.path.removeprefix("/data/")
        gdc.downloads.append((file_id, self.headers["Range"]))
        gdc.on_download(file_id)
        fault = self._fault(file_id) if file_id in gdc.content else 404
        if isinstance(fault, int):
            return self._send(fault, b'{"message": "no"}')
        whole = gdc.content[file_id]
        status, body = 200, whole
        headers = {"Content_Disposition": "attachment; filename=../../from-header.svs"}
        if gdc.ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            first = int(asked[1]) + {"early": -10, "late": 10}.get(fault, 0)
            last = int(asked[2] or len(whole) - 1)
            status, body = 206, whole[first : last + 1]
            headers["Content_Range"] = f"bytes {first}-{last}/{len(whole)}"
        if fault in ("corrupt", "long", "short"):
            body = {"corrupt": body[::-1], "long": body * 50, "short": body[:1000]}[fault]
        if fault not in ("reset", "cut", "hang"):
            return self._send(status, body, **headers)
        self._start(status, len(body), **headers)
        self.wfile.write(body[: min(len(body) - 1, 10_000)])
        self.close_connection = True
        if fault == "hang":
            gdc.hanging.set()
            gdc.closing.wait()
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        return None


@contextmanager
def serving(monkeypatch):
    """A running ``Gdc`` with its ``url``, and a client that retries without waiting."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(api, "FIRST_WAIT_SECONDS", 0.0)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.gdc = gdc = Gdc()
        gdc.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield gdc
        finally:
            gdc.closing.set()
            server.shutdown()
