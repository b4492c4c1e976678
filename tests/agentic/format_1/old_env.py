"""The env of the stored run. Like that run, it stays as it is."""

import random


class Old:
    def __init__(self):
        self.state = {"episodes": 0, "dice": random.Random(7)}

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state

    def reset(self, seed):
        self.state["episodes"] += 1
        return f"{seed % 100} {self.state['episodes']} {self.state['dice'].randrange(99)}", {}

    def step(self, action):
        return "", len(action) / 3, True, False, {}
