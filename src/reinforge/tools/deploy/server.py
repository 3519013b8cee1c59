"""The HTTP app that serves a policy: the routes for episodes, and those for rewards and reloading."""

import asyncio
from collections.abc import Callable

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from reinforge.core.errors import DatasetError, InputError, ReinforgeError
from reinforge.data.datasets.decision_log import DecisionLog, Outcome, UnknownDecision, misfit
from reinforge.http.app import episode_app
from reinforge.http.messages import Limits
from reinforge.policy import Policy
from reinforge.spaces.values import LARGEST_REWARD
from reinforge.tools.deploy.completions import add_chat_routes
from reinforge.tools.deploy.service import PolicyService, Version


class Reward(BaseModel):
    model_config = ConfigDict(extra="forbid")

    decision: str = Field(pattern=r"^[\w-]+$", description="From the answer to POST /act.")
    reward: float = Field(ge=-LARGEST_REWARD, le=LARGEST_REWARD)
    terminated: bool = Field(
        False, description="Whether the episode ended for good with this decision. This closes it."
    )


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
    service = PolicyService(Version(policy, version, explore), limits, log)
    reloading = asyncio.Lock()
    app = episode_app("Reinforge policy", service, token, limits)
    if policy.spec.network.language_model:
        add_chat_routes(app, lambda: service.newest, explore)

    @app.post("/rewards", status_code=204)
    async def take_rewards(rewards: list[Reward]) -> None:
        """Adds rewards to the log, all of them or none. Sending one again replaces it."""
        try:
            service.credit([Outcome(given.decision, given.reward, given.terminated) for given in rewards])
        except InputError as error:
            raise HTTPException(404 if isinstance(error, UnknownDecision) else 422, str(error)) from None
        except DatasetError as error:
            raise HTTPException(503, str(error)) from None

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
                difference = misfit(policy.spec.agent, newer.policy.spec.agent)
                if difference:
                    raise HTTPException(409, f"the old policy stays, as in the new one {difference}")
                service.newest = newer
            return {"version": newer.name}

    return app
