"""Two buffer processes on one Redis, through gRPC."""

import time

import grpc
import pytest

from headrace.v1 import buffer_pb2 as pb
from headrace.v1.buffer_pb2_grpc import BufferServiceStub
from headrace.v1.play_pb2 import Episode

pytestmark = pytest.mark.usefixtures("empty_redis")


@pytest.fixture(scope="module")
def buffers(shared_processes, redis_url):
    for name in "buffer1", "buffer2":
        shared_processes.serve(name, env={"HEADRACE_REDIS_URL": redis_url})
    return [BufferServiceStub(shared_processes.channel(name)) for name in ("buffer1", "buffer2")]


def register(buffer, **fields):
    return buffer.Register(pb.RegisterRequest(**{"run_id": "a", "config": "{}", "batch_items": 2} | fields))


def ticket(name):
    return pb.Ticket(producer=name, sequence=0)


def admit(buffer, name, items=2):
    return buffer.Admit.future(pb.AdmitRequest(ticket=ticket(name), items=items, stream=name), timeout=30)


def put(buffer, name, version=0, **fields):
    return buffer.Put(pb.PutRequest(ticket=ticket(name), version=version, block=name.encode(), **fields)).stored


def take(buffer, version, epoch=1):
    portions = buffer.Take(pb.TakeRequest(epoch=epoch, version=version), timeout=30).portions
    return [(portion.block.decode(), portion.start, portion.stop) for portion in portions]


def commit(buffer, version, epoch=1):
    return buffer.Commit(pb.CommitRequest(epoch=epoch, version=version))


def books(buffer):
    return buffer.GetLedger(pb.GetLedgerRequest())


def refusal(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value.code().name


def test_a_commit_on_one_replica_admits_a_stream_that_waits_on_another(buffers, empty_redis):
    one, other = buffers
    register(one)
    assert admit(one, "first").result().version == 0
    second = admit(other, "second")
    assert put(other, "first")
    assert take(one, 0) == [("first", 0, 2)]
    assert empty_redis.xpending("headrace:{default}:items", "learner")["pending"] == 1
    assert not second.done()
    commit(one, 0)
    assert second.result().version == 1
    assert empty_redis.xlen("headrace:{default}:items") == 0
    assert empty_redis.xpending("headrace:{default}:items", "learner")["pending"] == 0


def test_every_call_may_be_repeated(buffers):
    register(buffers[0])
    episodes = [Episode(total_reward=3)]
    assert [admit(buffer, "a").result().version for buffer in buffers] == [0, 0]
    assert [put(buffer, "a", episodes=episodes, counters={"n": 1}) for buffer in buffers] == [True, True]
    assert [take(buffer, 0) for buffer in buffers] == [[("a", 0, 2)]] * 2
    reply = pb.CommitResponse(ledger=pb.Ledger(produced=2, trained=2), episodes=episodes)
    assert [commit(buffer, 0) for buffer in buffers] == [reply] * 2
    assert books(buffers[0]).counters == {"n": 1}


def test_the_oldest_version_goes_first_and_a_block_may_span_batches(buffers):
    buffer = buffers[0]
    register(buffer, max_staleness=2)
    for name, items in ("a", 2), ("slow", 1):
        admit(buffer, name, items).result()
    put(buffer, "a")
    take(buffer, 0)
    commit(buffer, 0)
    admit(buffer, "new").result()
    put(buffer, "new", version=1)
    put(buffer, "slow")
    assert take(buffer, 1) == [("slow", 0, 1), ("new", 0, 1)]
    admit(buffer, "newer").result()
    put(buffer, "newer", version=1)
    assert take(buffer, 2) == [("new", 1, 2), ("newer", 0, 1)]


def test_a_straggler_is_cancelled_and_counted_but_its_episodes_are_kept(buffers):
    buffer = buffers[0]
    register(buffer, max_staleness=1, max_drop_share=0.5)
    admit(buffer, "slow", 1).result()
    for version, name in enumerate("ab"):
        admit(buffer, name).result()
        put(buffer, name, version)
        take(buffer, version)
        if version:
            assert list(buffer.Renew(pb.RenewRequest(tickets=[ticket("slow")])).gone) == [ticket("slow")]
            assert not put(buffer, "slow", episodes=[Episode(steps=9)])
        reply = commit(buffer, version)
    assert reply == pb.CommitResponse(
        ledger=pb.Ledger(produced=5, trained=4, dropped={"stale": 1}), episodes=[Episode(steps=9)]
    )
    assert books(buffer).stale_by_stream == {"slow": 1}


def test_a_new_learner_fences_the_old_one_and_rolls_back_to_its_checkpoint(buffers):
    buffer = buffers[0]
    register(buffer, max_staleness=1)
    ledgers = []
    for version, name in enumerate("ab"):
        admit(buffer, name).result()
        put(buffer, name, version)
        take(buffer, version)
        ledgers.append(commit(buffer, version).ledger)
    admit(buffer, "queued").result()
    put(buffer, "queued", 2)
    admit(buffer, "leased").result()

    assert register(buffer, version=1, ledger=ledgers[0]) == pb.RegisterResponse(epoch=2, version=3)
    assert books(buffer).ledger == pb.Ledger(produced=8, trained=2, dropped={"rolled_back": 2, "resumed": 4})
    assert refusal(take, buffer, 2) == refusal(commit, buffer, 2) == "FAILED_PRECONDITION"
    assert not put(buffer, "leased", 2)


def test_an_empty_redis_takes_its_ledger_from_the_checkpoint(buffers):
    saved = pb.Ledger(produced=20, trained=14, dropped={"stale": 2}, leased=4)
    assert register(buffers[0], version=7, ledger=saved).version == 8
    assert books(buffers[0]).ledger == pb.Ledger(produced=20, trained=14, dropped={"stale": 2, "resumed": 4})


def test_a_lease_lapses_unless_it_is_renewed(buffers):
    buffer = buffers[0]
    register(buffer)
    for name in "kept", "forgotten":
        admit(buffer, name, 1).result()
    while not books(buffer).ledger.dropped:
        assert not buffer.Renew(pb.RenewRequest(tickets=[ticket("kept")])).gone
        time.sleep(0.2)
    assert books(buffer).ledger == pb.Ledger(produced=2, leased=1, dropped={"abandoned": 1})


def test_a_released_lease_makes_room_and_counts_only_if_it_was_used(buffers):
    buffer = buffers[0]
    register(buffer)
    for name, unused in ("a", True), ("b", False):
        admit(buffer, name).result()
        buffer.Release(pb.ReleaseRequest(ticket=ticket(name), unused=unused))
    assert books(buffer).ledger == pb.Ledger(produced=2, dropped={"abandoned": 2})


def test_what_could_never_work_is_refused(buffers):
    register(buffers[0])
    assert refusal(register, buffers[1], run_id="another") == "ALREADY_EXISTS"
    assert refusal(admit(buffers[0], "wide", 3).result) == "INVALID_ARGUMENT"
    assert refusal(commit, buffers[0], 0) == "FAILED_PRECONDITION"


def replay(buffer, epoch):
    read = buffer.ReadReplay(pb.ReadReplayRequest(epoch=epoch)).blocks
    assert buffer.ReadReplay(pb.ReadReplayRequest(epoch=epoch, start=1)).blocks == read[1:]
    return [block.decode() for block in read]


def test_a_replay_keeps_the_latest_items_drops_no_straggler_and_survives_a_resume(buffers, empty_redis):
    first, second = buffers
    register(first, max_staleness=1, replay_items=3)
    admit(first, "slow").result()
    for version, name in enumerate("abcd"):
        admit(first, name).result()
        assert put(first, name, version)
        assert take(second, version) == [(name, 0, 2)]
        commit(second, version)
    assert replay(first, 1) == ["c", "d"]
    assert put(first, "slow")

    epoch = register(second, max_staleness=1, replay_items=3, version=1, ledger=pb.Ledger(produced=2, trained=2)).epoch
    assert replay(first, epoch) == ["d", "slow"]
    assert books(first).ledger == pb.Ledger(produced=10, trained=10)
    assert empty_redis.xlen("headrace:{default}:items") == 2


def test_deposits_are_stored_once_never_held_back_and_outlive_a_learner(buffers):
    def deposit(name):
        return buffers[1].Deposit(pb.DepositRequest(key=name, block=name.encode())).version

    keeping = {"batch_items": 1, "max_staleness": 0, "keep_all": True}
    register(buffers[0], **keeping)
    assert [deposit(name) for name in "abcdb"] == [1, 2, 3, 4, 4]
    assert take(buffers[0], 0) == [("a", 0, 1)]
    commit(buffers[0], 0)
    assert take(buffers[0], 1) == [("b", 0, 1)]

    assert register(buffers[0], **keeping).version == 2  # with no checkpoint, and "b" never committed
    assert buffers[0].ReadReplay(pb.ReadReplayRequest(epoch=2, start=1)).blocks == [b"c", b"d"]
    deposit("a")
    for version, name in enumerate("bcd", 2):
        assert take(buffers[0], version, epoch=2) == [(name, 0, 1)]
        commit(buffers[0], version, epoch=2)
    assert books(buffers[0]).ledger == pb.Ledger(produced=4, trained=4)
    buffers[0].End(pb.EndRequest(epoch=2))
    with pytest.raises(grpc.RpcError, match="the run has ended"):
        deposit("e")
