"""Who runs an episode's loop: we do for an env, and an agent does itself."""

from roll.config.schema import EnvConfig
from roll.envs.registry import is_agent
from roll.rollout.episode import Player


def player_for(env: EnvConfig) -> type[Player]:
    if not is_agent(env.type):
        return Player
    from roll.rollout.agents.player import AgentPlayer  # the openai client is slow to import

    return AgentPlayer
