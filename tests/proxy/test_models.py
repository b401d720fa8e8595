"""Each request goes to a replica that serves its model, and a stored response stays with its replica."""

import json

import pytest

from tests.support.http_client import get, post
from tests.support.scripted_replica import CHAT, STREAM_HEAD, build_chat, encode_chunk

PROXY_SETTINGS = {
    "names": {"a": {"models": ["m"]}, "b": {"models": ["m", "adapter"]}, "c": {"models": ["whisper"]}},
    "policy": "round_robin",
}
RESPONSES = "/v1/responses"


def get_serving_replicas(proxy, path, body, headers=None):
    return {post(proxy.url + path, body, headers).headers["X-Router-Replica"] for _ in range(6)}


def emulate_store(replica, *ids):
    """Scripts `replica` to store the responses `ids`, and to give each new response `ids[0]`."""

    def handle_call(call):
        if call.target != RESPONSES:
            return call.send_json(status=200 if call.target.split("/")[3] in ids else 404)
        if json.loads(call.body).get("stream"):
            created = json.dumps({"response": {"id": ids[0]}, "type": "response.created"}).encode()
            pieces = [
                b"data: " + created[:22],
                created[22:] + b"\n\n",
                b'data: {"type": "response.completed"}\n\n',
                b"",
            ]
            return call.send(STREAM_HEAD + b"".join(map(encode_chunk, pieces)))
        return call.send_json({"id": ids[0], "output": [{"id": "msg_1"}]})

    replica.script = handle_call


def test_model_list_is_the_union(proxy):
    assert [entry["id"] for entry in get(f"{proxy.url}/v1/models").json()["data"]] == [
        "m",
        "adapter",
        "whisper",
    ]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages/count_tokens", "/v1/embeddings", "/tokenize"])
def test_request_goes_only_where_its_model_or_adapter_is(proxy, path):
    assert get_serving_replicas(proxy, path, build_chat()) == {"a", "b"}
    assert get_serving_replicas(proxy, path, build_chat(model="adapter")) == {"b"}
    assert get_serving_replicas(proxy, path, {"messages": []}) == {"a", "b", "c"}


@pytest.mark.parametrize(
    "body",
    [
        b'{"model": "adapter", "temperature": NaN}',
        b'{"model": "adapter", "messages": [{"role": "user", "content": "half a pair: \\ud83d"}]}',
        b'{"model": "m", "mod\\u0065l": "adapter"}',
        '{"model": "adapter"}'.encode("utf-8-sig"),
        '{"model": "adapter"}'.encode("utf-16"),
        json.dumps(build_chat("x" * (2 << 20), model="adapter")).encode(),
    ],
    ids=["NaN", "surrogate", "twice", "byte-order mark", "UTF-16", "large"],
)
def test_model_is_read_as_the_replica_will_read_it(proxy, body):
    assert get_serving_replicas(proxy, CHAT, body) == {"b"}
    assert proxy.b.calls[0].body == body


@pytest.mark.parametrize("audio_bytes", [100, 2 << 20])
def test_upload_goes_by_the_model_in_its_form(proxy, audio_bytes):
    body = (
        b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n%b\r\n'
        b'--edge\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n--edge--\r\n'
    ) % bytes(audio_bytes)
    form = {"Content-Type": "multipart/form-data; boundary=edge"}
    assert get_serving_replicas(proxy, "/v1/audio/transcriptions", body, form) == {"c"}
    assert proxy.c.calls[0].body == body


@pytest.mark.parametrize("stream", [False, True])
def test_follow_up_goes_to_the_replica_that_stored_the_response(proxy, stream):
    for name in "ab":
        emulate_store(proxy.replicas[name], f"resp_{name}{stream}")
    owner = post(proxy.url + RESPONSES, {"model": "m", "stream": stream}).headers["X-Router-Replica"]
    stored = f"resp_{owner}{stream}"
    assert get_serving_replicas(proxy, RESPONSES, {"model": "m", "previous_response_id": stored}) == {owner}
    assert get_serving_replicas(proxy, f"{RESPONSES}/{stored}/cancel", None) == {owner}
    headers = get(f"{proxy.url}{RESPONSES}/{stored}?stream=true").headers
    assert (headers["X-Router-Replica"], headers["X-Router-Reason"]) == (owner, "pinned")
    assert [name for name, replica in proxy.replicas.items() if replica.calls] == [owner]


def test_response_from_before_the_routers_start_is_searched_for(proxy):
    for replica in proxy.replicas.values():
        emulate_store(replica, "resp_new")
    emulate_store(proxy.b, "resp_new", "resp_old")
    assert get_serving_replicas(proxy, RESPONSES, {"model": "m", "previous_response_id": "resp_old"}) == {"b"}
    assert [call.method for call in proxy.a.calls] == ["GET"]
    response = post(proxy.url + RESPONSES, {"model": "m", "previous_response_id": "resp_none"})
    assert response.status == 404
    assert response.json()["error"]["message"] == "No replica stores a response with the ID 'resp_none'."


def test_pinned_request_is_not_retried_on_another_replica(proxy):
    emulate_store(proxy.b, "resp_busy")
    post(proxy.url + RESPONSES, {"model": "adapter"})
    proxy.b.script = lambda call: call.send_json(status=503)
    assert post(proxy.url + RESPONSES, {"model": "m", "previous_response_id": "resp_busy"}).status == 503
    assert not proxy.a.calls
