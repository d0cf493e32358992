import subprocess
import sys
import threading
from http.client import HTTPConnection

import pytest

from calib.commands.server import LivePage, PageServer
from calib.warehouse.errors import CalibError


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "calib.duckdb"
    path.write_text("first")
    return path


@pytest.fixture
def server(file):
    with PageServer(LivePage(file, lambda copy, _: copy.read_text()), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get(server, path, **headers):
    connection = HTTPConnection(*server.server_address)
    try:
        connection.request("GET", path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


def test_the_page_and_its_edition_change_only_with_the_warehouse(server, file):
    edition = get(server, "/edition")
    assert (get(server, "/"), get(server, "/edition")) == ((200, "first"), edition)
    file.write_text("the second")
    assert get(server, "/") == (200, "the second")
    assert get(server, "/edition") != edition


def test_the_last_page_stays_while_the_warehouse_is_gone(server, file):
    get(server, "/")
    file.unlink()
    assert get(server, "/") == (200, "first")


def test_no_file_is_served(server):
    assert get(server, "/calib.duckdb")[0] == 404


def test_a_private_server_answers_only_to_its_own_name(server):
    assert get(server, "/", Host="elsewhere.test")[0] == 403
    assert get(server, "/", Host="localhost:1234")[0] == 200


def test_a_port_in_use_is_refused_with_advice(server):
    with pytest.raises(CalibError, match="--port"):
        PageServer(server.page, *server.server_address)


def test_a_writer_gets_its_lock_at_once_while_the_page_is_being_read(tmp_path):
    import duckdb

    path = tmp_path / "calib.duckdb"
    duckdb.connect(path).close()
    writer = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('create table t (a int)').close()"

    def build(copy, _edition):
        with duckdb.connect(copy, read_only=True):
            return str(subprocess.run([sys.executable, "-c", writer, path], check=False).returncode)

    assert LivePage(path, build).latest()[1] == b"0"
