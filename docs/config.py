"""Prints config.md. `make docs` runs this."""

import json
from itertools import groupby

from headrace import configure, robots
from headrace.robots import settings, terms

print("""# Config

A run's config starts from a preset or a TOML file. Flags go on top, one for each key.

```sh
headrace train ppo --env.id Hopper-v5 --network.hidden 256 256 --stop.env_steps 2e6
```

```toml
preset = "ppo"  # optional: the keys below go on top of this preset

[env]
id = "Pendulum-v1"
kwargs = { g = 9.81 }

[stop]
seconds = 600
```

- `none` as a flag's value unsets a key. A `-` may stand for the `_` in a key.
- Any `stop` key that you give replaces all of the preset's. With none at all, a run goes on until Ctrl-C.
- A file is UTF-8, and at most 1 MiB. Keys are case-sensitive, and an unknown one is an error.
- `algorithm.name` decides the kind of run. With a key that only agents have, it defaults to `grpo`, and with one
  that only real-time runs have, to `smoothrl`.

## Presets

| Preset | Keys that it sets |
|---|---|""")
for name in configure.preset_names():
    print(
        f"| `{name}` | {', '.join(f'`{key} = {json.dumps(value)}`' for key, value in configure.read(name).items())} |"
    )
for kind, keys in configure.kinds_of_keys().items():
    print(f"\n## Keys for {kind}")
    for section, fields in groupby(keys.items(), lambda field: field[0].rpartition(".")[0]):
        print(f"\n### {f'`{section}`' if section else 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|")
        for key, field in fields:
            default = "unset" if field.default in (None, {}, (), "") else f"`{json.dumps(field.default)}`"
            print(f"| `{key}` | {default} | {field.description} |")

print("\n## Settings of robot tasks\n\nEach is under `env.kwargs`. A pattern may have `*`, and a later one wins.")
TASKS = robots.Quadruped, robots.HumanoidWalk, robots.HumanoidTrack, robots.Hand
shared = settings.Settings.model_fields
for title, prefix, fields in (
    ("Every task", "", {name: field for name, field in shared.items() if name != "randomise"}),
    (
        "Randomisation, as the half-width of a uniform draw for each episode",
        "randomise.",
        settings.Randomise.model_fields,
    ),
    *(
        (title, "", {name: field for name, field in task.Settings.model_fields.items() if name not in shared})
        for title, task in (("Locomotion", TASKS[0]), ("Tracking", TASKS[2]), ("The hand", TASKS[3]))
    ),
):
    print(f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for name, field in fields.items():
        default = "the task's" if name in ("model", "clip") else f"`{json.dumps(field.default)}`"
        print(f"| `{prefix}{name}` | {'unset' if field.default in (None, {}, ()) else default} | {field.description} |")
print("\n### Each task's own\n\n| Task | Defaults | Reward weights |\n|---|---|---|")
for task in TASKS:
    own = {name: value for name, value in task.defaults.items() if name not in ("model", "rewards")}
    weights = {name: term.amount for name, term in terms.declared(task, "reward").items()} | task.defaults.get(
        "rewards", {}
    )
    cells = (", ".join(f"`{name} = {json.dumps(value)}`" for name, value in table.items()) for table in (own, weights))
    print(f"| `{task.__name__}` | {' | '.join(cells)} |")
