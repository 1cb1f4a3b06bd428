"""The network interface that local ranks listen on, so that no other machine can reach them."""

import socket


def loopback_interface() -> str:
    """Return the name of the loopback interface, which is `lo` on Linux and `lo0` on macOS."""
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
