import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skydiff.catalogs.store import Store
from skydiff.site import Site


@pytest.fixture
def site(tmp_path):
    """A site without a database, which catalogues do not use."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "skydiff.toml").touch()
    return Site(tmp_path / "site")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "table"

    return save


@pytest.fixture
def store(site):
    return Store(site)


@pytest.fixture
def catalog(cli, site):
    """Runs `skydiff catalog` on the site."""
    return lambda *arguments: cli("catalog", *arguments, "--site", site.root)


@pytest.fixture
def serve(monkeypatch):
    """Starts a loopback server for `answer(path, body) -> bytes`, and returns its address. Errors become status 500."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                try:
                    status, reply = 200, answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
                except Exception as error:
                    status, reply = 500, repr(error).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
