"""The services as separate programs, as in a cluster."""

import time

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import assert_balanced, rows, summary, until

from headrace.v1.buffer_pb2 import GetLedgerRequest
from headrace.v1.buffer_pb2_grpc import BufferServiceStub

SERVICES = {"gateway": "Play", "collector": "Play", "learner": "Learner", "buffer": "Buffer"}
pytestmark = pytest.mark.usefixtures("empty_redis")


@pytest.fixture
def start(processes, redis_url, tmp_path):
    def start(name, *flags):
        buffers, collectors = "buffer buffer2", "collector collector2"
        arguments, peers = {
            "gateway": ([], {"buffer": buffers, "collector": collectors}),
            "collector": ([], {"buffer": buffers, "learner": "learner"}),
            "learner": (["cartpole", "--run-dir", tmp_path, "--resume", *flags], {"buffer": buffers}),
            "buffer": ([], {}),
        }[name.rstrip("2")]
        return processes.serve(name, *arguments, env={"HEADRACE_REDIS_URL": redis_url}, **peers)

    return start


def goes_on(run):
    seen = len(rows(run))
    until(lambda: len(rows(run)) > seen + 2)


def drain(process):
    process.terminate()
    assert process.wait(30) == 0
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("order", [list(SERVICES), pytest.param(list(SERVICES)[::-1], marks=pytest.mark.slow)])
def test_services_start_in_any_order_with_health_and_reflection(processes, start, tmp_path, order):
    running = {}
    for name in order:
        running[name] = start(name, *(["--stop.updates", 5] if name == "learner" else []))
        channel, service = processes.channel(name), f"headrace.v1.{SERVICES[name]}Service"
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert status.status == health_pb2.HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert service in reflection.get_services()
        assert reflection.FindFileContainingSymbol(service).package == "headrace.v1"
    assert running.pop("learner").wait(90) == 0
    assert summary(tmp_path)["updates"] == 5
    for process in running.values():
        assert process.poll() is None
        drain(process)


@pytest.mark.slow
def test_each_tier_can_be_replaced_while_the_run_goes_on_and_a_drain_loses_nothing(processes, start, tmp_path):
    running = {name: start(name, *(["--stop.seconds", 600] if name == "learner" else [])) for name in SERVICES}
    goes_on(tmp_path)
    for name in "buffer", "collector", "gateway":
        start(f"{name}2")
        processes.channel(f"{name}2")
        drain(running[name])
        goes_on(tmp_path)
    drain(running["learner"])
    interrupted = summary(tmp_path)
    assert interrupted["stop_reason"] == "interrupted"
    assert not interrupted["ledger"]["dropped"].keys() - {"stale"}

    # The others wait for a learner, and follow it to its new config and to the run's end.
    updates = interrupted["updates"] + 20
    assert start("learner", "--stop.updates", updates, "--env.count", 8).wait(90) == 0
    assert summary(tmp_path)["updates"] == updates
    assert_balanced(summary(tmp_path)["ledger"])
    buffer = BufferServiceStub(processes.channel("buffer2"))
    until(lambda: not buffer.GetLedger(GetLedgerRequest()).ledger.leased)
    quiet = buffer.GetLedger(GetLedgerRequest())
    time.sleep(0.5)
    assert buffer.GetLedger(GetLedgerRequest()) == quiet


@pytest.mark.slow
def test_training_goes_on_after_a_collector_is_killed(start, tmp_path):
    running = {name: start(name, *(["--stop.seconds", 600] if name == "learner" else [])) for name in SERVICES}
    goes_on(tmp_path)
    running["collector"].kill()
    start("collector2")
    goes_on(tmp_path)
    assert_balanced(rows(tmp_path)[-1]["ledger"])
