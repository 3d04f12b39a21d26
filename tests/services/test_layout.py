import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import configure, envs
from headrace.services.env_gateway.layout import Cost, measure, plan


def config(count, **keys):
    return configure.build({"env.id": "x", "env.count": count} | {k.replace("__", "."): v for k, v in keys.items()})


@given(
    st.integers(1, 600),
    st.integers(0, 1),
    st.builds(Cost, st.floats(1e-6, 1), st.floats(0, 5), st.booleans()),
    st.integers(1, 64),
    st.none() | st.integers(0, 700),
    st.none() | st.integers(1, 700),
)
def test_every_slot_is_hosted_once_in_a_stream_that_fits_a_batch(count, staleness, cost, cores, workers, streams):
    run = config(count, algorithm__max_staleness=staleness, env__workers=workers, env__streams=streams)
    shares, in_workers = plan(run, cost, 10, cores)
    slots = [share.first_slot + n for share in shares for n in range(sum(share.widths))]
    assert slots == list(range(10, 10 + count))
    assert in_workers or len(shares) == 1
    for share in shares:
        assert 1 <= min(share.widths) <= max(share.widths) <= run.batch_items
        assert staleness or all(run.batch_items % width == 0 for width in share.widths)


def test_cheap_environments_stay_together_heavy_ones_spread_and_slow_ones_go_alone():
    cheap, in_workers = plan(config(16), Cost(1e-5, 0, False), 0, 4)
    assert ([share.widths for share in cheap], in_workers) == ([[16]], False)
    heavy, in_workers = plan(config(16), Cost(0.005, 0, False), 0, 4)
    assert ([share.widths for share in heavy], in_workers) == ([[2, 2]] * 4, True)
    (slow,), in_workers = plan(config(16), Cost(1e-5, 0.2, False), 0, 4)
    assert (slow.widths, slow.threaded, in_workers) == ([1] * 16, True, False)


@pytest.mark.parametrize("name", ["Copy", "Aim"])
def test_a_trial_takes_valid_actions_and_sees_waiting(name):
    slot = envs.slots(lambda: envs.make(f"toy_envs:{name}", {"sleep": 0.02} if name == "Aim" else {}), 1)
    cost = measure(slot, 1, batched=False)
    assert cost.waits if name == "Aim" else cost.cpu > 0
