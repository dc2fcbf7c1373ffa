"""Ray Serve and Ray Data on a cluster of two nodes, both on loopback. It needs the `ray` extra."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import manual
import openai
import psutil
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster
from serving import Clients, wait_for
from tiny_model import write_model

import bitmill
import bitmill.ray
from bitmill.server import hosting

SETTINGS = {"temperature": 0.9, "seed": 1, "max_tokens": 100}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        ray.init(address=cluster.address, log_to_driver=False)
        yield str(write_model(tmp_path_factory.mktemp("model")))
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_dataset_gets_the_librarys_answers(folder):
    prompts = [f"Question {number}" for number in range(20)]
    dataset = ray.data.from_items([{"prompt": each} for each in [*prompts, "a" * 9999]], override_num_blocks=4)
    rows = {row["prompt"]: row for row in bitmill.ray.complete(dataset, folder, workers=2, **SETTINGS).take_all()}
    for prompt, done in zip(
        prompts, bitmill.load(folder, kernel="dot").complete_many(prompts, **SETTINGS), strict=True
    ):
        assert (rows[prompt]["text"], list(rows[prompt]["token_ids"])) == (done.text, done.token_ids)
        assert (rows[prompt]["error"], json.loads(rows[prompt]["tool_calls"])) == (None, [])
    assert "context" in rows["a" * 9999]["error"]


def start_serve():
    with hosting.listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    return port


def test_the_manuals_example(folder):
    port = start_serve()
    try:
        assert len(manual.run(manual.examples("docs/serving.md", model=folder)[-1])["rows"]) == 2
        assert Clients(f"http://127.0.0.1:{port}").openai.models.list().data[0].id == folder
    finally:
        serve.shutdown()


@pytest.fixture(scope="module")
def clients(folder):
    port = start_serve()
    serve.run(bitmill.ray.create_app(folder, api_key="key"))
    yield Clients(f"http://127.0.0.1:{port}", "key")
    serve.shutdown()


def replicas():
    details = serve.context._get_global_client().get_serve_details()
    return details["applications"]["default"]["deployments"]["Replica"]["replicas"]


def test_the_turns_of_a_chat_meet_their_cache(clients, folder):
    assert len({replica["node_id"] for replica in replicas()}) == 2
    for number in range(8):
        chat = [{"role": "user", "content": f"{number} is a number, and this is a chat about it."}]
        first = clients.anthropic.messages.create(model=folder, messages=chat, max_tokens=1).usage
        chat += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on."}]
        second = clients.anthropic.messages.create(model=folder, messages=chat, max_tokens=1).usage
        assert second.cache_read_input_tokens >= first.input_tokens + first.cache_read_input_tokens


def test_the_gateway_has_the_servers_guards(clients):
    key = {"x-api-key": "key"}
    tries = [{}, key | {"host": "evil.test"}, key | {"origin": "https://evil.test"}, key]
    assert [clients.http.get("/v1/models", headers=headers).status_code for headers in tries] == [401, 403, 403, 200]
    assert clients.post("completions", {}, headers=key).json()["error"]["param"] == "prompt"


def test_a_killed_replica_loses_no_request_that_had_not_begun(clients, folder):
    def ask(number):
        fields = {"model": folder, "prompt": prompts[number], "extra_body": {"ignore_eos": True}} | SETTINGS
        answer = clients.openai.completions.create(**fields, stream=bool(number % 2))
        texts = []
        try:
            texts += (chunk.choices[0].text for chunk in (answer if number % 2 else [answer]))
        except openai.APIError as error:
            assert texts and "replica" in str(error)
            return None
        return "".join(texts)

    prompts = [f"Question {number}" for number in range(60)]
    victim = psutil.Process(replicas()[0]["pid"])
    before = victim.cpu_times().user
    with ThreadPoolExecutor(40) as pool:
        answers = pool.map(ask, range(len(prompts)))
        wait_for(lambda: victim.cpu_times().user > before + 0.3)
        victim.kill()
        found = list(answers)
    expected = bitmill.load(folder, kernel="dot").complete_many(prompts, raw=True, ignore_eos=True, **SETTINGS)
    assert all(text in (None, done.text) for text, done in zip(found, expected, strict=True))
    assert found.count(None) <= 16 and None not in found[::2]
