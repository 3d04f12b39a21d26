"""A guessing game on the real `openenv` package, with room for two episodes. It runs in .venv-openenv."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, top=10):
        self.secret = seed % top
        return Hint(hint=f"It is {self.secret}.")

    def step(self, action, timeout_s=None):
        if action.number == 666:
            raise RuntimeError("broken")
        right = action.number == self.secret
        return Hint(hint="Yes." if right else "No.", reward=1.0 if right else None, done=right)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=2)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
