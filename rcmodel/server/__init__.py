"""The runtime as an HTTP service, with a page for operators."""

from rcmodel.server.launcher import serve, start_server
from rcmodel.server.settings import ServerSettings

__all__ = ["ServerSettings", "serve", "start_server"]
