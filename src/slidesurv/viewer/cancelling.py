"""Dropping slow work that nobody waits for any more, as when the user has moved on."""

import selectors
import socket
from contextvars import ContextVar

#: The connection that the current thread answers.
asker: ContextVar[socket.socket | None] = ContextVar("asker", default=None)


def require_listener() -> None:
    """Raise ``ConnectionError`` if the browser has hung up, or the server is stopping."""
    connection = asker.get()
    if connection is None:
        return
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        if selector.select(0) and not connection.recv(1, socket.MSG_PEEK):
            raise ConnectionAbortedError
