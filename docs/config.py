"""Prints config.md. `make docs` runs this."""

import json
from itertools import groupby

from headrace import configure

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
- `algorithm.name` decides whether a run is control or agents. With a key that only agents have, it defaults to `grpo`.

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
            default = "unset" if field.default in (None, {}, ()) else f"`{json.dumps(field.default)}`"
            print(f"| `{key}` | {default} | {field.description} |")
