import io
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from headrace import InputError
from headrace.lerobot import Dataset, Demonstration, stats, video, write, writing

DATA = "data/chunk-000/file-000.parquet"
LISTING = "meta/episodes/chunk-000/file-000.parquet"
VIDEO = "videos/observation.images.top/chunk-000/file-000.mp4"


def film(first, length, height=24, width=24):
    """Frames whose colour tells their number, and whose shading tells up from left."""
    number, y, x = np.meshgrid(first + np.arange(length), np.arange(height), np.arange(width), indexing="ij")
    return np.stack([number * 20 % 240, 60 + y, 180 - x], axis=-1).astype(np.uint8)


def demonstration(seed=0, length=4):
    random = np.random.default_rng(seed)
    state, actions = random.normal(seed, 1, (2, length, 2)).astype(np.float32)
    return Demonstration({"state": state, "top": film(seed, length)}, actions, f"task {seed % 2}")


def assert_same(read, written):
    assert len(read) == len(written)
    for got, wanted in zip(read, written, strict=True):
        assert got.task == wanted.task
        np.testing.assert_array_equal(got.actions, wanted.actions, strict=True)
        for arrays, expected in [(got.observations, wanted.observations), (got.extras, wanted.extras)]:
            assert arrays.keys() == expected.keys()
            for name, array in expected.items():
                if array.dtype == np.uint8 and array.ndim == 4:
                    assert (arrays[name].dtype, arrays[name].shape) == (array.dtype, array.shape)
                    assert np.abs(arrays[name].astype(int) - array).mean((1, 2)).max() < 6  # a neighbour is 20 away
                else:
                    np.testing.assert_array_equal(arrays[name], array, strict=True)


@st.composite
def demonstrations(draw):
    def numbers(*shape):
        return draw(hnp.arrays(np.float32, shape, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))

    shapes = draw(st.dictionaries(st.sampled_from(["state", "images.é"]), hnp.array_shapes(max_side=3)))
    cameras = draw(st.dictionaries(st.sampled_from(["image", "left arm"]), st.tuples(*[st.integers(1, 33)] * 2)))
    width = draw(st.integers(1, 3))
    return [
        Demonstration(
            {name: numbers(length, *shape) for name, shape in shapes.items()}
            | {name: film(5 * index, length, *size) for name, size in cameras.items()},
            numbers(length, width),
            draw(st.text(max_size=3)),
            {
                "next.reward": numbers(length),
                "next.done": np.arange(length) == length - 1,
                "source": draw(hnp.arrays(np.uint8, length)),
                "operator": np.array(["Zoë"] * length),
            },
        )
        for index, length in enumerate(draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    ]


@settings(max_examples=15)
@given(demonstrations(), st.sampled_from([30, 12.5, 30000 / 1001, 1 / 0.03, 500]))
def test_episodes_come_back(episodes, fps):
    with tempfile.TemporaryDirectory() as parent:
        write(Path(parent, "new", "set"), iter(episodes), fps)
        dataset = Dataset(Path(parent, "new", "set"))
        assert (dataset.fps, len(dataset)) == (fps, len(episodes))
        assert_same(list(dataset.episodes()), episodes)


def test_files_and_chunks_roll_over_at_their_limits(tmp_path, monkeypatch):
    for name, limit in [("FILES_PER_CHUNK", 2), ("DATA_FILE_MB", 7000 / 2**20), ("VIDEO_FILE_MB", 5000 / 2**20)]:
        monkeypatch.setattr(writing, name, limit)
    episodes = [demonstration(seed) for seed in range(7)]
    write(tmp_path / "set", episodes, 30)
    assert_same(list(Dataset(tmp_path / "set").episodes()), episodes)
    for pattern, limit in [("data/*/*", 7000), ("videos/*/*/*", 5000)]:
        files = sorted((tmp_path / "set").glob(pattern))
        assert 2 < len(files) < 7 and max(file.stat().st_size for file in files) <= limit
        assert (files[2].parent.name, files[2].stem) == ("chunk-001", "file-000")
    last = pq.read_table(tmp_path / "set/meta/episodes/chunk-003/file-000.parquet").to_pylist()[0]
    assert (last["meta/episodes/chunk_index"], last["dataset_from_index"], last["dataset_to_index"]) == (3, 24, 28)


def test_a_video_ends_before_float32_loses_its_frames_times(tmp_path):
    write(tmp_path / "set", map(demonstration, range(3)), fps=0.01)
    listing = pq.read_table(tmp_path / "set" / LISTING).to_pydict()
    assert listing["videos/observation.images.top/file_index"] == [0, 0, 1]
    assert listing["videos/observation.images.top/to_timestamp"] == [400, 800, 400]


def test_stats_are_those_of_all_frames_and_of_each_episode(tmp_path):
    episodes = [demonstration(seed, length) for seed, length in enumerate([3, 9, 1])]
    write(tmp_path / "set", episodes, 30)
    total = json.loads((tmp_path / "set/meta/stats.json").read_text())
    second = pq.read_table(tmp_path / "set" / LISTING).to_pylist()[1]
    for chosen, stat in [
        (episodes, lambda key, name: total[key][name]),
        (episodes[1:2], lambda key, name: second[f"stats/{key}/{name}"]),
    ]:
        actions = np.concatenate([episode.actions for episode in chosen]).astype(float)
        pixels = np.concatenate([episode.observations["top"] for episode in chosen]).reshape(-1, 3, 1, 1) / 255
        for key, rows, method in [("action", actions, "linear"), ("observation.images.top", pixels, "inverted_cdf")]:
            assert stat(key, "count") == [len(actions)]
            np.testing.assert_allclose(stat(key, "q90"), np.quantile(rows, 0.9, axis=0, method=method))
            for name in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(stat(key, name), getattr(rows, name)(0))
    assert total["index"]["max"] == [12]


def test_quantiles_of_a_long_dataset_weigh_early_and_late_frames_alike(monkeypatch):
    monkeypatch.setattr(stats, "_SAMPLE_SIZE", 2000)
    gathered = stats.NumberStats()
    for episode in np.linspace(0, 1, 20_000).reshape(20, -1):
        gathered.add(episode)
    total = gathered.total()
    assert [total[name][0] for name in ("q10", "q50", "q90")] == pytest.approx([0.1, 0.5, 0.9], abs=0.04)
    assert (total["min"], total["max"], total["count"]) == (0, 1, 20_000)


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def save(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """As LeRobot lays one out: three episodes of three frames, in two chunks of data and one AV1 video."""
    folder = tmp_path_factory.mktemp("lerobot")
    index = np.arange(9)
    frames = pa.table(
        {
            "action": pa.array([[i, -i] for i in range(9)], pa.list_(pa.float32(), 2)),
            "observation.gripper": index / 2,
            "observation.image": [png(image) for image in film(1, 9, 5, 7)],
            "observation.note": ["text"] * 9,
            "next.success": index == 8,
            "timestamp": np.float32(index % 3 / 10),
            "frame_index": index % 3,
            "episode_index": index // 3,
            "index": index,
            "task_index": index // 6,
        }
    )
    save(frames[:6], folder / DATA)
    save(frames[6:], folder / "data/chunk-001/file-000.parquet")
    save(pa.table({"task_index": [0, 1], "__index_level_0__": ["pick", "place"]}), folder / "meta/tasks.parquet")
    top = {"chunk_index": [0] * 3, "file_index": [0] * 3, "from_timestamp": [0, 0.3, 0.6]}
    top["to_timestamp"] = [0.3, 0.6, 0.9]
    listing = pa.table(
        {"episode_index": [0, 1, 2], "length": [3] * 3, "data/chunk_index": [0, 0, 1], "data/file_index": [0] * 3}
        | {f"videos/observation.images.top/{name}": values for name, values in top.items()}
    )
    save(listing[:2], folder / LISTING)
    save(listing[2:], folder / "meta/episodes/chunk-000/file-001.parquet")
    (folder / VIDEO).parent.mkdir(parents=True)
    with av.open(folder / VIDEO, "w") as file:
        options = {"g": "2", "crf": "4", "preset": "12", "svtav1-params": "lp=1"}
        stream = file.add_stream("libsvtav1", 10, options, height=64, width=64, pix_fmt="yuv420p")
        for image in film(0, 9, 64, 64):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())
    features = {
        "action": {"dtype": "float32", "shape": [2]},
        "observation.gripper": {"dtype": "float64", "shape": [1]},
        "observation.image": {"dtype": "image", "shape": [5, 7, 3]},
        "observation.images.top": {"dtype": "video", "shape": [64, 64, 3], "info": {"video.is_depth_map": False}},
        "observation.images.depth": {"dtype": "video", "shape": [64, 64, 1], "info": {"is_depth_map": True}},
        "observation.note": {"dtype": "string", "shape": [1]},
        "next.success": {"dtype": "bool", "shape": [1]},
        "timestamp": {"dtype": "float32", "shape": [1]},
    } | {name: {"dtype": "int64", "shape": [1]} for name in ("frame_index", "episode_index", "index", "task_index")}
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": 3, "features": features}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info, indent=4))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "set")


def laid_out(first, top=None):
    index = np.arange(first, first + 3, dtype=np.float32)[:, None]
    images = {"image": film(first + 1, 3, 5, 7), "top": film(first if top is None else top, 3, 64, 64)}
    task, extras = ["pick", "place"][first // 6], {"next.success": index[:, 0] == 8}
    return Demonstration({"gripper": index / 2} | images, np.hstack([index, -index]), task, extras)


def test_lerobots_own_layout_is_read_with_one_pass_over_its_video(original, monkeypatch):
    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda path, *args, **options: opened.append(path) or real(path, *args, **options))
    assert_same(list(Dataset(original).episodes()), [laid_out(0), laid_out(3), laid_out(6)])
    assert opened == [original / VIDEO]


def test_episodes_may_lie_in_a_video_in_any_order(folder):
    column(LISTING, "videos/observation.images.top/from_timestamp", [0.3, 0])(folder)
    column(LISTING, "videos/observation.images.top/to_timestamp", [0.6, 0.3])(folder)
    assert_same(list(Dataset(folder).episodes()), [laid_out(0, top=3), laid_out(3, top=0), laid_out(6)])


def test_shrink_maps_every_image_and_its_errors_are_its_own(original):
    dataset = Dataset(original)
    for small, whole in zip(dataset.episodes(lambda image: image[::2, ::4]), dataset.episodes(), strict=True):
        for name in ("image", "top"):
            np.testing.assert_array_equal(small.observations[name], whole.observations[name][:, ::2, ::4])
    with pytest.raises(IndexError):
        next(dataset.episodes(lambda image: image[100]))


def test_info_saved_on_windows_and_files_that_are_links_read_the_same(folder, original):
    path = folder / "meta/info.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    (folder / DATA).unlink()
    (folder / DATA).symlink_to(original / DATA)
    assert_same(list(Dataset(folder).episodes()), [laid_out(0), laid_out(3), laid_out(6)])


def info(old, new):
    return lambda folder: (path := folder / "meta/info.json").write_text(path.read_text().replace(old, new))


def column(name, key, values):
    def edit(folder):
        table = pq.read_table(folder / name).drop_columns(key)
        save(table if values is None else table.append_column(key, pa.array(values)), folder / name)

    return edit


def removed(name):
    return lambda folder: (folder / name).unlink()


def halved(name):
    return lambda folder: (path := folder / name).write_bytes(path.read_bytes()[: path.stat().st_size // 2])


FILES = ["meta/info.json", "meta/tasks.parquet", DATA, VIDEO]


@pytest.mark.parametrize(
    ("damage", "file", "cause"),
    [
        *[(removed(name), name, "is missing") for name in FILES],
        *[(halved(name), name, "cannot be read") for name in [*FILES, LISTING]],
        (removed(LISTING), "meta/episodes", "lists 1 episodes"),
        (info("v3.0", "v2.1"), "meta/info.json", "'v2.1'.*convert"),
        (info('"action"', '"actions"'), "meta/info.json", "needs a feature 'action'"),
        (info('"fps": 10', '"fps": 0'), "meta/info.json", "fps must be positive"),
        (info('"fps"', '"rate"'), "meta/info.json", "lacks.*fps"),
        (info('"total_episodes": 3', '"total_episodes": 0'), "meta/info.json", "no episodes"),
        (info('"data/', '"../set/data/'), "meta/info.json", "data_path leaves"),
        (info('"videos/', '"/videos/'), "meta/info.json", "video_path leaves"),
        (info("{file_index", "{episode_index"), "meta/info.json", "lacks.*episode_index"),
        (info("observation.gripper", "observation.top"), "meta/info.json", "both be the observation 'top'"),
        (column(DATA, "action", None), DATA, "lacks.*action"),
        (column(DATA, "action", [[0, 0]] * 5 + [[0, np.nan]]), DATA, "episode 1: 'action' is not finite in frame 2"),
        (column(DATA, "action", [[0.0]] * 6), DATA, "'action' does not have 2 values"),
        (column(DATA, "action", [[0], [0, 0], [0, 0, 0]] * 2), DATA, "'action' does not have 2 values"),
        (column(DATA, "observation.gripper", [1e300] * 6), DATA, "not finite"),
        (column(DATA, "next.success", [True, None] * 3), DATA, "'next.success' does not have"),
        (column(DATA, "observation.image", [{"bytes": b"?"}] * 6), DATA, "cannot identify image"),
        (column(DATA, "episode_index", [0, 0, 1, 1, 1, 1]), DATA, "episode 0 has 2 frames"),
        (column(DATA, "task_index", [7] * 6), "meta/tasks.parquet", "lacks.*7"),
        (column(LISTING, "videos/observation.images.top/to_timestamp", [0.2, 0.6]), VIDEO, "too few frames"),
        (lambda folder: (folder / VIDEO).write_bytes(video.encode(film(0, 8), 10)), VIDEO, "too few frames"),
    ],
)
def test_a_bad_dataset_is_refused_in_a_line_that_names_the_file(folder, damage, file, cause):
    damage(folder)
    with pytest.raises(InputError, match=cause) as error:
        list(Dataset(folder).episodes())
    assert str(error.value).startswith(str(folder / file)) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": np.full((4, 2), np.inf)}, "'action' has values that are not finite"),
        ({"actions": np.zeros((0, 2))}, "not empty"),
        ({"actions": np.zeros((4, 3))}, r"'action' is float32 \[3\], and was float32 \[2\]"),
        ({"observations": {"top": film(0, 4)}}, "'observation.state' is absent"),
        ({"observations": {"top": film(0, 3)}}, "wrong shape"),
        ({"observations": {"state": np.zeros(4)}}, "wrong shape"),
        ({"observations": {"../top": film(0, 4)}}, "slash"),
        ({"observations": {"top": film(0, 4), "images.top": np.zeros((4, 1))}}, "taken"),
        ({"extras": {"index": np.zeros(4)}}, "taken"),
    ],
)
def test_a_bad_episode_is_refused_and_leaves_nothing(tmp_path, change, cause):
    with pytest.raises(InputError, match=f"set: episode 1.*{cause}"):
        write(tmp_path / "set", [demonstration(), replace(demonstration(), **change)], 30)
    assert not list(tmp_path.iterdir())


def test_only_a_whole_dataset_appears_and_never_over_another(tmp_path):
    def interrupted():
        yield demonstration()
        assert not (tmp_path / "set").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "set", interrupted(), 30)
    with pytest.raises(InputError, match="no episodes"):
        write(tmp_path / "set", [], 30)
    with pytest.raises(InputError, match="fps"):
        write(tmp_path / "set", [demonstration()], 0)
    with pytest.raises(InputError, match="already exists"):
        write(tmp_path, [demonstration()], 30)
    assert not list(tmp_path.iterdir())
