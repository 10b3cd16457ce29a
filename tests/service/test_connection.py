"""HTTP/1.1 as clients and proxies use it, and clients that stall."""

import gzip
import time
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load, save

from tests.service.harness import FUZZ_SCALE, read_memory_bytes, wait_until
from tests.service.raw import RawSocketClient, build_copy_request, build_request_head, make_random_matrix

MIB = 1 << 20


def encode_chunked(body, size):
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n"


def test_one_connection_carries_requests_of_every_size(service):
    with RawSocketClient(service) as client:
        for seed, nbytes in enumerate([1024, 8 * MIB, 0, 63 << 10, 64 << 10, 65 << 10, MIB, 1024]):
            client.send(build_copy_request(x := make_random_matrix(nbytes, seed)))
            assert_array_equal(client.read_response().out, x)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 60, 70]), st.sampled_from(["plain", "chunked", "rejected"])), max_size=4),
    st.lists(st.floats(0, 1), max_size=5),
)
def test_pipelined_requests_are_answered_in_order_however_they_are_split(service, kinds, split_fractions):
    matrices, stream = [make_random_matrix(kib << 10, seed) for seed, (kib, _) in enumerate(kinds)], b""
    for x, (_, kind) in zip(matrices, kinds, strict=True):
        if kind == "chunked":
            trailer = b"Origin: http://trailer.example\r\n\r\n"
            stream += (
                build_request_head("/v1/copy", Transfer_Encoding="chunked")
                + encode_chunked(save({"x": x}), 5000)
                + trailer
            )
        else:
            stream += build_copy_request(x, "-no-such-route" * (kind == "rejected"))
    bounds = sorted([0, *(int(fraction * len(stream)) for fraction in split_fractions), len(stream)])
    with RawSocketClient(service) as client:
        for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
            client.send(stream[start:end])
            time.sleep(0.002)
        for x, (_, kind) in zip(matrices, kinds, strict=True):
            response = client.read_response()
            assert response.status == 404 if kind == "rejected" else np.array_equal(response.out, x)


def test_pipelined_requests_do_not_accumulate_in_the_service(low_limit_service):
    """Every request waits for the worker, so a service without backpressure would have time to read ahead."""
    request = build_request_head("/v1/copy", Transfer_Encoding="chunked", X_Request_Id="sleep-0.002")
    request += encode_chunked(b'{"x": 1}', 8) + b"\r\n"
    (pid,) = low_limit_service.list_pids("tilewire.api")
    with RawSocketClient(low_limit_service) as client:
        client.socket.settimeout(1)
        before = read_memory_bytes(pid, "RssAnon")
        with suppress(TimeoutError):
            client.send(request * 200_000)
        assert client.read_response().status == 200
        assert read_memory_bytes(pid, "RssAnon") - before < 8 * MIB
    wait_until(lambda: not low_limit_service.list_workers()[0]["queued"])


@settings(max_examples=150 * FUZZ_SCALE)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 4), st.binary(max_size=4)), min_size=1), st.booleans())
def test_a_corrupted_request_never_fails_the_service(service, edits, is_chunked):
    body = save({"x": np.ones(3, "f4")})
    plain = build_request_head("/v1/copy?permute=0", len(body)) + body
    request = bytearray(
        build_request_head("/v1/copy", Transfer_Encoding="chunked") + encode_chunked(body, 40) if is_chunked else plain
    )
    for offset, removed, inserted in edits[:3]:
        request[offset : offset + removed] = inserted
    with RawSocketClient(service, request + b"\r\n") as client, suppress(ConnectionError, TimeoutError):
        client.socket.settimeout(0.02)
        assert client.read_response().status < 500
    assert '"error"' not in service.read_log_text()


def test_a_chunked_body_grows_around_other_bodies(service):
    x, other = make_random_matrix(6 * MIB), build_copy_request(y := make_random_matrix(MIB, 1))
    stream = (
        build_request_head("/v1/copy", Transfer_Encoding="chunked") + encode_chunked(save({"x": x}), 100_000) + b"\r\n"
    )
    with RawSocketClient(service, stream[:MIB]) as growing, RawSocketClient(service, other[:-1]) as other_client:
        time.sleep(0.1)
        growing.send(stream[MIB:])
        assert_array_equal(growing.read_response().out, x)
        other_client.send(other[-1:])
        assert_array_equal(other_client.read_response().out, y)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_compressed_bodies(service, encoding, compress):
    x, headers = make_random_matrix(2 * MIB) % 3, {"Content-Encoding": encoding}
    body = compress(save({"x": x}), 1)
    assert_array_equal(load(service.http.post("/v1/copy", content=body, headers=headers).content)["out"], x)
    for invalid_body in (body[:-9], body + b"more", b"plain text"):
        assert service.http.post("/v1/copy", content=invalid_body, headers=headers).status_code == 400


def compress_raw_deflate(data):
    return zlib.compress(data, wbits=-zlib.MAX_WBITS)


def split_into_members(data, *offsets):
    return [gzip.compress(data[start:end], 1) for start, end in pairwise([0, *offsets, len(data)])]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", lambda data: b"".join(split_into_members(data, 100))),
        ("gzip", lambda data: b"".join(split_into_members(data, 0, 1, 1, 1 + (1 << 18), len(data)))),
        ("x-gzip", lambda data: bytes(9).join([*split_into_members(data, 5000), b""])),
        ("identity, GZIP", gzip.compress),
        ("deflate", compress_raw_deflate),
    ],
    ids=["two-members", "empty-members", "zero-padding", "coding-list", "raw-deflate"],
)
@pytest.mark.parametrize("chunk_bytes", [3, MIB])
def test_every_valid_form_of_a_compressed_body_is_accepted(service, encoding, compress, chunk_bytes):
    x = np.arange(150_000, dtype=np.int32) // 1000
    request = build_request_head("/v1/copy", Transfer_Encoding="chunked", Content_Encoding=encoding)
    with RawSocketClient(service, request + encode_chunked(compress(save({"x": x})), chunk_bytes) + b"\r\n") as client:
        assert_array_equal(client.read_response().out, x)


def test_every_gzip_member_is_validated_and_counts_against_the_limit(low_limit_service):
    def post_gzip(body):
        return low_limit_service.http.post("/v1/copy", content=body, headers={"Content-Encoding": "gzip"}).status_code

    first, second = split_into_members(b'{"x": [1]}', 5)
    assert [post_gzip(body) for body in (first + second, first + second[:-1], first + second + b"\x1f")] == [
        200,
        400,
        400,
    ]
    assert post_gzip(gzip.compress(bytes(MIB), 1) * 33) == 413


def test_expect_continue_is_answered_before_the_body(service):
    body = save({"x": (x := make_random_matrix(2 * MIB))})
    with RawSocketClient(service, build_request_head("/v1/copy", len(body), Expect="100-continue")) as client:
        assert client.read_response().status == 100
        client.send(body)
        assert_array_equal(client.read_response().out, x)


def test_an_error_is_sent_instead_of_continue(service):
    with RawSocketClient(service, build_request_head("/v1/copy", 1 << 40, Expect="100-continue")) as client:
        assert client.read_response().status == 413
        assert client.is_closed()


@pytest.mark.parametrize("nbytes", [1024, MIB])
def test_an_http2_upgrade_is_ignored(service, nbytes):
    request = build_copy_request(x := make_random_matrix(nbytes), Connection="Upgrade, HTTP2-Settings", Upgrade="h2c")
    with RawSocketClient(service, request) as client:
        assert_array_equal(client.read_response().out, x)


def test_http_1_0_gets_its_whole_response_and_then_eof(service):
    with RawSocketClient(
        service, build_copy_request(x := make_random_matrix(8 * MIB)).replace(b"HTTP/1.1", b"HTTP/1.0", 1)
    ) as client:
        assert_array_equal(client.read_response().out, x)
        assert client.is_closed()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 this is not HTTP", 400),
        (build_request_head("/v1/copy", 2, Transfer_Encoding="chunked"), 400),
        (build_request_head("/v1/copy", Transfer_Encoding="chunked") + b"zz\r\n", 400),
        (build_request_head("/v1/copy", 0, Padding="x" * 200_000), 413),
    ],
    ids=["not-http", "two-lengths", "bad-chunk", "long-head"],
)
def test_a_malformed_stream_is_rejected_and_closed(service, request_bytes, status):
    with RawSocketClient(service, request_bytes) as client:
        response = client.read_response()
        assert (response.status, bool(response.error)) == (status, True)
        assert client.is_closed()


def test_a_slow_reader_gets_its_own_bytes_while_others_reuse_the_arena(low_limit_service):
    x, received = make_random_matrix(12 * MIB), b""
    with (
        RawSocketClient(low_limit_service, build_copy_request(x), receive_buffer=1 << 16) as slow,
        RawSocketClient(low_limit_service) as busy,
    ):
        length = int(slow.read_head()[1]["content-length"])
        # For longer than the stall timeout, which must not apply to a reader that makes progress.
        for seed in range(1, 9):
            busy.send(build_copy_request(y := make_random_matrix(12 * MIB, seed)))
            assert_array_equal(busy.read_response().out, y)
            received += slow.file.read(1 << 17)
            time.sleep(0.3)
        assert_array_equal(load(received + slow.file.read(length - len(received)))["out"], x)


def test_a_stalled_upload_gets_408_and_frees_its_block(low_limit_service):
    request = build_copy_request(x := make_random_matrix(30 * MIB))
    with RawSocketClient(low_limit_service, build_request_head("/v1/copy", 30 * MIB, Expect="100-continue")) as stalled:
        assert stalled.read_response().status == 100  # Its block is now reserved, so the next request cannot take it.
        stalled.send(bytes(MIB))
        wait_until(lambda: low_limit_service.http.post("/v1/copy", content=bytes(20 * MIB)).status_code == 429)
        response = stalled.read_response()
        assert (response.status, "--stall-timeout-s" in response.error) == (408, True)
        with RawSocketClient(low_limit_service, request) as client:
            assert_array_equal(client.read_response().out, x)


@pytest.mark.parametrize(
    "start", [b"POST /v1/copy HTTP/1.1\r\nSlow: ", build_request_head("/v1/copy", 1000)], ids=["head", "body"]
)
def test_very_slow_sending_counts_as_a_stall(low_limit_service, start):
    with RawSocketClient(low_limit_service, start) as client, pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(600):
            client.send(b"x")
            time.sleep(0.05)


def test_a_truncated_upload_never_runs_and_frees_its_block(low_limit_service, job_log_path):
    request = build_copy_request(x := make_random_matrix(30 * MIB), X_Request_Id="truncated-upload")
    RawSocketClient(low_limit_service, request[:-1]).close()
    response = wait_until(
        lambda: (r := low_limit_service.http.post("/v1/copy", content=save({"x": x}))).status_code != 429 and r
    )
    assert_array_equal(load(response.content)["out"], x)
    assert "truncated-upload" not in job_log_path.read_text()


def test_a_stalled_reader_is_disconnected_and_frees_its_block(low_limit_service):
    request = build_copy_request(x := make_random_matrix(30 * MIB))
    with RawSocketClient(low_limit_service, request, receive_buffer=1 << 16) as stalled:
        stalled.read_head()
        # Two such responses do not fit, so this one waits for the stall timeout.
        with RawSocketClient(low_limit_service, request) as client:
            assert_array_equal(client.read_response().out, x)
        with suppress(ConnectionError):
            assert len(stalled.file.read()) < x.nbytes
