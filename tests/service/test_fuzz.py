"""Generated requests, from the OpenAPI schema and for our own parsers."""

import json

import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, save

from tests.service.harness import FUZZ_SCALE
from tests.service.test_formats import build_safetensors

numbers = st.integers(-3, 9) | st.sampled_from([1 << 31, (1 << 62) + 1, 1 << 63, -(1 << 63), 10**400])
scalars = numbers | st.floats() | st.none() | st.booleans() | st.sampled_from(["", "F32", "nan", "0,1", "\ud800"])
arbitrary_json = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner)
)
sizes = st.lists(numbers, max_size=4)


def generate_objects(**fields):
    """Generate objects with these fields, any of which may be missing or arbitrary."""
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries(
        {}, optional={k: v | arbitrary_json for k, v in fields.items()}
    )


view_steps = st.one_of(
    generate_objects(slice=st.lists(st.lists(numbers | st.none(), min_size=2, max_size=3), max_size=3)),
    generate_objects(permute=sizes),
    generate_objects(reshape=sizes),
    generate_objects(broadcast=sizes),
    generate_objects(tile=generate_objects(shape=sizes, index=numbers)),
    generate_objects(partition=generate_objects(grid=sizes, index=numbers)),
    generate_objects(strided=generate_objects(shape=sizes, strides=sizes, offset=numbers)),
)


@pytest.fixture(scope="module")
def fuzzed_service(low_limit_service):
    (before,) = low_limit_service.list_workers()
    yield low_limit_service
    assert low_limit_service.list_workers()[0]["pid"] == before["pid"]


def post_and_check(service, route, body):
    response = service.http.post(route, content=body)
    assert response.status_code == 200 or (
        response.status_code < 500 and response.json().keys() == {"error", "code"}
    ), response.text
    return response


@settings(max_examples=200 * FUZZ_SCALE)
@given(
    st.dictionaries(
        st.sampled_from(["x", "y", "__metadata__"]),
        generate_objects(dtype=st.sampled_from(["F32", "U8", "BOOL"]), shape=sizes, data_offsets=sizes)
        | generate_objects(request=scalars),
    )
    | arbitrary_json,
    st.binary(max_size=16),
)
def test_safetensors_headers(fuzzed_service, header, data):
    post_and_check(fuzzed_service, "/v1/copy", build_safetensors(header, data))


@settings(max_examples=200 * FUZZ_SCALE)
@given(
    generate_objects(dtype=st.sampled_from(["bf16", "int8", "bool", "e4m3", "int64"]), shape=sizes, data=arbitrary_json)
    | arbitrary_json
)
def test_json_tensors(fuzzed_service, x):
    post_and_check(fuzzed_service, "/v1/copy", json.dumps({"x": x}))


@settings(max_examples=200 * FUZZ_SCALE)
@given(st.lists(view_steps, max_size=3))
def test_a_view_never_reaches_outside_its_tensor(fuzzed_service, view):
    request = json.dumps({"x": {"body": "x", "view": view}})
    response = post_and_check(
        fuzzed_service, "/v1/copy", save({"x": np.full((4, 6), 0x5A5A5A5A, "i4")}, {"request": request})
    )
    assert response.status_code != 200 or (load(response.content)["out"] == 0x5A5A5A5A).all()


def test_the_openapi_schema(fuzzed_service):
    config = schemathesis.Config.from_dict({"generation": {"mode": "all"}})
    schema = schemathesis.openapi.from_dict(fuzzed_service.http.get("/openapi.json").json(), config=config)
    schema.validate()
    checks = schemathesis.checks
    enabled_checks = [checks.not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]

    @settings(max_examples=100 * FUZZ_SCALE)
    @given(st.one_of([schema.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    def check_case(case):
        case.call_and_validate(base_url=fuzzed_service.url, checks=enabled_checks)

    check_case()
