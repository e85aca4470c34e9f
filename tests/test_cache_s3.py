"""The compile cache in a bucket, on an S3 server on loopback."""

import json
import os
import shutil
import socket
import threading
import uuid
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from moto.server import ThreadedMotoServer

import commands
import models
import schwann
from mock_hub import Responder, running
from models import assert_close, random

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_SESSION_TOKEN": "session-token"}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(endpoint, own_cache, monkeypatch):
    name = uuid.uuid4().hex
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    settings = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    # With a bucket, the local copies go to the usual folder.
    places = {"SCHWANN_CACHE_URL": f"s3://{name}/our team/cache", "XDG_CACHE_HOME": str(own_cache)}
    for variable, value in (KEYS | settings | places).items():
        monkeypatch.setenv(variable, value)
    return boto3.Session().resource("s3").create_bucket(Bucket=name)


def inspect(model):
    """What the cache did, and its warnings."""
    result = commands.execute("inspect", model, "--json")
    assert result.returncode == 0, result.stderr
    assert "Signature" not in result.stderr and "session-token" not in result.stderr
    return commands.cache_outcome(json.loads(result.stdout)), result.stderr


@pytest.mark.parametrize("width", [48, 3072], ids=["whole", "in parts"])
def test_a_second_process_with_an_empty_local_cache_gets_a_hit(bucket, own_cache, width):
    path, inputs = models.perceptron("model.onnx", width=width), {"x": random(3, width)}
    assert inspect(path) == ("stored", "")
    [stored] = bucket.objects.all()
    assert stored.key.startswith("our team/cache/")
    shutil.rmtree(own_cache)
    assert inspect(path) == ("hit", "")
    [copy] = own_cache.glob("schwann/*.schwann")
    assert copy.read_bytes() == stored.get()["Body"].read()
    assert_close(schwann.compile(path).run(inputs), models.reference(path, inputs))


def test_a_damaged_or_missing_object_is_replaced(bucket, own_cache, perceptron):
    inspect(perceptron)
    [stored] = bucket.objects.all()
    whole = stored.get()["Body"].read()
    stored.put(Body=whole[:5000])
    shutil.rmtree(own_cache)
    outcome, warnings = inspect(perceptron)
    assert outcome == "stored" and "truncated" in warnings and stored.get()["Body"].read() == whole
    stored.delete()
    commands.succeeds("compile", perceptron, "--cache-only")
    assert stored.get()["Body"].read() == whole


def test_listing_and_cleaning_touch_only_its_own_objects(bucket, perceptron):
    inspect(perceptron)
    others = ["our team/cache/notes.schwann", f"our team/cache/deeper/{'0' * 64}.schwann", f"{'0' * 64}.schwann"]
    for key in others:
        bucket.put_object(Key=key, Body=b"mine")
    commands.succeeds("cache", "clean")
    report = commands.report("cache", "ls")
    assert (len(report["folder"]["entries"]), len(report["bucket"]["entries"])) == (0, 1)
    assert report["bucket"]["entries"][0]["age_seconds"] < commands.TIMEOUT
    commands.succeeds("cache", "clean", "--bucket")
    assert {stored.key for stored in bucket.objects.all()} == set(others)


def test_a_bucket_that_is_missing_or_unreachable_costs_one_warning(bucket, perceptron, monkeypatch):
    bucket.delete()
    outcome, warnings = inspect(perceptron)
    assert outcome == "stored" and "NoSuchBucket" in warnings
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        outcome, warnings = inspect(models.perceptron("other.onnx", seed=5))
        assert outcome == "stored" and len(warnings.splitlines()) == 1 and "cannot use the cache at s3://" in warnings
        assert inspect(perceptron) == ("hit", "")
        assert "cannot use the cache" in commands.fails("cache", "ls")
        assert "cannot use the cache" in commands.fails("compile", perceptron, "--cache-only")


def test_the_metadata_service_is_asked_only_if_the_user_says_so(bucket, perceptron, monkeypatch):
    asked = []

    class Service(BaseHTTPRequestHandler):
        def answer(self):
            asked.append((self.command, self.path.rsplit("/", 1)[1], self.headers["x-aws-ec2-metadata-token"]))
            keys = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write({"token": "pass", "": "worker", "worker": json.dumps(keys)}[asked[-1][1]].encode())

        do_GET = do_PUT = answer

    with HTTPServer(("127.0.0.1", 0), Service) as service:
        threading.Thread(target=service.serve_forever).start()
        try:
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{service.server_port}")
            for variable in KEYS:
                monkeypatch.delenv(variable)
            inspect(perceptron)
            assert asked == []
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
            assert inspect(models.perceptron("other.onnx", seed=5)) == ("stored", "")
            assert asked == [("PUT", "token", None), ("GET", "", "pass"), ("GET", "worker", "pass")]
        finally:
            service.shutdown()


@contextmanager
def gateway(endpoint, monkeypatch, intercept):
    """Stands before the S3 server, and gives the requests that it sees. `intercept` may answer one, and returns true."""
    requests = []

    class Gateway(Responder):
        def relay(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.query = parse_qs(urlsplit(self.path).query)
            requests.append(self)
            if not intercept(self):
                connection = HTTPConnection(urlsplit(endpoint).netloc)
                connection.request(self.command, self.path, self.body, dict(self.headers))
                reply = connection.getresponse()
                self.answer(reply.status, {"ETag": reply.headers["ETag"]}, reply.read())

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with running(HTTPServer(("127.0.0.1", 0), Gateway)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield requests


def test_each_request_of_an_upload_in_parts_is_tried_again(bucket, endpoint, monkeypatch):
    failed = set()

    def slow_down(request):
        if (request.command, request.path) not in failed:
            failed.add((request.command, request.path))
            return request.answer(200 if b"<Part>" in request.body[:200] else 503, body=b"<Code>SlowDown</Code>")

    with gateway(endpoint, monkeypatch, slow_down):
        assert inspect(models.perceptron("model.onnx", width=3072)) == ("stored", "")
    assert len(failed) >= 5 and len(list(bucket.objects.all())) == 1


def test_a_cut_download_is_tried_again(bucket, endpoint, own_cache, perceptron, monkeypatch):
    inspect(perceptron)
    shutil.rmtree(own_cache)

    def cut_first(request):
        return len(requests) == 1 and request.answer(200, {"Content-Length": 5000}, bytes(99))

    with gateway(endpoint, monkeypatch, cut_first) as requests:
        assert inspect(perceptron) == ("hit", "")


def test_a_bucket_in_another_region_says_which(bucket, endpoint, perceptron, monkeypatch):
    with gateway(endpoint, monkeypatch, lambda request: request.answer(301, {"x-amz-bucket-region": "eu-north-1"})):
        assert "set AWS_REGION=eu-north-1" in inspect(perceptron)[1]


def test_a_web_identity_gives_the_keys(bucket, endpoint, perceptron, monkeypatch):
    for variable in KEYS:
        monkeypatch.delenv(variable)
    Path("token").write_text("a+token/of=kubernetes\n")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/cache")
    with gateway(endpoint, monkeypatch, lambda request: False) as requests:
        assert inspect(perceptron) == ("stored", "")
    exchange, *signed = requests
    assert parse_qs(exchange.body.decode())["WebIdentityToken"] == ["a+token/of=kubernetes"]
    assert [request.query["X-Amz-Credential"][0][:4] for request in signed] == ["ASIA"] * 2


@pytest.mark.parametrize(("year", "times_asked"), [(2100, 1), (2000, 2)], ids=["lasting", "expiring"])
def test_a_container_gives_the_keys(bucket, endpoint, perceptron, monkeypatch, year, times_asked):
    keys = {"AccessKeyId": "task", "SecretAccessKey": "s", "Token": "t", "Expiration": f"{year}-01-01T00:00:00Z"}

    def serve_keys(request):
        return request.path == "/keys" and request.answer(200, body=json.dumps(keys).encode())

    for variable in KEYS:
        monkeypatch.delenv(variable)
    Path("token").write_text("of-the-pod\n")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token")
    with gateway(endpoint, monkeypatch, serve_keys) as requests:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", os.environ["AWS_ENDPOINT_URL"] + "/keys")
        assert inspect(perceptron) == ("stored", "")
    assert [each.headers["Authorization"] for each in requests if each.path == "/keys"] == ["of-the-pod"] * times_asked
    assert requests[-1].query["X-Amz-Credential"][0].startswith("task/")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SCHWANN_CACHE_URL", "s3://key:SECRET@bucket/cache"),
        ("SCHWANN_CACHE_URL", "https://key:SECRET@localhost/cache"),
        ("SCHWANN_CACHE_URL", "s3://absent/cache?secret=SECRET"),
        ("AWS_ENDPOINT_URL", "ftp://key:SECRET@localhost"),
    ],
)
def test_errors_hold_no_password(bucket, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    result = commands.execute("cache", "ls")
    assert result.returncode != 0 and "SECRET" not in result.stdout + result.stderr
