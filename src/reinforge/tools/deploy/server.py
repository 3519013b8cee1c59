"""The HTTP app that serves a policy."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from reinforge.core.errors import DatasetError, InputError, ReinforgeError
from reinforge.data.datasets.decision_log import DecisionLog, Outcome, UnknownDecision, misfit
from reinforge.http.app import Limits, guarded_app
from reinforge.http.messages import Answer, Opened, Step, describe
from reinforge.policy import Policy
from reinforge.tools.deploy.service import LARGEST_REWARD, Episode, Player, Version
from reinforge.tools.deploy.sessions import Sessions


class Reward(BaseModel):
    model_config = ConfigDict(extra="forbid")

    decision: str = Field(pattern=r"^[\w-]+$", description="From the answer to POST /act.")
    reward: float = Field(ge=-LARGEST_REWARD, le=LARGEST_REWARD)
    terminated: bool = Field(False, description="Whether the episode ended for good with this decision.")


def create_app(
    policy: Policy,
    limits: Limits,
    token: str | None = None,
    explore: bool = False,
    log: DecisionLog | None = None,
    version: str = "",
    load: Callable[[], tuple[Policy, str]] | None = None,
) -> FastAPI:
    """Returns the app that serves the policy. `load` gives the newest policy and the name of its version."""
    player = Player(Version(policy, version, explore), Sessions(limits.episodes, limits.idle_seconds), log)
    reloading = asyncio.Lock()
    app = guarded_app("Reinforge policy", token, limits)

    @app.get("/policy")
    async def describe_policy() -> dict[str, Any]:
        """Returns the spaces, the fields that a step must have, and the server's limits."""
        policy, agent = player.newest.policy, player.newest.policy.spec.agent
        return {
            "version": player.newest.name,
            **describe(agent, limits, player.newest.remembers, policy.connectors.reads_reward),
            **({"columns": agent.columns.model_dump()} if agent.columns else {}),
            **({"team": list(policy.spec.agents)} if policy.team else {}),
        }

    @app.post("/episodes", status_code=201)
    async def open_episode() -> Opened:
        """Starts one agent's episode, with fresh memory."""
        if (episode := player.sessions.open(Episode(player.newest, player.newest.fresh))) is None:
            raise HTTPException(429, f"{limits.episodes:,} episodes are open. Close those that have ended")
        return Opened(episode=episode)

    @app.delete("/episodes/{episode}", status_code=204)
    async def close_episode(episode: str) -> None:
        player.episode(episode)
        player.sessions.close(episode)

    @app.post("/act", response_model_exclude_unset=True)
    async def act(step: Step) -> Answer:
        return (await player.act([step]))[0]

    @app.post("/act/batch", response_model_exclude_unset=True)
    async def act_on_batch(steps: list[Step]) -> list[Answer]:
        """Acts on one step from each of several episodes. If any step is refused, no episode advances."""
        return await player.act(steps)

    @app.post("/rewards", status_code=204)
    async def take_rewards(rewards: list[Reward]) -> None:
        """Adds rewards to the log, all of them or none. Sending one again replaces it."""
        if log is None:
            raise HTTPException(409, "this server keeps no log. Start it with --log")
        try:
            log.write([], [Outcome(it.decision, it.reward, it.terminated) for it in rewards])
        except InputError as error:
            raise HTTPException(404 if isinstance(error, UnknownDecision) else 422, str(error)) from None
        except DatasetError as error:
            raise HTTPException(503, str(error)) from None

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"version": player.newest.name, "episodes": len(player.sessions)}

    if load is not None:

        @app.post("/reload")
        async def reload() -> dict[str, str]:
            """Loads the run's checkpoint again. Open episodes keep the policy that they began with."""
            async with reloading:
                try:
                    newer = await asyncio.to_thread(lambda: Version(*load(), explore))
                except ReinforgeError as error:
                    raise HTTPException(
                        409, f"the old policy stays, as the new one cannot be loaded: {error}"
                    ) from None
                if difference := misfit(policy.spec.agent, newer.policy.spec.agent):
                    raise HTTPException(409, f"the old policy stays, as in the new one {difference}")
                player.newest = newer
            return {"version": newer.name}

    return app
