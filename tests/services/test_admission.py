"""The buffer's rules on a real Redis, driven by a simulation with a virtual clock."""

import asyncio
import heapq
import json
import random
from collections import Counter
from itertools import count

from hypothesis import example, given, settings
from hypothesis import strategies as st

from headrace.services.buffer.store import Store

_namespaces = count()


class Simulation:
    """Streams of any widths and speeds, and a learner that takes one batch ahead. Keeps books of its own."""

    def __init__(self, store, batch, staleness, share, streams, update_time, seed):
        self.store, self.batch, self.staleness, self.share = store, batch, staleness, share
        self.streams, self.update_time, self.random = streams, update_time, random.Random(seed)
        self.now, self.events, self.order = 0.0, [], count()
        self.waiting = dict.fromkeys(range(len(streams)), 0)  # stream -> sequence
        self.version, self.taken, self.updating = 0, 0, False
        self.books, self.trained_items = Counter(), set()

    def after(self, seconds, action):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action))

    async def run(self, updates):
        nothing = json.dumps({"produced": 0, "trained": 0, "dropped": {}})
        await self.store.apply("register", "run", "{}", self.batch, self.staleness, self.share, "", nothing)
        while self.version < updates:
            await self.take()
            await self.admit()
            await self.check()
            assert self.events, "nothing can happen any more"
            self.now, _, action = heapq.heappop(self.events)
            await action()

    async def admit(self):
        for stream, sequence in list(self.waiting.items()):
            width, pace = self.streams[stream]
            if (grant := await self.store.apply("admit", f"{stream}:{sequence}", width, stream)) is not None:
                del self.waiting[stream]
                self.books["granted"] += width
                version, _ = map(int, grant.split())
                self.after(pace * self.random.lognormvariate(0, 1), self.finisher(stream, sequence, version))

    def finisher(self, stream, sequence, version):
        async def finish():
            ticket = f"{stream}:{sequence}"
            if self.random.random() < 0.05:
                await self.store.apply("release", ticket, "abandoned", b"", "{}")
            else:
                arguments = "put", ticket, stream, sequence, version, json.dumps([ticket, version]), "", "{}"
                assert await self.store.apply(*arguments) == await self.store.apply(*arguments)
            self.waiting[stream] = sequence + 1

        return finish

    async def take(self):
        while self.taken <= self.version + self.updating and await self.store.apply("take", 1, self.taken):
            portions = await self.store.take(1, self.taken)
            items = {(block, item) for block, start, stop in portions for item in range(start, stop)}
            assert len(items) == self.batch
            assert not items & self.trained_items
            assert all(0 <= self.taken - json.loads(block)[1] <= self.staleness for block, _ in items)
            self.trained_items |= items
            self.taken += 1
            self.start_update()

    def start_update(self):
        async def commit():
            await self.store.apply("commit", 1, self.version)
            self.version, self.updating = self.version + 1, False
            self.start_update()

        if not self.updating and self.taken > self.version:
            self.updating = True
            self.after(self.update_time, commit)

    async def check(self):
        (produced, trained, leased, queued, in_update, pairs), _, _ = await self.store.apply("ledger")
        dropped = dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))
        assert produced == trained + sum(dropped.values()) + leased + queued + in_update
        assert min(leased, queued) >= 0
        assert produced == self.books["granted"]
        assert (trained, in_update) == (self.version * self.batch, (self.taken - self.version) * self.batch)
        if self.staleness:
            assert leased + queued + in_update <= (self.staleness + 1) * self.batch
            assert dropped.get(b"stale", 0) <= self.share * produced
        self.books["stale"] = dropped.get(b"stale", 0)


def simulate(url, *arguments, updates=25):
    async def run():
        store = Store(url, f"simulation-{next(_namespaces)}")
        try:
            await (simulation := Simulation(store, *arguments)).run(updates)
        finally:
            await store.close()
        return simulation

    return asyncio.run(run())


@st.composite
def loads(draw):
    batch = draw(st.integers(1, 12))
    streams = st.tuples(st.integers(1, batch), st.sampled_from([0.01, 0.3, 1.0, 30.0]))
    return batch, draw(st.lists(streams, min_size=1, max_size=6))


@settings(max_examples=80)
@given(
    loads(), st.integers(0, 4), st.sampled_from([0, 0.05, 0.5]), st.sampled_from([0.001, 1.0, 50.0]), st.integers(0, 99)
)
@example((4, [(3, 1.0), (3, 1.0)]), 0, 0, 1.0, 0)
@example((12, [(1, 0.01), (12, 30.0)]), 1, 0, 0.001, 0)
def test_admission_never_hangs_and_the_books_always_balance(redis_url, load, staleness, share, update_time, seed):
    assert simulate(redis_url, load[0], staleness, share, load[1], update_time, seed, updates=15).version == 15


def test_a_straggler_is_dropped_within_the_share_and_waited_for_beyond_it(redis_url):
    streams = [(2, 1.0)] * 4 + [(1, 20.0)]
    patient, hasty = (simulate(redis_url, 4, 2, share, streams, 0.1, 0, updates=60) for share in (0, 0.5))
    assert patient.books["stale"] == 0 < hasty.books["stale"]
    assert hasty.now < patient.now / 2
