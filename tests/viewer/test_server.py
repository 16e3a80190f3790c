import http.client
import logging
import socket
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from slidesurv import InputError
from slidesurv.viewer import server
from slidesurv.viewer.cancelling import require_listener
from slidesurv.viewer.server import Reply, serving


def echo(path):
    if path == "broken":
        raise RuntimeError("an odd slide")
    return Reply(f"private {path}".encode())


@pytest.fixture(scope="module")
def address():
    with serving(echo, 0) as url:
        yield urlsplit(url)


def fetch(address, path, method="GET", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", address.port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def test_only_the_whole_secret_opens_anything(address):
    token = address.path.strip("/")
    assert fetch(address, f"/{token}/a")[::2] == (200, b"private a")
    wrong = ["/", "/a", f"/{token[:-1]}/a", f"/{token}0/a", f"/x/../{token}/a", f"/a?{token}"]
    for path in wrong:
        status, _, body = fetch(address, path, Cookie=f"token={token}")
        assert status == 403, path
        assert b"private" not in body
        assert token.encode() not in body


def test_each_start_has_a_new_long_secret_and_listens_on_the_loopback_alone(address):
    with server._Server(echo, 0) as other:
        assert other.socket.getsockname()[0] == "127.0.0.1"
        assert len(bytes.fromhex(other.token)) >= 16
        assert other.token not in address.path


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("127.0.0.1:9", 200),
        ("localhost:8000", 200),
        ("[::1]:8000", 200),
        ("LOCALHOST", 200),
        ("rebound.invalid", 403),
        ("localhost.rebound.invalid:8000", 403),
        ("127.0.0.1.rebound.invalid", 403),
        ("127x0x0x1", 403),
        ("", 403),
    ],
)
def test_a_tunnels_port_is_answered_and_another_name_is_not(address, host, status):
    assert fetch(address, address.path, Host=host)[0] == status


@pytest.mark.parametrize("method", ["GET", "OPTIONS", "POST"])
@pytest.mark.parametrize("known", [True, False])
def test_no_reply_lets_another_page_in_or_leaves_a_trace(address, method, known):
    path = address.path if known else "/"
    status, headers, _ = fetch(address, path, method, Origin="http://127.0.0.1:9")
    assert (status == 200) == (known and method == "GET")
    assert not [name for name in headers if name.lower().startswith(("access-", "set-cookie"))]
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert headers["Referrer-Policy"] == "no-referrer"
    assert headers["Cache-Control"] == "no-store"
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]


def test_an_address_without_its_last_slash_leads_to_the_page_on_whichever_port(address):
    status, headers, _ = fetch(address, address.path[:-1])
    assert (status, headers["Location"]) == (302, address.path[1:])


def test_a_fault_costs_one_request_and_no_log_holds_the_secret(address, caplog, capfd):
    with caplog.at_level(logging.DEBUG):
        status, _, body = fetch(address, f"{address.path}broken")
    assert (status, b"an odd slide" in body) == (500, True)
    assert fetch(address, address.path)[0] == 200
    assert "an odd slide" in caplog.text
    assert address.path.strip("/") not in caplog.text + "".join(capfd.readouterr())


def test_a_port_in_use_is_named(address):
    with pytest.raises(InputError, match=f"--port {address.port}"), serving(echo, address.port):
        pass


@pytest.mark.parametrize("stopper", ["browser", "server"])
def test_endless_work_is_dropped_when_either_side_stops(stopper):
    started, dropped = threading.Event(), threading.Event()

    def endless(path):
        try:
            while True:
                require_listener()
                started.set()
        finally:
            dropped.set()

    with socket.socket() as connection, serving(endless, 0) as url:
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(f"GET {urlsplit(url).path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert started.wait(30)
        assert not dropped.is_set()
        if stopper == "browser":
            connection.close()
            assert dropped.wait(30)
    assert dropped.is_set()
