import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from headrace.chunks.archive import Archive
from headrace.realtime import spool
from headrace.v1.robot_pb2 import Recording, Window

PIECES = [Recording(episode="e", windows=[Window(rewards=[number] * number)]) for number in range(1, 5)]


@given(st.integers(0, 200), st.sampled_from([b"", bytes(40), b"\xff" * 40]))
def test_a_crash_keeps_every_whole_piece_and_no_other(cut, junk):
    with tempfile.TemporaryDirectory() as folder:
        episodes, ends = spool.Spool(Path(folder), durable=False), []
        for piece in PIECES:
            episodes.append(piece)
            ends.append(next(Path(folder).iterdir()).stat().st_size)
        episodes.end_episode()
        (path,) = episodes.finished()
        path.write_bytes(path.read_bytes()[:cut] + junk)
        assert list(spool.pieces(path)) == [piece for piece, end in zip(PIECES, ends, strict=True) if end <= cut]


def test_an_episode_that_is_being_written_is_left_alone(tmp_path):
    ours, theirs = spool.Spool(tmp_path), spool.Spool(tmp_path)
    ours.append(PIECES[0])
    assert theirs.finished() == ours.finished() == []
    ours.end_episode()
    assert len(theirs.finished()) == 1


def test_an_archive_keeps_its_order_and_takes_an_episode_once(tmp_path):
    for name in "b", "a", "b":
        added = Archive(tmp_path).add(name, Recording(episode=name).SerializeToString())
    assert (added, [episode.episode for episode in Archive(tmp_path)]) == (False, ["b", "a"])
