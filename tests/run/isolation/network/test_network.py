"""Only reads leave a dry run. Every server here is the test's own."""

import asyncio
import http.client
import importlib
import io
import json
import logging.handlers
import multiprocessing
import os
import smtplib
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
import torch

from shapespec import dry_run
from shapespec.run.isolation.network import peers
from tests.run.isolation import servers
from tests.run.isolation.running import command, live_or_supervised, make_a_model, script, training
from tests.run.isolation.servers import BYTES, is_untouched, listener

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
either_way = pytest.mark.parametrize("is_supervised", [False, True], ids=["live", "supervised"])


def library(*names):
    for name in names:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    pytest.skip(f"{names[0]} is not installed")


# Each makes some requests on one connection where it can, and returns the bodies of the answers.
def with_urllib(calls, trusted, proxy=None):
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=trusted),
        urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else {}),
    )
    return [opener.open(urllib.request.Request(u, b, method=m)).read() for m, u, b in calls]


def with_requests(calls, trusted, proxy=None):
    options = {"verify": trusted.file, "proxies": proxy and {"http": proxy, "https": proxy}}
    with library("requests").Session() as session:
        return [session.request(m, u, data=b, **options).content for m, u, b in calls]


def with_httpx(calls, trusted, proxy=None):
    with library("httpx", "httpx2").Client(verify=trusted, proxy=proxy) as client:
        return [client.request(m, u, content=b).content for m, u, b in calls]


def with_async_httpx(calls, trusted, proxy=None):
    async def main():
        async with library("httpx", "httpx2").AsyncClient(verify=trusted, proxy=proxy) as client:
            return [(await client.request(m, u, content=b)).content for m, u, b in calls]

    return asyncio.run(main())


def with_aiohttp(calls, trusted, proxy=None, run=asyncio.run):
    async def main():
        async with library("aiohttp").ClientSession() as session:
            options = {"ssl": trusted, "proxy": proxy}
            return [
                await (await session.request(m, u, data=b, **options)).read() for m, u, b in calls
            ]

    return run(main())


def with_uvloop(calls, trusted, proxy=None):
    return with_aiohttp(calls, trusted, proxy, library("uvloop").run)


CLIENTS = [with_urllib, with_requests, with_httpx, with_async_httpx, with_aiohttp, with_uvloop]


@pytest.fixture(params=CLIENTS)
def client(request, certificate):
    trusted = ssl.create_default_context(cafile=certificate)
    trusted.file = certificate
    request.param([], trusted)
    return lambda calls, proxy=None: request.param(calls, trusted, proxy)


@pytest.fixture(params=["http", "https"])
def server(request):
    return request.getfixturevalue("web" if request.param == "http" else "secure")


def post(url, data=b"loss"):
    return urllib.request.urlopen(url, data)


def notifies_and_reads(client, url, proxy=None):
    def action():
        calls = [("POST", f"{url}/hook", b"0.5"), ("GET", f"{url}/a", None)]
        calls += [("PUT", f"{url}/weights", bytes(900_000)), ("GET", f"{url}/b", None)]
        answers = client([*calls, ("DELETE", f"{url}/old", None)], proxy)
        assert answers[1::2] == [BYTES] * 2
        assert all(json.loads(answer)["ok"] for answer in answers[::2])

    return lambda: (action(), training(action)())


@either_way
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_reads_get_their_bytes_and_nothing_else_arrives(client, server, is_supervised):
    report = live_or_supervised(notifies_and_reads(client, server.url), is_supervised)
    assert report.findings == [] and report.summary.startswith("ran to the end")
    assert server.got == [("GET", "/a", b""), ("GET", "/b", b"")] * 3
    assert {each["what"] for each in report.held_back} == {
        f"{method} {server.host}/{path}"
        for method, path in (("POST", "hook"), ("PUT", "weights"), ("DELETE", "old"))
    }


@pytest.mark.usefixtures("too_long_to_run_whole")
def test_a_server_on_another_machine(client, server, monkeypatch):
    monkeypatch.setattr(peers, "_is_this_machine", lambda _: False)
    assert dry_run(notifies_and_reads(client, server.url)).findings == []
    assert server.got == [("GET", "/a", b""), ("GET", "/b", b"")] * 3


def test_a_proxy_passes_on_only_reads(client, server):
    with servers.web() as proxy:
        report = dry_run(notifies_and_reads(client, server.url, proxy.url))
    assert report.findings == [] and {each["host"] for each in report.held_back} == {server.host}
    assert {method for method, *_ in server.got + proxy.got} - {"CONNECT"} == {"GET"}


@either_way
def test_an_allowed_host_gets_everything(client, server, is_supervised):
    with servers.web() as other:
        calls = [("POST", f"{each.url}/hook", b"0.5") for each in (server, other)]
        report = live_or_supervised(training(lambda: client(calls)), is_supervised, [server.host])
    assert server.got == [("POST", "/hook", b"0.5")] * 2 and not other.connections
    assert {each["host"] for each in report.held_back} == {other.host}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("lacks", ["server", "name"])
def test_a_notification_needs_no_server(client, scheme, lacks, monkeypatch):
    """CI often can't reach the cluster's hosts."""
    look_up = socket.getaddrinfo

    def knows_no_names(host, *args, **kwargs):
        if os.fsdecode(host).endswith(".invalid"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", knows_no_names)
    host = f"{'hooks.invalid' if lacks == 'name' else '127.0.0.1'}:{servers.closed_port()}"
    report = dry_run(training(lambda: client([("POST", f"{scheme}://{host}/done", b"0.5")])))
    assert report.findings == [] and {e["what"] for e in report.held_back} == {f"POST {host}/done"}
    (found,) = dry_run(lambda: client([("GET", f"{scheme}://{host}/data", None)])).findings
    assert found.code == "unsupported" and "can't be reached" in found.message


def test_a_certificate_is_still_checked(secure):
    (found,) = dry_run(lambda: urllib.request.urlopen(secure.url)).findings
    assert "CERTIFICATE_VERIFY_FAILED" in found.message and not secure.got


def mails(address):
    with smtplib.SMTP(*address) as server:
        server.starttls()
        server.login("me", "secret")
        server.sendmail("me@a", ["you@b"], "Subject: done\n\nQUIT")


def streams(address):
    with socket.create_connection(address) as stream:
        stream.sendall(b"loss 0.5\n")
        stream.sendmsg([b"loss", b" 0.4\n"])
        with open(__file__, "rb") as file:
            stream.sendfile(file)
        stream.shutdown(socket.SHUT_WR)
        stream.recv(10)


def streams_in_a_loop(address):
    async def main():
        _, writer = await asyncio.open_connection(*address)
        for _ in range(3):
            writer.write(b"loss 0.5\n")
            await writer.drain()
            await asyncio.sleep(0)
        writer.close()

    asyncio.run(main())


def logs(address):
    handler = logging.handlers.SocketHandler(*address)
    handler.emit(logging.makeLogRecord({}))
    handler.close()


def sends_datagrams(address):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        assert sender.sendto(b"loss", address) == sender.sendmsg([b"loss"], [], 0, address) == 4
        sender.connect(address)
        sender.send(b"loss")


@either_way
@pytest.mark.parametrize(
    "send",
    [
        mails,
        lambda address: smtplib.SMTP_SSL(*address).sendmail("me@a", "you@b", "done"),
        streams,
        streams_in_a_loop,
        logs,
        sends_datagrams,
        lambda address: socket.create_connection(address).close(),
    ],
)
def test_other_protocols_reach_nobody(send, is_supervised):
    with listener(socket.SOCK_DGRAM if send is sends_datagrams else socket.SOCK_STREAM) as server:
        address = server.getsockname()
        job = training(lambda: send(address))
        report = live_or_supervised(lambda: (send(address), job()), is_supervised)
        assert report.findings == [] and is_untouched(server)
    assert {each["host"] for each in report.held_back} == {"{}:{}".format(*address)}
    assert all(each["file"] == __file__ for each in report.held_back)


def test_a_unix_socket_is_a_server_too(project):
    def send():
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect("db.sock")
            stream.sendall(b"INSERT")

    with listener(path="db.sock") as server:
        assert dry_run(training(send)).held_back and is_untouched(server)
        assert not dry_run(send, allow_hosts=[str(project / "db.sock")]).held_back
        assert not is_untouched(server)


def test_a_connection_from_before_carries_nothing():
    with listener() as server, socket.create_connection(server.getsockname()) as stream:
        peer = server.accept()[0]
        assert dry_run(training(lambda: stream.sendall(b"done"))).held_back
        stream.sendall(b"!")
        assert peer.recv(10) == b"!"
        peer.close()


def test_an_event_loop_from_before_is_guarded_for_the_job(web):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    calls = [("PUT", web.url, b"weights")]
    assert dry_run(lambda: with_aiohttp(calls, True, run=run)).held_back and not web.got
    assert with_aiohttp(calls, True, run=run) == [b'{"id": 7}']
    loop.call_soon_threadsafe(loop.stop)


@pytest.mark.parametrize(
    "pieces",
    [
        [b"PO", b"ST / HT", b"TP/1.1\r\nContent-Length: 0\r\n\r\n"],
        [b"GET / HTTP/1.1\r\n\r\nDELETE /old HTTP/1.1\r\n\r\n"],
        [b"GET / HTTP/1.1\r\nX-HTTP-Method-Override: DELETE\r\n\r\n"],
        [b"GET key\r\nFLUSHALL\r\n"],
    ],
)
def test_a_change_is_found_however_it_is_cut(pieces, web):
    def job():
        with socket.create_connection(web.server_address) as stream:
            for piece in pieces:
                stream.sendall(piece)
            stream.recv(100)

    assert dry_run(job).held_back
    assert web.got in ([], [("GET", "/", b"")] * (b"DELETE /old" in pieces[0]))


def test_a_body_in_chunks_is_held_whole(web):
    def job():
        client = http.client.HTTPConnection(web.host)
        client.request("PUT", "/", iter([b"a", b"GET / HTTP/1.1\r\n\r\n"]))
        assert client.getresponse().status == 200

    assert dry_run(job).findings == [] and not web.connections


@either_way
def test_the_job_s_own_processes_talk_to_each_other(is_supervised):
    def job():
        make_a_model()
        with servers.web() as own, listener(socket.SOCK_DGRAM) as datagrams:
            child = multiprocessing.get_context("fork").Process(target=post, args=(own.url,))
            child.start(), child.join()
            subprocess.run(["curl", "-qs", "-o", os.devnull, "-d", "curl", own.url], check=True)
            assert own.got == [("POST", "/", b"loss"), ("POST", "/", b"curl")]
            sends_datagrams(datagrams.getsockname())
            assert not is_untouched(datagrams)
        with multiprocessing.get_context("fork").Manager() as manager:
            manager.list([1]).append(2)
        assert len(list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1))) == 4

    report = live_or_supervised(job, is_supervised)
    assert report.findings == [] and report.held_back == []


def takes_the_id(url):
    run = json.load(post(url))
    make_a_model()
    return run["id"]


def keeps_none(url):
    scale = json.load(post(url)).get("scale")
    make_a_model()(torch.ones(2))
    return 2 * scale


def splits_the_text(url):
    parts = post(url).read().split(b";")
    return parts[3]


def wants_created(url):
    status = (answer := post(url)).status
    if status != 201:
        sys.exit("not created")
    return answer


def polls(url):
    while json.load(post(url)).get("state") != "done":
        time.sleep(30)


def gets_no_work(url):
    for _ in json.load(post(url)).get("tasks", []):
        make_a_model()


def asks_a_database(url):
    stream = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    stream.sendall(b"*1\r\n$4\r\nPING\r\n")
    data = b""
    while len(data) < 4:
        data += stream.recv(4)


def reads_in_a_worker(url):
    rows = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: int(post(url).read())
    )
    list(rows)


@pytest.mark.parametrize(
    "job",
    [
        takes_the_id,
        keeps_none,
        splits_the_text,
        wants_created,
        polls,
        gets_no_work,
        asks_a_database,
        reads_in_a_worker,
        lambda url: float(post(url).read()),
        lambda url: post(url).headers["Location"].split("/"),
        lambda url: (training(int)(), takes_the_id(url)),
    ],
)
def test_a_job_that_needs_the_answer_is_inconclusive(job, web):
    report = dry_run(lambda: job(web.url))
    (found,) = report.findings
    assert (report.status, found.code, found.file) == ("inconclusive", "held-back", __file__)
    assert f"--allow-host {web.host}" in found.help and not web.connections


@pytest.mark.parametrize(
    "fault",
    [
        lambda: {}["best"],
        lambda: open("missing.pt"),  # noqa: SIM115
        lambda: None + 1,
        lambda: sys.exit("too few rows"),
        lambda: torch.ones(2).cuda() + torch.ones(2),
    ],
)
def test_a_notification_excuses_no_fault(fault, web):
    def job():
        training(lambda: post(web.url))()
        answer = post(web.url)
        assert json.load(answer)["ok"]
        fault()

    assert dry_run(job).status == "failed"


def test_a_fault_that_the_job_reports_is_still_a_fault(web):
    def notifying(work):
        try:
            work()
        except Exception as error:
            post(web.url, str(error).encode())
            raise

    assert dry_run(lambda: notifying(lambda: {}["best"])).status == "failed"


def test_an_upload_to_a_bucket_is_a_notification(web):
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "c"}
    client = library("boto3").client("s3", endpoint_url=web.url, **keys)

    def job():
        for size in (1, 20 << 20):
            client.upload_fileobj(io.BytesIO(bytes(size)), "bucket", "key")
        assert client.get_object(Bucket="bucket", Key="key")["Body"].read() == BYTES
        client.delete_object(Bucket="bucket", Key="key")

    assert dry_run(job).findings == [] and web.got == [("GET", "/bucket/key", b"")]


def test_the_report_shows_no_secret(web):
    url = f"{web.url}/services/T000/aB3dE5gH7jK9mN1pQ3sT5vW7?key=hunter2"
    report = dry_run(lambda: post(url))
    assert report.held_back[0]["what"] == f"POST {web.host}/services/T000/..."


def test_the_patches_are_gone_afterwards(web):
    before = dict(vars(socket.socket)), dict(vars(ssl.SSLSocket)), json.JSONDecoder.decode
    assert dry_run(lambda: takes_the_id(web.url)).status == "inconclusive"
    assert before == (vars(socket.socket), vars(ssl.SSLSocket), json.JSONDecoder.decode)
    assert json.load(post(web.url)) == {"id": 7}


def test_children_and_exit_hooks_send_nothing_from_the_command(web):
    source = f"""
        import subprocess, sys, urllib.request, weakref
        urllib.request.urlopen("{web.url}/" + str(len(sys.argv)), b"")
        weakref.finalize(sys, urllib.request.urlopen, "{web.url}/exit", b"")
        if not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    done = subprocess.run(command(script(source), "--json=-"), capture_output=True, text=True)
    listed = {each["what"].rpartition("/")[2] for each in json.loads(done.stdout)["held_back"]}
    assert done.returncode == 0 and listed == {"1", "2", "exit"} and not web.connections
    subprocess.run(command("train.py", "--allow-host", web.url), check=True, capture_output=True)
    assert len(web.got) == 4


def test_a_function_under_check_sends_nothing(web):
    source = f"""
        import json, os, urllib.request
        from typing import Annotated
        import numpy as np
        from shapespec import Spec
        def logged(x: Annotated[np.ndarray, Spec("float32[B]")]):
            urllib.request.urlopen("{web.url}", b"")
            assert not os.system("rm train.py; curl -qs -d x {web.url}")
        def asks(x: Annotated[np.ndarray, Spec("float32[B]")]):
            return json.load(urllib.request.urlopen("{web.url}", b""))["id"]
    """
    words = [sys.executable, "-m", "shapespec", "check", script(source)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert "1 checked" in done.stdout and "1 skipped" in done.stdout and not web.connections
    assert os.path.exists("train.py")
